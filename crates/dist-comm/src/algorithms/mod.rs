//! The collectives, each written once over a [`Wire`].
//!
//! Below, W is the number of ranks and n the bytes of the whole buffer. A *step* sends a message,
//! receives one, or does both at once. A *share* is the part of a buffer that one rank answers for.
//! A reduction goes through a long buffer in *rounds*, in which no message exceeds a *chunk*, so
//! that its staging is bounded and in cache; the step counts given are per round.
//!
//! Call matching rests on two rules that every algorithm keeps. Its first step sends to rank + 1
//! and receives from rank − 1, so different calls meet instead of hanging. And no rank finishes
//! before it has heard from every other, directly or not, so none returns from a mismatch.

mod direct;
mod kernel;
mod movement;
mod ring;
mod streaming;
mod tree;

use std::ops::Range;

use self::direct::Contribution;
pub(crate) use self::kernel::{Fold, Order, Reduction};
pub(crate) use self::streaming::{prefetch_for_writing, take_and_refill};
use crate::collective::{Collective, Operation};
use crate::topology::Topology;
use crate::{Algorithm, ReduceOp, Result};

/// The chunk where a step costs system calls and a network's latency.
pub(crate) const NETWORK_CHUNK_BYTES: usize = 1 << 20;
/// Up to this W × n, every rank gathers all the terms and reduces them itself.
const GATHERED_BYTES: usize = 64 << 10;
/// Below this many bytes per place in their rings, the rings' steps cost more than a tree's bytes.
const BYTES_PER_PLACE: usize = 8 << 10;

/// Where a received message goes: over `data`, or folded into it.
pub(crate) struct Sink<'a> {
    pub(crate) data: &'a mut [u8],
    pub(crate) fold: Option<Fold>,
}

impl<'a> Sink<'a> {
    pub(crate) fn copy(data: &'a mut [u8]) -> Self {
        Self { data, fold: None }
    }
}

/// Moves bytes between the ranks of one call, in order. A send may wait for its receive.
pub(crate) trait Wire {
    fn step(&mut self, send: Option<(usize, &[u8])>, recv: Option<(usize, Sink<'_>)>)
    -> Result<()>;
}

/// The choices that all ranks share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub(crate) algorithm: Algorithm,
    pub(crate) chunk_bytes: usize,
}

/// Working memory that is kept from call to call.
#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) staging: Vec<u8>,
    pub(crate) stack: Vec<u128>,
}

/// One rank in one call.
pub(crate) struct Runner<'a> {
    pub(crate) wire: &'a mut dyn Wire,
    pub(crate) topology: &'a Topology,
    pub(crate) tuning: Tuning,
}

impl Runner<'_> {
    pub(crate) fn run(&mut self, call: Collective<'_>, scratch: &mut Scratch) -> Result<()> {
        let reduction = |op| Reduction::new(call.dtype, op);
        let by_rank = Order::Ranks(self.size());
        match call.operation {
            Operation::Barrier => self.barrier(),
            Operation::AllReduce { data, op } => self.all_reduce(data, &reduction(op)?, scratch),
            Operation::Reduce { data, op, root } => {
                self.barrier()?;
                let reduction = reduction(op)?;
                if let Some(fold) = reduction.pairwise() {
                    return self.tree_reduce(data, &reduction, fold, root, scratch);
                }
                let len = data.len();
                let share = |rank| if rank == root { 0..len } else { 0..0 };
                let terms = Contribution::InPlace { data, rest: &[] };
                self.direct_reduce_scatter(terms, &share, by_rank, &reduction, scratch)
            }
            Operation::Broadcast { data, root } => self.broadcast(data, root),
            Operation::AllGather { data, shares } => self.all_gather(data, shares, scratch),
            Operation::ReduceScatter { all, mine, shares, op } => {
                let (terms, share) = (Contribution::Apart { all, mine }, |rank| shares.bytes(rank));
                self.direct_reduce_scatter(terms, &share, by_rank, &reduction(op)?, scratch)
            }
            Operation::Gather { mine, all, shares, root } => self.gather(mine, all, shares, root),
            Operation::Scatter { all, mine, shares, root } => self.scatter(all, mine, shares, root),
            Operation::AllToAll { input, sent, output, received } => {
                self.all_to_all(input, sent, output, received)
            }
            Operation::OrderedSum { plan, data, rest, shares } => {
                let (order, sum) = (Order::Plan(plan), reduction(ReduceOp::Sum)?);
                let Some(shares) = shares else {
                    return self.direct_all_reduce(data, rest, order, &sum, scratch);
                };
                let terms = Contribution::InPlace { data, rest };
                self.direct_reduce_scatter(terms, &|rank| shares.bytes(rank), order, &sum, scratch)
            }
        }
    }

    fn all_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (size, algorithm) = (self.size(), self.tuning.algorithm);
        if size == 1 {
            return Ok(());
        }
        if algorithm == Algorithm::Auto && data.len().saturating_mul(size) <= GATHERED_BYTES {
            return self.gathered_all_reduce(data, reduction, scratch);
        }
        // A wide accumulator must see every term at one rank.
        let Some(fold) = reduction.pairwise() else {
            return self.direct_all_reduce(data, &[], Order::Ranks(size), reduction, scratch);
        };
        match if algorithm == Algorithm::Auto { self.choose(data.len()) } else { algorithm } {
            Algorithm::Tree => self.tree_all_reduce(data, reduction, fold),
            Algorithm::Hierarchical => self.hierarchical_all_reduce(data, reduction, fold),
            Algorithm::Ring | Algorithm::Auto => self.ring_all_reduce(data, reduction, fold),
        }
    }

    fn choose(&self, bytes: usize) -> Algorithm {
        let (size, hosts) = (self.size(), self.topology.nodes());
        let (rings, places) = match hosts.len() > 1 && hosts.iter().all(|ranks| ranks.len() > 1) {
            true => (Algorithm::Hierarchical, hosts.len() + size / hosts.len()),
            false => (Algorithm::Ring, size),
        };
        if size > 3 && bytes < places * BYTES_PER_PLACE { Algorithm::Tree } else { rings }
    }

    /// Dissemination: ⌈log₂ W⌉ empty steps.
    pub(crate) fn barrier(&mut self) -> Result<()> {
        doublings(self.size()).try_for_each(|distance| self.shift(distance, &[], &mut []))
    }

    /// The first step of an algorithm that would not start with its neighbours.
    fn greet_neighbours(&mut self) -> Result<()> {
        self.shift(1, &[], &mut [])
    }

    /// Sends to the rank `distance` ahead, and receives from the one as far behind.
    fn shift(&mut self, distance: usize, send: &[u8], recv: &mut [u8]) -> Result<()> {
        let (ahead, behind) = (self.ahead(distance), self.behind(distance));
        self.wire.step(Some((ahead, send)), Some((behind, Sink::copy(recv))))
    }

    fn rank(&self) -> usize {
        self.topology.rank()
    }

    fn size(&self) -> usize {
        self.topology.size()
    }

    fn ahead(&self, distance: usize) -> usize {
        wrap(self.rank() + distance, self.size())
    }

    fn behind(&self, distance: usize) -> usize {
        wrap(self.rank() + self.size() - distance, self.size())
    }

    /// The chunk, in whole elements and no larger than `limit` allows.
    fn chunk(&self, reduction: &Reduction, limit: usize) -> usize {
        (self.tuning.chunk_bytes.min(limit) / reduction.size).max(1) * reduction.size
    }
}

/// `index % size` for an index below twice the size, without a division.
fn wrap(index: usize, size: usize) -> usize {
    if index < size { index } else { index - size }
}

/// 1, 2, 4 and so on, below `size`.
pub(crate) fn doublings(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}

/// The first `len` items of a buffer that only ever grows.
pub(crate) fn grown<T: Copy + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        buffer.resize(len, T::default());
    }
    &mut buffer[..len]
}

/// Part `index` of `len` bytes cut evenly into `parts`, in multiples of `unit`. The last parts may
/// be short or empty, and those past `parts` are empty.
pub(crate) fn even_share(len: usize, parts: usize, unit: usize, index: usize) -> Range<usize> {
    let width = len.div_ceil(parts).next_multiple_of(unit);
    (index * width).min(len)..((index + 1) * width).min(len)
}

/// `data` in rounds of `bytes`. An empty buffer is one round, so that its call is matched too.
fn rounds(data: &mut [u8], bytes: usize) -> impl Iterator<Item = &mut [u8]> {
    let empty = data.is_empty().then_some(&mut [][..]);
    data.chunks_mut(bytes).chain(empty)
}

/// Two parts of `data` that do not overlap.
fn two_parts(data: &mut [u8], read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]) {
    if write.is_empty() {
        (&data[read], &mut [])
    } else if read.is_empty() {
        (&[], &mut data[write])
    } else if read.start < write.start {
        let (low, high) = data.split_at_mut(write.start);
        (&low[read], &mut high[..write.len()])
    } else {
        let (low, high) = data.split_at_mut(read.start);
        (&high[..read.len()], &mut low[write])
    }
}
