//! Queues operations by priority, and fuses the small ones.
//!
//! ```
//! use dist_comm::scheduler::{Operation, Limits, Scheduler};
//! use dist_comm::{Options, ReduceOp, Result, run_ranks};
//!
//! run_ranks(2, &Options::default(), |group| -> Result<()> {
//!     let mut scheduler = Scheduler::new(&group, Limits::default());
//!     let sum = Operation::AllReduce { op: ReduceOp::Sum };
//!     let bias = scheduler.queue(0, sum, vec![1.0f32, 2.0]);
//!     let gain = scheduler.queue(0, sum, vec![group.rank() as f32]);
//!     let ranks = scheduler.queue(9, Operation::AllGather, vec![group.rank() as u32]);
//!     scheduler.flush(); // The all-gather, and then one all-reduce of three values.
//!     assert_eq!(scheduler.wait(bias)?, [2.0, 4.0]);
//!     assert_eq!(scheduler.wait(gain)?, [1.0]);
//!     assert_eq!(scheduler.wait(ranks)?, [0, 1]);
//!     Ok(())
//! })?;
//! # Result::<()>::Ok(())
//! ```
//!
//! Operations wait in a *batch* until it is flushed: when it reaches the count or the bytes of its
//! [`Limits`], on request, or when one of its results is awaited. No clock takes part. A batch
//! runs in the background after the batches before it, the highest priority first and equal
//! priorities in the order given. So the order is the same on every rank, whatever the timing.
//!
//! Every rank must queue the same operations and flush at the same points. Each batch is compared
//! across the ranks before it runs, which costs one small all-gather.
//!
//! Neighbours in that order are *fused* into one call if they are the same [`Operation`] on the
//! same type. That may change the order in which floats are added, though not from run to run.

mod batch;
mod fusion;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam_channel::{Receiver, bounded};
use dist_core::Number;

use self::batch::{Entry, Work};
use crate::{Error, Group, ReduceOp, Result};

/// A collective that a [`Scheduler`] can fuse with others into one call. Each works as the
/// [`Group`] method of the same name does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the arguments of those methods")]
pub enum Operation {
    /// Gives every rank the reduction by `op` of all ranks' data.
    AllReduce { op: ReduceOp },
    /// Gives the rank `root` the reduction by `op` of all ranks' data, and the other ranks their
    /// own data.
    Reduce { op: ReduceOp, root: usize },
    /// Gives every rank the data of the rank `root`.
    Broadcast { root: usize },
    /// Gives every rank all ranks' data, end to end in rank order.
    AllGather,
    /// Takes data with an equal share for each rank, and gives each rank its share of the reduction
    /// by `op`.
    ReduceScatter { op: ReduceOp },
    /// Gives the rank `root` all ranks' data, end to end in rank order, and the other ranks
    /// nothing.
    Gather { root: usize },
    /// Takes data with an equal share for each rank, and gives each rank its share of the data of
    /// the rank `root`.
    Scatter { root: usize },
    /// Takes data with an equal share for each rank, and gives each rank its share from every rank,
    /// in rank order.
    AllToAll,
}

/// Says when a [`Scheduler`] starts its queued operations, and how much it fuses into one call. The
/// limits must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The number of queued operations at which the scheduler starts them. The default is 256.
    pub flush_count: usize,
    /// The number of queued bytes at which the scheduler starts its operations. The default is 25
    /// MiB.
    pub flush_bytes: usize,
    /// The most bytes that the scheduler fuses into one call. The default is 256 KiB, and with 0
    /// nothing is fused.
    pub fuse_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { flush_count: 256, flush_bytes: 25 << 20, fuse_bytes: 256 << 10 }
    }
}

/// One rank's queue of collectives, which fuses small ones and runs them in batches in the
/// background. Dropping it starts whatever is still queued.
pub struct Scheduler {
    group: Group,
    limits: Limits,
    entries: Vec<Entry>,
    bytes: usize,
    status: Arc<BatchStatus>,
}

#[derive(Debug, Default)]
struct BatchStatus {
    is_flushed: AtomicBool,
    error: OnceLock<Error>,
}

/// Stands for the result of a queued operation, which [`Scheduler::wait`] gives for it. Dropping
/// the ticket does not stop the operation.
#[derive(Debug)]
#[must_use = "`Scheduler::wait` gives the result, or the error"]
pub struct Ticket<B> {
    result: Receiver<B>,
    batch: Arc<BatchStatus>,
}

impl Scheduler {
    /// Makes an empty queue for `group`. Each batch that it starts takes its turn among the group's
    /// other collectives.
    pub fn new(group: &Group, limits: Limits) -> Self {
        Self { group: group.clone(), limits, entries: Vec::new(), bytes: 0, status: Arc::default() }
    }

    /// Queues a collective on `data`, which has the same length on every rank, and returns the
    /// ticket for its result.
    pub fn queue<T: Number>(
        &mut self,
        priority: i32,
        operation: Operation,
        data: Vec<T>,
    ) -> Ticket<Vec<T>> {
        let (sender, result) = bounded(1);
        let bytes = size_of_val(&data[..]);
        let work = Work::Fusible(fusion::Part::new(operation, data, sender));
        self.push(Entry { priority, bytes, work }, result)
    }

    /// Queues calls that no [`Operation`] describes, such as a barrier, messages, uneven
    /// collectives or those on group buffers. `work` may differ by rank, and is never fused.
    /// `bytes` is what it counts for towards [`Limits::flush_bytes`], and is the same on every
    /// rank.
    pub fn queue_with<B: Send + 'static>(
        &mut self,
        priority: i32,
        bytes: usize,
        mut buffers: B,
        work: impl FnOnce(&Group, &mut B) -> Result<()> + Send + 'static,
    ) -> Ticket<B> {
        let (sender, result) = bounded(1);
        let status = self.status.clone();
        let work = move |group: &Group| {
            // The error must be in place before the sender is dropped.
            work(group, &mut buffers).inspect_err(|error| _ = status.error.set(error.clone()))?;
            _ = sender.send(buffers);
            Ok(())
        };
        self.push(Entry { priority, bytes, work: Work::Other(Some(Box::new(work))) }, result)
    }

    /// Starts the queued operations in the background, and returns at once.
    pub fn flush(&mut self) {
        if self.entries.is_empty() {
            return;
        }
        let status = std::mem::take(&mut self.status);
        status.is_flushed.store(true, Relaxed);
        self.bytes = 0;
        let fuse_bytes = self.limits.fuse_bytes;
        // Results and errors go to the tickets.
        drop(self.group.start(std::mem::take(&mut self.entries), move |group, entries| {
            let mut entries = std::mem::take(entries);
            batch::run(group, &mut entries, fuse_bytes)
                .inspect_err(|error| _ = status.error.set(error.clone()))
        }));
    }

    /// Waits for the operation that `ticket` stands for, and returns its result. If it is still
    /// queued, the queue is flushed first.
    pub fn wait<B>(&mut self, ticket: Ticket<B>) -> Result<B> {
        let operation = "waiting for a queued operation";
        if Arc::ptr_eq(&ticket.batch, &self.status) {
            self.flush();
        } else if !ticket.batch.is_flushed.load(Relaxed) {
            return Err(Error::invalid(operation, "it is still queued in another scheduler"));
        }
        ticket.result.recv().map_err(|_| {
            let abandoned = || Error::system(operation, "its batch panicked or could not start");
            ticket.batch.error.get().cloned().unwrap_or_else(abandoned)
        })
    }

    fn push<B>(&mut self, entry: Entry, result: Receiver<B>) -> Ticket<B> {
        let ticket = Ticket { result, batch: self.status.clone() };
        self.bytes = self.bytes.saturating_add(entry.bytes);
        self.entries.push(entry);
        if self.entries.len() >= self.limits.flush_count || self.bytes >= self.limits.flush_bytes {
            self.flush();
        }
        ticket
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.flush();
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler")
            .field("group", &self.group)
            .field("limits", &self.limits)
            .field("queued", &self.entries.len())
            .finish_non_exhaustive()
    }
}
