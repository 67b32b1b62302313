//! The compressed sum of a bucket. Without the feature `compress`, no bucket has one.

use dist_comm::Group;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Real, Result};

use super::{Attempt, Buckets};

#[cfg(feature = "compress")]
#[derive(Default)]
pub(super) struct Compressed<T: Real>(Option<dist_compress::CompressedSum<T>>);

#[cfg(not(feature = "compress"))]
#[derive(Default)]
pub(super) struct Compressed<T>(std::marker::PhantomData<T>);

#[cfg(not(feature = "compress"))]
impl<T: Real> Compressed<T> {
    pub(super) fn sum(&mut self, _: &Group, _: &mut [T], _: &Attempt) -> dist_comm::Result<bool> {
        Ok(false)
    }

    fn settle(&mut self, _: bool) {}

    fn state(&self) -> Option<&dyn State> {
        None
    }

    fn state_mut(&mut self) -> Option<&mut dyn State> {
        None
    }
}

#[cfg(feature = "compress")]
impl<T: Real> Compressed<T> {
    /// Sums `gradient` over the group and returns true, unless this step goes uncompressed.
    pub(super) fn sum(
        &mut self,
        group: &Group,
        gradient: &mut [T],
        attempt: &Attempt,
    ) -> dist_comm::Result<bool> {
        let Some(sum) = self.0.as_mut().filter(|sum| !sum.is_warming_up(attempt.step)) else {
            return Ok(false);
        };
        sum.sum(group, gradient, attempt.loss_scale, attempt.step).map_err(
            |error| match error {
                dist_core::Error::External(cause) => match cause.downcast() {
                    Ok(failure) => *failure,
                    Err(other) => dist_comm::Error::invalid("compressing a gradient", other),
                },
                other => dist_comm::Error::invalid("compressing a gradient", other),
            },
        )?;
        Ok(true)
    }

    fn settle(&mut self, applied: bool) {
        match &mut self.0 {
            Some(sum) if applied => sum.commit(),
            Some(sum) => sum.discard(),
            None => {}
        }
    }

    fn state(&self) -> Option<&dyn State> {
        Some(self.0.as_ref()?)
    }

    fn state_mut(&mut self) -> Option<&mut dyn State> {
        Some(self.0.as_mut()?)
    }
}

impl<T: Real> Buckets<T> {
    /// Compresses every bucket with `codec` from now on.
    #[cfg(feature = "compress")]
    pub(crate) fn compress(
        &mut self,
        config: &crate::Config,
        codec: dist_compress::PayloadCodec<T>,
    ) -> Result<()> {
        let (layout, codec) = (&self.layout, codec.with_buffers(self.pool.clone()));
        let key = dist_core::RandomKey::new(config.seed).named("compression");
        for bucket in self.buckets.iter_mut().flatten() {
            let mut tensors = Vec::new();
            for used in bucket.uses.clone() {
                let segment = layout.segment_of(used);
                for parameter in
                    segment.members.iter().map(|member| &layout.parameters[member.parameter])
                {
                    // Each use of a tied weight has a residual of its own.
                    let name = match layout.declaration(used, parameter) {
                        0 => parameter.name().to_owned(),
                        later => format!("{}#{later}", parameter.name()),
                    };
                    tensors.push((name, parameter.spec.shape.clone()));
                }
            }
            let sum = dist_compress::CompressedSum::new(
                &self.group,
                codec.clone(),
                &tensors,
                key,
                config.compression,
            )?;
            bucket.compressed = Compressed(Some(sum));
        }
        // A lossy sum has no use for the tree, or for the memory that it takes.
        self.ordered = false;
        Ok(())
    }

    /// Keeps or drops what this step did to the residuals.
    pub(crate) fn settle(&mut self, applied: bool) {
        self.buckets.iter_mut().flatten().for_each(|bucket| bucket.compressed.settle(applied));
    }
}

impl<T: Real> State for Buckets<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let mut states =
            self.buckets.iter().flatten().filter_map(|bucket| bucket.compressed.state());
        states.try_for_each(|state| state.save(to))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let mut states =
            self.buckets.iter_mut().flatten().filter_map(|bucket| bucket.compressed.state_mut());
        states.try_for_each(|state| state.load(from))
    }
}
