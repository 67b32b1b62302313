//! Tells a run that has diverged from one that has had a bad batch.

use std::fmt;
use std::path::PathBuf;

use dist_train::Step;
use serde::{Deserialize, Serialize};

use crate::config::{Config, FINE_TUNING_LR};

/// A loss that stays above the limit for more steps than this ends the run.
const MAX_EXPLODED_STEPS: u64 = 50;
/// Fewer overflows in a row than this may be the fault of their batches.
const STUCK_STEPS: u64 = 3;

/// The error of a run whose training has diverged. Every rank gets it, as an
/// [`Error::External`](dist_core::Error::External).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diverged {
    /// A description of what showed the divergence, such as a loss that stayed too high.
    pub symptom: String,
    /// The folder of checkpoints and its newest step, if there is one whose weights were found
    /// sound.
    pub sound_checkpoint: Option<(PathBuf, u64)>,
    /// A learning rate to try instead: a tenth of the run's, or the default if that is less.
    pub lower_lr: f64,
}

impl Diverged {
    pub(crate) fn new(symptom: String, config: &Config, sound_step: Option<u64>) -> Self {
        let default =
            if config.init.is_some() { FINE_TUNING_LR } else { Config::default().train.lr };
        Self {
            symptom,
            sound_checkpoint: config.ckpt.clone().zip(sound_step),
            lower_lr: default.min(config.train.lr / 10.0),
        }
    }

    /// Returns the divergence that `error` wraps, or `None` if it is any other error.
    pub fn of(error: &dist_core::Error) -> Option<&Self> {
        match error {
            dist_core::Error::External(inner) => inner.downcast_ref(),
            _ => None,
        }
    }
}

impl fmt::Display for Diverged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "training has diverged: {}", self.symptom)?;
        match &self.sound_checkpoint {
            Some((folder, step)) => write!(f, "; step {step} in {} is sound", folder.display()),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Diverged {}

/// Follows the steps of a run. Each count is of the latest steps in a row.
#[derive(Serialize, Deserialize)]
pub(crate) struct Watch {
    limit: f64,
    max_skipped: u64,
    skipped: u64,
    exploded: u64,
    overflowed: u64,
}

impl Watch {
    /// A loss has exploded once it is twice that of guessing among `classes`, or twice that of the
    /// first weights if they are worse. No batch of a healthy run comes near that for long.
    pub(crate) fn new(config: &Config, classes: usize, first_loss: Option<f64>) -> Self {
        let guess = libm::log(classes.max(2) as f64);
        let first_loss = first_loss.filter(|loss| loss.is_finite()).unwrap_or(guess);
        Self {
            limit: 2.0 * guess.max(first_loss),
            max_skipped: config.train.scaler.max_consecutive_skips,
            skipped: 0,
            exploded: 0,
            overflowed: 0,
        }
    }

    pub(crate) fn accepts(&self, loss: Option<f64>) -> bool {
        loss.is_none_or(|loss| loss <= self.limit)
    }

    pub(crate) fn record(&mut self, step: &Step) {
        // A worker that runs ahead of its servers has heard of no step at first.
        if step.loss.mean().is_none() {
            return;
        }
        self.skipped = if step.applied { 0 } else { self.skipped + 1 };
        self.overflowed =
            if step.applied || step.loss_scale > 1.0 { 0 } else { self.overflowed + 1 };
        self.exploded = if self.accepts(step.loss.mean()) { 0 } else { self.exploded + 1 };
    }

    /// Whether the gradient overflows batch after batch although no loss scale is to blame.
    pub(crate) fn is_stuck(&self) -> bool {
        self.overflowed >= STUCK_STEPS
    }

    /// Why the run should end now, if it should.
    pub(crate) fn symptom(&self) -> Option<String> {
        let Self { limit, skipped, exploded, .. } = *self;
        if skipped > self.max_skipped {
            Some(format!("the gradient was not finite in {skipped} steps in a row"))
        } else if exploded > MAX_EXPLODED_STEPS {
            Some(format!("the loss was not below {limit:.1} in {exploded} steps in a row"))
        } else {
            None
        }
    }
}
