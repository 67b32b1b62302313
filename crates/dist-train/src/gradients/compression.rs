//! The compressed sum of a bucket. Without the feature `compress`, no bucket has one.

use dist_comm::Group;
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Real, Result};

use super::{Attempt, Buckets, interrupted};
use crate::device::{Transport, ViewMut};

#[cfg(feature = "compress")]
#[derive(Default)]
pub(super) struct Compressed<T: Real>(Option<dist_compress::CompressedSum<T>>);

#[cfg(not(feature = "compress"))]
#[derive(Default)]
pub(super) struct Compressed<T>(std::marker::PhantomData<T>);

#[cfg(not(feature = "compress"))]
impl<T: Real> Compressed<T> {
    pub(super) fn sum<D: Transport>(
        &mut self,
        _: &D,
        _: &Group,
        _: ViewMut<'_, D::Buffer>,
        _: &Attempt,
    ) -> Result<bool> {
        Ok(false)
    }

    fn end_step(&mut self, _: bool) {}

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
    pub(super) fn sum<D: Transport>(
        &mut self,
        device: &D,
        group: &Group,
        gradient: ViewMut<'_, D::Buffer>,
        attempt: &Attempt,
    ) -> Result<bool> {
        let Some(sum) = self.0.as_mut().filter(|sum| !sum.is_warming_up(attempt.step)) else {
            return Ok(false);
        };
        crate::device::modify(device, gradient, |gradient: &mut [T]| {
            sum.sum(group, gradient, attempt.loss_scale, attempt.step)
        })?;
        Ok(true)
    }

    fn end_step(&mut self, applied: bool) {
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

impl<D: Transport> Buckets<D> {
    /// Compresses every bucket with `codec` from now on.
    #[cfg(feature = "compress")]
    pub(crate) fn compress(
        &mut self,
        config: &crate::config::Config,
        codec: dist_compress::PayloadCodec<D::Real>,
    ) -> Result<()> {
        let layout = &self.layout;
        let codec = codec.with_buffers(self.device.host_buffers().clone());
        let key = dist_core::RandomKey::new(config.seed).named("compression");
        for bucket in self.buckets.iter_mut().flatten() {
            let mut tensors = Vec::new();
            for used in bucket.uses.clone() {
                let members = layout.flat_of(used).members.iter();
                for parameter in members.map(|member| &layout.parameters[member.parameter]) {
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
        self.is_ordered = false;
        Ok(())
    }

    /// Keeps or drops what this step did to the residuals.
    pub(crate) fn end_step(&mut self, applied: bool) {
        self.buckets.iter_mut().flatten().for_each(|bucket| bucket.compressed.end_step(applied));
    }

    /// After a step has failed, puts the residuals back as they were before it.
    pub(crate) fn abandon_step(&mut self) {
        // A bucket is started only after those before it, so the last one is always here.
        let last = self.buckets.last().and_then(Option::as_ref);
        if last.is_some_and(|bucket| bucket.compressed.state().is_some()) {
            // The step's own error is the one to report.
            self.take_back().ok();
            self.end_step(false);
        }
    }
}

impl<D: Transport> State for Buckets<D> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let states = Vec::from_iter(
            self.buckets.iter().flatten().filter_map(|bucket| bucket.compressed.state()),
        );
        if !states.is_empty() && states.len() < self.buckets.len() {
            return Err(interrupted());
        }
        states.into_iter().try_for_each(|state| state.save(to))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let mut states =
            self.buckets.iter_mut().flatten().filter_map(|bucket| bucket.compressed.state_mut());
        states.try_for_each(|state| state.load(from))
    }
}
