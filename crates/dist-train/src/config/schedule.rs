//! The learning rate as a function of the number of updates.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Config;

/// What the learning rate does after its warm-up. Each decay ends with [`Config::min_lr`] at
/// update [`Config::decay_steps`], and stays there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// The learning rate stays at its peak. This is the default.
    #[default]
    Constant,
    /// The learning rate falls along half a cosine, like PyTorch's `CosineAnnealingLR`.
    Cosine,
    /// The learning rate falls in a straight line.
    Linear,
    /// Warmup-stable-decay: the learning rate stays at its peak, and falls in a straight line over
    /// the last [`Config::cooldown_steps`]. So a run can be made longer until its cooldown has
    /// begun.
    Wsd,
}

/// A learning-rate schedule of your own, as PyTorch's `LambdaLR`. It has no state to save.
///
/// ```
/// use dist_train::{Config, LrSchedule};
///
/// let mut config = Config::default();
/// config.lr = 0.1;
/// config.lr_schedule = Some(LrSchedule::new(|updates| 1.0 / (1.0 + updates as f64)));
/// assert_eq!(config.lr_after(3), 0.025);
/// ```
#[derive(Clone)]
pub struct LrSchedule(Arc<dyn Fn(u64) -> f64 + Send + Sync>);

impl LrSchedule {
    /// Creates a schedule from `factor`, which takes the number of updates so far and returns what
    /// [`Config::lr`] is multiplied by for the next. It must give the same on every rank, which
    /// each step checks.
    pub fn new(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self(Arc::new(factor))
    }
}

impl PartialEq for LrSchedule {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for LrSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LrSchedule").finish_non_exhaustive()
    }
}

impl Config {
    /// Returns the learning rate of the next update once `updates` have been applied, before any
    /// parameter group's factor.
    pub fn lr_after(&self, updates: u64) -> f64 {
        if let Some(LrSchedule(factor)) = &self.lr_schedule {
            return self.lr * factor(updates);
        }
        if updates < self.warmup_steps {
            return self.lr * (updates + 1) as f64 / self.warmup_steps as f64;
        }
        let progress_from = |start: u64| {
            let length = self.decay_steps.saturating_sub(start).max(1);
            (updates.saturating_sub(start) as f64 / length as f64).min(1.0)
        };
        let height = match self.decay {
            Decay::Constant => return self.lr,
            Decay::Cosine => {
                let angle = std::f64::consts::PI * progress_from(self.warmup_steps);
                f64::midpoint(1.0, libm::cos(angle))
            }
            Decay::Linear => 1.0 - progress_from(self.warmup_steps),
            Decay::Wsd => 1.0 - progress_from(self.decay_steps.saturating_sub(self.cooldown())),
        };
        self.min_lr + (self.lr - self.min_lr) * height
    }

    /// The updates over which warmup-stable-decay falls.
    pub(super) fn cooldown(&self) -> u64 {
        let after_warmup = self.decay_steps.saturating_sub(self.warmup_steps);
        if self.cooldown_steps > 0 { self.cooldown_steps } else { after_warmup.div_ceil(5) }
    }
}
