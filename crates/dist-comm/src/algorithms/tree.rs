//! Algorithms on a binomial tree. Counted from the root, the parent of a rank is that rank
//! without its lowest set bit.

use super::{Fold, Reduction, Runner, Scratch, Sink, doublings, grown, rounds, wrap};
use crate::Result;

impl Runner<'_> {
    /// 1 + 2⌈log₂ W⌉ steps at the root, the first once per call. A rank sends n bytes to its
    /// parent and to each child; the root has ⌈log₂ W⌉ children.
    pub(super) fn tree_all_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
    ) -> Result<()> {
        self.greet_neighbours()?;
        for data in rounds(data, self.chunk(reduction, usize::MAX)) {
            self.pass_up(data, reduction, fold, 0)?;
            self.pass_down(data, 0)?;
        }
        Ok(())
    }

    /// ⌈log₂ W⌉ steps at the root; every other rank sends n bytes, and keeps its own values.
    pub(super) fn tree_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
        root: usize,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let keeps_values = self.rank() != root && self.children(root).next().is_some();
        for mut data in data.chunks_mut(self.chunk(reduction, usize::MAX)) {
            if keeps_values {
                let copy = grown(&mut scratch.staging, data.len());
                copy.copy_from_slice(data);
                data = copy;
            }
            self.pass_up(data, reduction, fold, root)?;
        }
        Ok(())
    }

    pub(super) fn pass_down(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        if let Some(parent) = self.parent(root) {
            self.wire.step(None, Some((parent, Sink::copy(data))))?;
        }
        self.children(root).rev().try_for_each(|child| self.wire.step(Some((child, data)), None))
    }

    fn pass_up(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
        root: usize,
    ) -> Result<()> {
        for child in self.children(root) {
            self.wire.step(None, Some((child, Sink { data, fold: Some(fold) })))?;
        }
        match self.parent(root) {
            Some(parent) => self.wire.step(Some((parent, data)), None),
            None => {
                reduction.finish(data, self.size());
                Ok(())
            }
        }
    }

    fn parent(&self, root: usize) -> Option<usize> {
        let place = self.behind(root);
        (place > 0).then(|| self.behind(1 << place.trailing_zeros()))
    }

    /// The nearest first.
    fn children(&self, root: usize) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let (rank, size, place) = (self.rank(), self.size(), self.behind(root));
        doublings(size - place)
            .filter(move |distance| distance.trailing_zeros() < place.trailing_zeros())
            .map(move |distance| wrap(rank + distance, size))
    }
}
