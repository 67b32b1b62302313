//! What follows from a step's totals. Every rank reaches the same decision, and changes nothing
//! yet.

use dist_amp::LossScaler;
use dist_core::{Error, Health, LossSum, Result};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::Engine;
use super::step::Work;
use crate::device::Transport;
use crate::optimizer::Rates;

/// The result of one training step, which is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The loss of the global batch, before the update.
    pub loss: LossSum,
    /// The norm of the mean gradient, before clipping. It is not finite if the step was not
    /// applied.
    pub gradient_norm: f64,
    /// The learning rate of this step, before any parameter group's factor.
    pub lr: f64,
    /// The loss scale of this step, which is 1 unless the precision is `f16`.
    pub loss_scale: f64,
    /// Whether the weights were updated. It is false if the gradient was not finite, or if nothing
    /// in the batch counted in the loss. The weights, the optimizer and the learning-rate schedule
    /// then stay as they were.
    pub applied: bool,
}

/// A step serializes as a line of a log: the mean `loss`, `lr`, `gradient_norm`, `loss_scale` and
/// `applied`.
impl Serialize for Step {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Step", 5)?;
        fields.serialize_field("loss", &self.loss.mean())?;
        fields.serialize_field("lr", &self.lr)?;
        fields.serialize_field("gradient_norm", &self.gradient_norm)?;
        fields.serialize_field("loss_scale", &self.loss_scale)?;
        fields.serialize_field("applied", &self.applied)?;
        fields.end()
    }
}

pub(super) struct Decision {
    pub(super) step: Step,
    pub(super) rates: Rates,
    /// Per parameter, whether it is updated.
    pub(super) chosen: Vec<bool>,
    /// What these two are to be after the step.
    pub(super) scaler: LossScaler,
    pub(super) health: Health,
}

impl<D: Transport> Engine<D> {
    pub(super) fn decide(&self, work: &Work) -> Result<Decision> {
        let config = &self.mesh.config;
        let loss = work.totals.loss();
        let gradient_norm = work.gradient_norm();
        let loss_scale = work.attempt.loss_scale;
        let parameters = self.layout.parameters.iter().zip(&work.totals.reached);
        if loss.weight > 0.0 {
            self.require_reached(&work.totals.reached)?;
        }
        let lr = config.lr_after(self.progress.updates);
        if !(lr.is_finite() && lr >= 0.0) {
            let what = format_args!("learning rate after {} updates", self.progress.updates);
            return Err(Error::mismatch(what, "a finite number of at least 0", lr));
        }

        let mut health = self.health;
        if let Some(mean) = loss.mean() {
            health.record(mean, !gradient_norm.is_finite() && loss_scale <= 1.0);
        }
        let mut scaler = self.scaler.clone();
        let applied = loss.weight > 0.0 && scaler.update(gradient_norm.is_finite())?;
        let clip = if config.clip > 0.0 { (config.clip / gradient_norm).min(1.0) } else { 1.0 };
        Ok(Decision {
            step: Step { loss, gradient_norm, lr, loss_scale, applied },
            rates: Rates { lr, gradient_factor: work.to_mean() * clip },
            chosen: parameters.map(|(_, &reached)| applied && reached > 0).collect(),
            scaler,
            health,
        })
    }
}
