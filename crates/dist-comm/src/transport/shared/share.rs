//! One rank's share of a reduction, in memory that it reaches by address.

use std::ops::Range;
use std::slice;

use super::Task;
use crate::algorithms::{Order, Reduction, prefetch_for_writing};

/// Reduced and then copied to the other ranks, while it is in the first-level cache.
const BLOCK_BYTES: usize = 4 << 10;

pub(super) struct Share<'a> {
    rank: usize,
    /// The start of each rank's buffer for the result, which is also its first term if it has one.
    pub(super) results: Vec<*mut u8>,
    /// The start of each term.
    pub(super) terms: Vec<*const u8>,
    order: Order<'a>,
    reduction: Reduction,
    /// Whether the other ranks get the result too.
    spreads: bool,
}

impl<'a> Share<'a> {
    /// `address` gives the start of a rank's first buffer, its second, and so on.
    pub(super) fn locate(
        task: &Task<'a>,
        mut address: impl FnMut(usize, usize) -> Option<*mut u8>,
    ) -> Option<Self> {
        let (topology, order) = (&task.site.topology, task.order);
        let results = (0..topology.size()).map(|rank| address(rank, 0)).collect::<Option<_>>()?;
        let mut terms = vec![std::ptr::null(); order.terms()];
        for rank in 0..topology.size() {
            for (index, number) in order.terms_of(rank).enumerate() {
                terms[number] = address(rank, index)?.cast_const();
            }
        }
        let (rank, reduction, spreads) = (topology.rank(), task.reduction, task.shares.is_none());
        Some(Self { rank, results, terms, order, reduction, spreads })
    }

    /// # Safety
    /// `bytes` of every term must be readable and of every result writable, and nothing else may
    /// be using them. No two may overlap, but for a result and the same rank's first term.
    pub(super) unsafe fn reduce(&self, bytes: Range<usize>, stack: &mut Vec<u128>) {
        let my_terms = self.order.terms_of(self.rank);
        // SAFETY: the caller vouches for the bytes.
        let read = |number: usize, bytes: &Range<usize>| unsafe {
            slice::from_raw_parts(self.terms[number].add(bytes.start), bytes.len())
        };
        // SAFETY: as above. A result is this rank's first term, which is then not also `read`, or
        // another rank's, which is written only after it has been read.
        let result = |rank: usize, bytes: &Range<usize>| unsafe {
            slice::from_raw_parts_mut(self.results[rank].add(bytes.start), bytes.len())
        };
        if let Some(fold_both) = self.reduction.fold_both
            && (self.results.len(), self.terms.len(), my_terms.len(), self.spreads)
                == (2, 2, 1, true)
        {
            return fold_both(result(self.rank, &bytes), result(1 - self.rank, &bytes));
        }
        let others = (0..self.results.len()).filter(|&rank| self.spreads && rank != self.rank);
        for block in cut(bytes, BLOCK_BYTES) {
            for rank in others.clone() {
                prefetch_for_writing(self.results[rank].wrapping_add(block.start), block.len());
            }
            let out = result(self.rank, &block);
            let is_out = |number| !my_terms.is_empty() && number == my_terms.start;
            let term = |number| (!is_out(number)).then(|| read(number, &block));
            self.reduction.combine(self.order, &term, out, stack);
            for rank in others.clone() {
                result(rank, &block).copy_from_slice(out);
            }
        }
    }
}

pub(super) fn cut(bytes: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(len).map(move |start| start..bytes.end.min(start + len))
}
