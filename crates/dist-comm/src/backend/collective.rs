use std::ops::Range;

use dist_core::DType;

use super::signature::{Kind, Signature};
use crate::{ReduceOp, SumPlan};

/// One rank's part in a collective, as bytes. The lengths and the root have been checked, and
/// each buffer is aligned for its elements.
#[derive(Debug)]
pub struct Collective<'a> {
    /// The type of the elements.
    pub dtype: DType,
    /// What to do with them.
    pub operation: Operation<'a>,
    pub(crate) signature: Signature,
}

/// The collectives. Each is described at the [`Group`](crate::Group) method of the same name.
#[derive(Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the arguments of those methods")]
pub enum Operation<'a> {
    Barrier,
    AllReduce {
        data: &'a mut [u8],
        op: ReduceOp,
    },
    Reduce {
        data: &'a mut [u8],
        op: ReduceOp,
        root: usize,
    },
    Broadcast {
        data: &'a mut [u8],
        root: usize,
    },
    /// In place: this rank's share of `data` is its contribution.
    AllGather {
        data: &'a mut [u8],
        shares: &'a Shares,
    },
    ReduceScatter {
        all: &'a [u8],
        mine: &'a mut [u8],
        shares: &'a Shares,
        op: ReduceOp,
    },
    /// `all` is empty except on the root.
    Gather {
        mine: &'a [u8],
        all: &'a mut [u8],
        shares: &'a Shares,
        root: usize,
    },
    /// `all` is empty except on the root.
    Scatter {
        all: &'a [u8],
        mine: &'a mut [u8],
        shares: &'a Shares,
        root: usize,
    },
    AllToAll {
        input: &'a [u8],
        sent: &'a Shares,
        output: &'a mut [u8],
        received: &'a Shares,
    },
    /// With `shares`, only the reduce-scatter half.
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

    /// Marks this as a part of a larger call, so that it matches only the same part.
    pub(crate) fn part_of(mut self, kind: Kind) -> Self {
        self.signature = self.signature.renamed(kind);
        self
    }
}

/// A buffer cut into one consecutive share per rank.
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

    /// The bytes that belong to `rank`.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn bytes(&self, rank: usize) -> Range<usize> {
        self.edges[rank]..self.edges[rank + 1]
    }

    pub(crate) fn total(&self) -> usize {
        self.edges[self.edges.len() - 1]
    }

    pub(crate) fn edges(&self) -> &[usize] {
        &self.edges
    }
}
