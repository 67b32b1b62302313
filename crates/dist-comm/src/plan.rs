use std::ops::Range;
use std::sync::Arc;

use dist_core::{Subtree, TreeSum};

use crate::digest::digest;
use crate::{Error, Result};

/// Says which rank holds which *leaves* of an [ordered sum](crate::Group::ordered_sum). The leaves
/// are the numbered terms that it adds, such as the gradients of a step's micro-batches. Make a
/// plan once: clones are cheap.
#[derive(Clone, Debug)]
pub struct SumPlan(Arc<Terms>);

/// A term is one rank's sum of one subtree. They are numbered from left to right.
#[derive(Debug)]
struct Terms {
    subtrees: Vec<Subtree>,
    of_rank: Vec<Range<usize>>,
    /// How many additions follow each term in a [`TreeSum`].
    joins: Vec<u32>,
    digest: u64,
}

impl SumPlan {
    /// Makes the plan in which rank `r` holds the leaves numbered `leaves[r]`. The ranges may be
    /// empty and in any order, and must together hold each leaf from 0 up exactly once.
    pub fn new(leaves: &[Range<usize>]) -> Result<Self> {
        let mut holders: Vec<_> = (0..leaves.len()).filter(|&r| !leaves[r].is_empty()).collect();
        holders.sort_by_key(|&rank| leaves[rank].start);
        let total = holders
            .iter()
            .try_fold(0, |next, &rank| (leaves[rank].start == next).then_some(leaves[rank].end));
        let Some(total @ 1..) = total else {
            let reason = "the ranges must hold leaf 0 and those after it, each once";
            return Err(Error::invalid(format_args!("a sum plan of {leaves:?}"), reason));
        };

        let (mut subtrees, mut of_rank) = (Vec::new(), vec![0..0; leaves.len()]);
        for &rank in &holders {
            let first = subtrees.len();
            subtrees.extend(Subtree::cover(leaves[rank].clone(), total));
            of_rank[rank] = first..subtrees.len();
        }
        let mut sum = TreeSum::new(total);
        let joins = subtrees.iter().map(|&subtree| sum.count_additions(subtree) as u32).collect();
        let digest = digest(holders.iter().flat_map(|&rank| [rank, leaves[rank].end]));
        Ok(Self(Arc::new(Terms { subtrees, of_rank, joins, digest })))
    }

    /// Returns the subtrees whose sums `rank` must pass to an ordered sum, from left to right. They
    /// are [`Subtree::cover`] of its leaves.
    pub fn subtrees(&self, rank: usize) -> &[Subtree] {
        self.0.of_rank.get(rank).map_or(&[], |terms| &self.0.subtrees[terms.clone()])
    }

    pub(crate) fn ranks(&self) -> usize {
        self.0.of_rank.len()
    }

    pub(crate) fn terms_of(&self, rank: usize) -> Range<usize> {
        self.0.of_rank[rank].clone()
    }

    pub(crate) fn joins(&self) -> &[u32] {
        &self.0.joins
    }

    pub(crate) fn digest(&self) -> u64 {
        self.0.digest
    }
}
