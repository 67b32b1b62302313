//! What a checkpoint holds of an engine.

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Element, Error, Health, Result};

use super::{Engine, Progress};
use crate::agreement::{Description, difference};
use crate::device::Transport;
use crate::gradients::{Sums, interrupted};

const PROGRESS: &str = "progress";

/// The steps that the engine in `snapshot` has taken, under whatever name it was saved.
pub(crate) fn saved_steps(snapshot: &Snapshot<'_>) -> Option<u64> {
    let values = snapshot.values().filter(|(name, _)| name.rsplit('.').next() == Some(PROGRESS));
    let mut found = values.filter_map(|(_, json)| serde_json::from_str::<Progress>(json).ok());
    found.next().map(|progress| progress.steps)
}

impl<D: Transport> Engine<D> {
    /// It leaves the roles out, since those may change between runs.
    fn shapes(&self) -> Description {
        let parameters = self.layout.parameters.iter();
        parameters
            .map(|it| (it.name().to_owned(), format!("{}{:?}", D::Real::DTYPE, it.spec.shape)))
            .collect()
    }
}

impl<D: Transport> State for Engine<D> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.require_settled()?;
        if self.is_torn {
            return Err(interrupted());
        }
        to.value("parameters", &self.shapes())?;
        to.value(PROGRESS, &self.progress)?;
        to.value(Health::NAME, &self.health)?;
        to.value("precision", &self.mesh.config.precision)?;
        to.nest("scaler", |to| self.scaler.save(to))?;
        if let Sums::Buckets(buckets) = &self.sums {
            to.nest("compression", |to| buckets.save(to))?;
        }
        to.nest("optimizer", |to| self.optimizer.save(to))?;
        to.nest("model", |to| self.store.save(to))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.require_settled()?;
        let saved = from.value("parameters")?;
        if let Some((name, [saved, own])) = difference(&saved, &self.shapes()) {
            let reason = format_args!("`{name}` is {saved} there and {own} here");
            return Err(Error::invalid("the checkpoint is of another model", reason));
        }
        self.optimizer.load(&from.nest("optimizer"))?;
        self.progress = from.value(PROGRESS)?;
        self.health = from.optional_value(Health::NAME)?.unwrap_or_default();
        // Another precision's loss scale says nothing about this one's.
        self.scaler = self.mesh.config.loss_scaler()?;
        if self.mesh.config.precision == from.value("precision")? {
            self.scaler.load(&from.nest("scaler"))?;
        }
        if let Some(buckets) = self.sums.buckets() {
            buckets.load(&from.nest("compression"))?;
        }
        self.store.load(&from.nest("model"))?;
        self.is_torn = false;
        Ok(())
    }
}
