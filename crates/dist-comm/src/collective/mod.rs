//! One rank's part in a collective, as the back ends and the algorithms are given it.

pub(crate) mod signature;

use std::ops::Range;

use dist_core::DType;

use self::signature::{Kind, Signature};
use crate::topology::Topology;
use crate::{Error, ReduceOp, Result, SumPlan};

/// One rank's part in a collective, as bytes. The lengths and the root have been checked, and
/// each buffer is aligned for its elements.
// The fields are private because the back ends' unsafe code relies on those checks.
#[derive(Debug)]
pub struct Collective<'a> {
    pub(crate) dtype: DType,
    pub(crate) operation: Operation<'a>,
    pub(crate) signature: Signature,
}

/// A collective with its buffers, as a back end is given it. The buffers are bytes, and the other
/// fields are the arguments of the [`Group`](crate::Group) method of the same name.
#[derive(Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the arguments of those methods")]
pub enum Operation<'a> {
    /// Waits until every rank has made the call.
    Barrier,
    /// Replaces `data` on every rank with the reduction by `op` of all ranks' `data`.
    AllReduce { data: &'a mut [u8], op: ReduceOp },
    /// Replaces `data` on the rank `root` with the reduction by `op` of all ranks' `data`.
    Reduce { data: &'a mut [u8], op: ReduceOp, root: usize },
    /// Replaces `data` on every rank with that of the rank `root`.
    Broadcast { data: &'a mut [u8], root: usize },
    /// Fills in the other ranks' shares of `data`. This rank's own share holds its contribution.
    AllGather { data: &'a mut [u8], shares: &'a Shares },
    /// Reduces all ranks' `all` by `op`, and leaves this rank's share of the result in `mine`.
    ReduceScatter { all: &'a [u8], mine: &'a mut [u8], shares: &'a Shares, op: ReduceOp },
    /// Fills `all` on the rank `root` with every rank's `mine`. On other ranks, `all` is empty.
    Gather { mine: &'a [u8], all: &'a mut [u8], shares: &'a Shares, root: usize },
    /// Fills `mine` with this rank's share of `all` on the rank `root`. On other ranks, `all` is
    /// empty.
    Scatter { all: &'a [u8], mine: &'a mut [u8], shares: &'a Shares, root: usize },
    /// Sends each rank its share of `input`, which `sent` cuts up, and receives from each its share
    /// of `output`, which `received` cuts up.
    AllToAll { input: &'a [u8], sent: &'a Shares, output: &'a mut [u8], received: &'a Shares },
    /// Adds the ranks' terms in the order of `plan`, and leaves the sum in `data`. With `shares`, a
    /// rank gets only its own share of the sum, as in a reduce-scatter.
    OrderedSum {
        plan: &'a SumPlan,
        data: &'a mut [u8],
        rest: &'a [&'a [u8]],
        shares: Option<&'a Shares>,
    },
}

impl<'a> Collective<'a> {
    #[inline]
    pub(crate) fn new(dtype: DType, operation: Operation<'a>) -> Self {
        Self { dtype, signature: Signature::of(dtype, &operation), operation }
    }

    /// Returns the type of the elements that the collective's buffers hold.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns which collective this is, with its arguments and buffers.
    pub fn operation(&self) -> &Operation<'a> {
        &self.operation
    }

    /// Takes the operation with its buffers, for a back end that runs the collective itself.
    pub fn into_operation(self) -> Operation<'a> {
        self.operation
    }

    /// Fails unless the call suits this rank of this group. A wrapper may pass on one that was
    /// checked for another.
    #[inline]
    pub(crate) fn check(&self, topology: &Topology) -> Result<()> {
        let (rank, size) = (topology.rank(), topology.size());
        let is_whole =
            |shares: &Shares, all: &[u8]| shares.ranks() == size && shares.total() == all.len();
        let is_mine = |shares: &Shares, mine: &[u8]| {
            shares.ranks() == size && shares.bytes(rank).len() == mine.len()
        };
        let is_rooted = |shares, all, mine, root: usize| {
            root < size && is_mine(shares, mine) && (root != rank || is_whole(shares, all))
        };
        let fits = match &self.operation {
            Operation::Barrier | Operation::AllReduce { .. } => true,
            Operation::Reduce { root, .. } | Operation::Broadcast { root, .. } => *root < size,
            Operation::AllGather { data, shares } => is_whole(shares, data),
            Operation::ReduceScatter { all, mine, shares, .. } => {
                is_whole(shares, all) && is_mine(shares, mine)
            }
            Operation::Gather { mine, all, shares, root } => is_rooted(shares, all, mine, *root),
            Operation::Scatter { all, mine, shares, root } => is_rooted(shares, all, mine, *root),
            Operation::AllToAll { input, sent, output, received } => {
                is_whole(sent, input) && is_whole(received, output)
            }
            Operation::OrderedSum { plan, data, rest, shares } => {
                plan.ranks() == size
                    && plan.subtrees(rank).len().saturating_sub(1) == rest.len()
                    && shares.is_none_or(|shares| is_whole(shares, data))
            }
        };
        if fits {
            return Ok(());
        }
        let reason = format_args!("it was made for another group than rank {rank} of {size}");
        Err(Error::invalid(self.signature, reason))
    }

    /// Marks this as a part of a larger call, so that it matches only the same part.
    pub(crate) fn part_of(mut self, kind: Kind) -> Self {
        self.signature = self.signature.renamed(kind);
        self
    }
}

/// How a collective's buffer is cut into consecutive *shares*, one for each rank, in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shares {
    /// Byte offsets, from 0 to the total.
    edges: Vec<usize>,
}

impl Shares {
    /// Shares of these numbers of elements. A total that overflows sticks at `usize::MAX`, which
    /// is no buffer's length.
    pub(crate) fn new(lengths: impl IntoIterator<Item = usize>, dtype: DType) -> Self {
        let ends = lengths.into_iter().scan(0usize, |end, length| {
            *end = end.saturating_add(length.saturating_mul(dtype.size()));
            Some(*end)
        });
        Self { edges: [0].into_iter().chain(ends).collect() }
    }

    /// Returns the range of the buffer's bytes that belongs to `rank`.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn bytes(&self, rank: usize) -> Range<usize> {
        self.edges[rank]..self.edges[rank + 1]
    }

    fn ranks(&self) -> usize {
        self.edges.len() - 1
    }

    pub(crate) fn total(&self) -> usize {
        self.edges[self.edges.len() - 1]
    }

    pub(crate) fn edges(&self) -> &[usize] {
        &self.edges
    }
}
