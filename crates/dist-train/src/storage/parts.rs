//! A model that gives its weights to the trainer one at a time, so that no rank holds them all.

use dist_comm::Group;
use dist_core::{Error, Parameters, Releasable, Result, Role};

use super::Storage;
use crate::config::Config;
use crate::device::ModelDevice;

impl<M: Parameters> Storage<M, f32> {
    /// [`Storage::new`] that makes none of the weights of a [`Releasable`] model.
    pub(crate) fn in_parts(mut model: M, config: &Config) -> Result<Self> {
        let Some(specs) = model.releasable().map(|model| model.list()) else {
            return Self::new(model, config);
        };
        let device = ModelDevice::of(&mut model)?;
        Self::of_listed(model, device, specs, config)
    }

    pub(crate) fn releasable(&mut self) -> Result<&mut dyn Releasable> {
        let changed = || Error::invalid("the model", "it can no longer release its weights");
        self.model.releasable().ok_or_else(changed)
    }

    /// Collective: takes each weight out of the model, and shows every rank rank 0's values.
    pub(crate) fn take_weights(
        &mut self,
        world: &Group,
        mut taker: impl FnMut(&str, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let model = self.releasable()?;
        for spec in model.list().into_iter().filter(|spec| spec.role != Role::Statistic) {
            let mut values = model.take(&spec.name)?;
            world.broadcast(&mut values, 0)?;
            taker(&spec.name, &values)?;
        }
        Ok(())
    }
}
