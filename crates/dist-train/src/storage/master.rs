//! The full-precision values behind a weight that its model stores in 16 bits.

use dist_amp::{Precision, WorkingCopy};
use dist_core::device::{Array, Operation};
use dist_core::{Real, Result};

use crate::device::{Device, DeviceBuffer, ModelBuffer, ModelDevice, ViewMut, modify};

/// Elements that are rounded at a time on the host.
const BLOCK: usize = 1 << 14;

/// Each method lends the full values, and then rounds them into those that are `stored`. An element
/// that the model's owner has changed since the last call, by loading weights for one, is taken
/// over first.
pub(super) struct Master {
    precision: Precision,
    full: ModelBuffer,
}

impl Master {
    pub(super) fn new<T: Real>(
        device: &ModelDevice<T>,
        precision: Precision,
        stored: &[T],
    ) -> Result<Self> {
        let mut full = device.zeros(T::DTYPE, stored.len())?;
        device.upload(stored, full.view_mut())?;
        Ok(Self { precision, full })
    }

    pub(super) fn lend_on_host<T: Real>(
        &mut self,
        device: &ModelDevice<T>,
        stored: &mut [T],
        work: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<()> {
        let round = |full: &[T], rounded: &mut [T]| {
            WorkingCopy::new(self.precision, full)?.weights(full).widen_into(rounded)
        };
        modify(device, self.full.view_mut(), |full: &mut [T]| {
            let mut given = vec![T::zero(); BLOCK.min(full.len())];
            for (full, stored) in full.chunks_mut(BLOCK).zip(stored.chunks(BLOCK)) {
                round(full, &mut given[..stored.len()])?;
                for ((full, stored), given) in full.iter_mut().zip(stored).zip(&given) {
                    *full = if stored == given { *full } else { *stored };
                }
            }
            work(full)?;
            let mut blocks = full.chunks(BLOCK).zip(stored.chunks_mut(BLOCK));
            blocks.try_for_each(|(full, stored)| round(full, stored))
        })
    }

    pub(super) fn lend_on_device(
        &mut self,
        stored: &mut Array,
        work: impl FnOnce(ViewMut<'_, ModelBuffer>) -> Result<()>,
    ) -> Result<()> {
        if let Some(full) = self.full.array() {
            let given = full.share().cast(stored.dtype())?.cast(full.dtype())?;
            let otherwise = stored.share().cast(full.dtype())?;
            let condition = given.equals(otherwise.share())?;
            *full = full.share().apply(Operation::Where { condition, otherwise })?;
        }
        work(self.full.view_mut())?;
        let dtype = stored.dtype();
        self.full.array().map_or(Ok(()), |full| stored.write(0, full.share().cast(dtype)?))
    }
}
