//! The typed handle over a back end.

mod arrays;
mod buffer;
mod collectives;
mod messages;
mod ordered;
mod pending;
mod queue;
mod timer;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dist_core::DType;
use parking_lot::{Mutex, MutexGuard};

pub use self::buffer::{GroupBuffer, SharedSlice};
pub use self::pending::Pending;
use self::queue::Queue;
use self::timer::Timer;
use crate::backend::{Collective, Operation, ProcessGroup, Shares, Topology};
use crate::collective::signature::Kind;
use crate::{Backend, Error, Generation, Result};

/// A reason must fit a socket's buffer, since its rank does not wait for it to be read.
const MAX_REASON_CHARS: usize = 2_000;

/// One rank's handle on a group of ranks, like PyTorch's `ProcessGroup`. It has the collectives and
/// the point-to-point messages. Its clones are the same rank.
///
/// Every rank must make the same collective calls in the same order, so make them from one thread
/// at a time, and give each further thread a group of its own from [`Group::split`]. Any error,
/// a bad argument included, ends the job for every rank.
///
/// Let the last clone be dropped before the process exits: that is how the other ranks tell a
/// rank that has finished from one that has died.
#[derive(Clone)]
pub struct Group {
    /// `None` for the handle that queued work is given. It comes first, so that the queue drains
    /// before the back end closes.
    queue: Option<Arc<Queue>>,
    core: Arc<Core>,
}

struct Core {
    backend: Arc<dyn ProcessGroup>,
    generation: Option<Generation>,
    /// Held for the length of a collective.
    turn: Mutex<()>,
    calls: AtomicU64,
    timer: Timer,
}

/// What one rank has done in one group, as [`Group::stats`] returns it. A subgroup keeps its own
/// counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of collectives and point-to-point calls that this rank has made.
    pub calls: u64,
    /// The number of rounds of communication, each of which sends a message, receives one, or does
    /// both at once.
    pub steps: u64,
    /// The bytes of data that this rank has sent to other ranks, as the back end counted them.
    pub bytes_sent: u64,
    /// The bytes of data that this rank has received from other ranks, as the back end counted
    /// them.
    pub bytes_received: u64,
    /// The time that this rank has spent in the group's calls, on the background thread too. It
    /// includes waiting for other ranks. Over a run of calls that each take under two microseconds,
    /// it is an estimate from a clock that ticks every few milliseconds.
    pub time: Duration,
}

impl Group {
    /// Makes a group on a back end of your own, or on one that wraps another group's
    /// [`Group::process_group`].
    pub fn new(backend: impl ProcessGroup) -> Self {
        Self::over(Arc::new(backend), None)
    }

    pub(crate) fn of_generation(backend: impl ProcessGroup, generation: Generation) -> Self {
        Self::over(Arc::new(backend), Some(generation))
    }

    fn over(backend: Arc<dyn ProcessGroup>, generation: Option<Generation>) -> Self {
        let turn = Mutex::new(());
        let core =
            Arc::new(Core { backend, generation, turn, calls: 0.into(), timer: Timer::default() });
        let direct = Self { queue: None, core: core.clone() };
        Self { queue: Some(Arc::new(Queue::new(direct))), core }
    }

    /// Returns the group's back end, so that another back end can wrap it.
    pub fn process_group(&self) -> Arc<dyn ProcessGroup> {
        self.core.backend.clone()
    }

    /// Returns this rank's number in the group, counted from 0.
    pub fn rank(&self) -> usize {
        self.topology().rank()
    }

    /// Returns the number of ranks in the group, which PyTorch calls its world size.
    pub fn size(&self) -> usize {
        self.topology().size()
    }

    /// Returns this rank's index among the group's ranks on its host, counted from 0.
    pub fn local_rank(&self) -> usize {
        self.topology().local_rank()
    }

    /// The number of the group's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.topology().local_ranks().len()
    }

    /// The number of this rank's host. Hosts are counted from 0, in the order of their first ranks.
    pub fn node(&self) -> usize {
        self.topology().node()
    }

    /// The `host:port` at which the ranks met, if they met at one.
    pub fn master_address(&self) -> Option<&str> {
        self.topology().master()
    }

    /// Returns the back end that carries the group's data. [`Backend::Auto`] stands for a mix of
    /// shared memory and TCP.
    pub fn backend(&self) -> Backend {
        self.core.backend.backend()
    }

    /// Returns the calls, bytes and time that this rank has spent in this group so far.
    pub fn stats(&self) -> Stats {
        let traffic = self.core.backend.traffic();
        Stats {
            calls: self.core.calls.load(Relaxed),
            steps: traffic.steps,
            bytes_sent: traffic.bytes_sent,
            bytes_received: traffic.bytes_received,
            time: self.core.timer.total(),
        }
    }

    /// Ends the job: every rank's calls fail at once with this rank's number and `reason`. Call it
    /// on a local error that would leave the others waiting. After a failure it does nothing.
    pub fn abort(&self, reason: impl Display) {
        let rank = self.topology().job_rank(self.rank());
        let reason = reason.to_string().chars().take(MAX_REASON_CHARS).collect();
        self.core.backend.fail(Error::Aborted { rank, reason });
    }

    /// Returns the generation of the elastic job that this group belongs to. It is `None` unless a
    /// [`Membership`](crate::Membership) made this group, or the one that it was split from.
    pub fn generation(&self) -> Option<&Generation> {
        self.core.generation.as_ref()
    }

    /// Makes every rank's calls fail, so that all ranks of an elastic job leave for its next group.
    /// It returns the error that they get.
    pub fn end_generation(&self) -> Error {
        self.failed(Error::Regrouping)
    }

    /// Collective: the subgroup of the ranks that pass the same `color`, ranked by `key` and then
    /// by their rank here. Its traffic never crosses another group's, so `split(0, 0)` makes a
    /// second group of the same ranks, for another thread.
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let choices = self.gather_words(Kind::Split, [color, key])?;
        let mut members: Vec<_> = (0..self.size()).filter(|&r| choices[r][0] == color).collect();
        members.sort_by_key(|&rank| choices[rank][1]);
        let subgroup = self.in_turn(|backend| backend.split(&members))?;
        Ok(Self::over(subgroup.into(), self.core.generation.clone()))
    }

    fn topology(&self) -> &Topology {
        self.core.backend.topology()
    }

    /// Every rank's `words`, as a part of a call of `kind`.
    fn gather_words<const N: usize>(
        &self,
        kind: Kind,
        words: [usize; N],
    ) -> Result<Vec<[usize; N]>> {
        let mut all = vec![words.map(|word| word as u64); self.size()];
        let shares = &Shares::new(all.iter().map(|_| N), DType::U64);
        let data = bytemuck::cast_slice_mut(all.as_flattened_mut());
        self.run(Collective::new(DType::U64, Operation::AllGather { data, shares }).part_of(kind))?;
        Ok(all.into_iter().map(|words| words.map(|word| word as usize)).collect())
    }

    #[inline(always)]
    fn run(&self, call: Collective<'_>) -> Result<()> {
        let bytes = call.signature.bytes();
        let _turn = self.take_turn();
        let result = self.core.timer.time(Some(bytes), || self.core.backend.collective(call));
        result.map_err(|error| self.failed(error))
    }

    /// Waits for the queued collectives, and keeps other threads' out until the guard is dropped.
    #[inline]
    fn take_turn(&self) -> MutexGuard<'_, ()> {
        if let Some(queue) = &self.queue {
            queue.drain();
        }
        let turn = self.core.turn.lock();
        self.core.calls.fetch_add(1, Relaxed);
        turn
    }

    /// Runs `work` after the queued collectives, and alone.
    pub(crate) fn in_turn<R>(
        &self,
        work: impl FnOnce(&dyn ProcessGroup) -> Result<R>,
    ) -> Result<R> {
        let _turn = self.take_turn();
        self.timed(work)
    }

    #[inline]
    fn timed<R>(&self, work: impl FnOnce(&dyn ProcessGroup) -> Result<R>) -> Result<R> {
        let result = self.core.timer.time(None, || work(&*self.core.backend));
        result.map_err(|error| self.failed(error))
    }

    /// Tells the other ranks, which would otherwise wait for this one.
    #[cold]
    pub(crate) fn failed(&self, error: Error) -> Error {
        match error {
            Error::Invalid { .. } | Error::System { .. } => self.abort(&error),
            _ => self.core.backend.fail(error.clone()),
        }
        error
    }

    pub(crate) fn check_rank(&self, operation: &str, rank: usize) -> Result<()> {
        self.topology().check_rank(operation, rank).map_err(|error| self.failed(error))
    }

    pub(crate) fn check_len(
        &self,
        operation: &str,
        what: &str,
        expected: usize,
        actual: usize,
    ) -> Result<()> {
        if expected == actual {
            return Ok(());
        }
        let reason = format_args!("expected {what} of length {expected}, got {actual}");
        Err(self.failed(Error::invalid(operation, reason)))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {}, {})", self.rank(), self.size(), self.backend())
    }
}
