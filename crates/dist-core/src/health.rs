use serde::{Deserialize, Serialize};

/// A loss counts as exploded above this many times the first one, or this many times 1 if that is
/// more. It is generous because nothing is known about how much a user's loss varies by batch.
const EXPLOSION: f64 = 100.0;
/// One bad step may be a bad batch. This many in a row are a divergence.
const BAD_STEPS: u64 = 3;

/// Whether training has diverged, and since when.
///
/// The trainers record every step here, and save it as the value [`Health::NAME`]. A directory of
/// checkpoints looks for that value, so that it keeps a step from before a divergence and resumes
/// from there. A loop with an optimizer of its own gets the same by doing likewise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Health {
    steps: u64,
    first_loss: Option<f64>,
    unsound_from: Option<u64>,
}

impl Health {
    /// The name under which a [`State`](crate::State) saves it, at any depth.
    pub const NAME: &str = "training-health";

    /// Records a step's mean loss, and whether its gradient overflowed although no loss scale was
    /// to blame.
    pub fn record(&mut self, loss: f64, overflowed: bool) {
        if loss.is_finite() {
            self.first_loss.get_or_insert(loss);
        }
        let limit = EXPLOSION * self.first_loss.map_or(1.0, |first| first.abs().max(1.0));
        if loss.abs() <= limit && !overflowed {
            self.unsound_from = None;
        } else {
            // The loss is that of the weights from before this step's update.
            self.unsound_from.get_or_insert(self.steps);
        }
        self.steps += 1;
    }

    /// Whether the last step's loss exploded or was not finite, or its gradient overflowed.
    pub fn is_in_doubt(&self) -> bool {
        self.unsound_from.is_some()
    }

    /// Whether that has been so for three steps or more.
    pub fn has_diverged(&self) -> bool {
        self.unsound_from.is_some_and(|first| self.steps.saturating_sub(first) >= BAD_STEPS)
    }

    /// Whether the weights that were saved with `earlier` are from before the present trouble.
    pub fn vouches_for(&self, earlier: &Self) -> bool {
        self.unsound_from.is_none_or(|first| earlier.steps < first)
    }
}
