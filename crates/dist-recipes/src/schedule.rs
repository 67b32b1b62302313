//! Keeps a decay from doing what nobody asked for: climbing again when `steps` grows, or
//! training on at a rate of 0 after it has ended.

use dist_core::{Error, Result};
use dist_train::Decay;
use serde::{Deserialize, Serialize};

use crate::Config;

/// Where a run's decay ends, and where the run does. A checkpoint records it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct DecayEnd {
    decay_steps: u64,
    steps: u64,
    min_lr: f64,
}

impl DecayEnd {
    pub(crate) fn of(config: &Config) -> Option<Self> {
        let dist_train::Config { decay, decay_steps, min_lr, .. } = config.resolved();
        (decay != Decay::Constant).then_some(Self { decay_steps, steps: config.steps, min_lr })
    }

    /// Checks the schedule of a run that has had `updates`, the last of them under `before`.
    pub(crate) fn check(self, config: &Config, before: Option<Self>, updates: u64) -> Result<()> {
        let Self { decay_steps, steps, min_lr } = self;
        if before == Some(self) {
            return Ok(());
        }
        if min_lr == 0.0 && decay_steps < steps {
            let reason = format_args!(
                "the decay ends at {decay_steps} with a rate of 0, so the steps from there to \
                 {steps} would learn nothing; give --decay-steps {steps}, or a --min-lr above 0"
            );
            return Err(Error::invalid("decay-steps", reason));
        }
        let is_implied = config.train.decay_steps == 0;
        let Some(before) = before.filter(|_| is_implied) else { return Ok(()) };
        let mut train = config.resolved();
        let stretched = train.lr_after(updates);
        train.decay_steps = before.decay_steps;
        let reached = train.lr_after(updates);
        if stretched <= reached {
            return Ok(());
        }
        let reason = format_args!(
            "the checkpoint's decay ends at {end}, and stretching it to {steps} would raise the \
             learning rate from {reached:.2e} to {stretched:.2e}; give --decay-steps {steps} if you \
             want that, or --decay-steps {end} with a --min-lr to go on at",
            end = before.decay_steps,
        );
        Err(Error::invalid("steps", reason))
    }
}
