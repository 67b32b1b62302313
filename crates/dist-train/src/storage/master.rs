use dist_amp::{Precision, WorkingCopy};
use dist_core::{Real, Result};

const BLOCK: usize = 1024;

/// The full-precision values behind a weight that its model stores in 16 bits.
pub(super) struct Master<T> {
    full: Vec<T>,
    /// What the model was last given.
    rounded: WorkingCopy,
}

impl<T: Real> Master<T> {
    pub(super) fn new(precision: Precision, stored: &[T]) -> Result<Self> {
        Ok(Self { full: stored.to_vec(), rounded: WorkingCopy::new(precision, stored)? })
    }

    /// Lends the full values, and then rounds them into `stored`. An element that the model's
    /// owner has changed since the last call, by loading weights for one, is taken over first.
    pub(super) fn lend(
        &mut self,
        stored: &mut [T],
        work: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        let mut given = [T::zero(); BLOCK];
        for (start, stored) in (0..).step_by(BLOCK).zip(stored.chunks(BLOCK)) {
            let range = start..start + stored.len();
            let given = &mut given[..stored.len()];
            self.rounded.weights(&self.full).slice(range.clone()).widen_into(given)?;
            for ((full, stored), given) in self.full[range].iter_mut().zip(stored).zip(given) {
                *full = if stored == given { *full } else { *stored };
            }
        }
        work(&mut self.full)?;
        self.rounded.refresh(&self.full)?;
        self.rounded.weights(&self.full).widen_into(stored)
    }
}
