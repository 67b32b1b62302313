use serde::{Deserialize, Serialize};

/// A loss counts as exploded above this many times the first one, or this many times 1 if that is
/// more. It is generous because nothing is known about how much a user's loss varies by batch.
const EXPLOSION: f64 = 100.0;
/// One bad step may be a bad batch. This many in a row are a divergence.
const BAD_STEPS: u64 = 3;

/// A record of whether training has diverged, and since which step.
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
    /// The name under which a [`State`](crate::State) saves its `Health`, under any prefix.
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

    /// Returns whether the last step was bad: its gradient overflowed, or its loss was not finite
    /// or exploded. A loss has exploded if its magnitude is above both 100 and 100 times that of
    /// the first finite loss.
    pub fn is_in_doubt(&self) -> bool {
        self.unsound_from.is_some()
    }

    /// Returns whether the last three steps or more were all bad, each with a gradient that
    /// overflowed or a loss that exploded or was not finite.
    pub fn has_diverged(&self) -> bool {
        self.unsound_from.is_some_and(|first| self.steps.saturating_sub(first) >= BAD_STEPS)
    }

    /// Returns whether the checkpoint that holds `earlier` is from before the present run of bad
    /// steps, and so is safe to resume from. It is always true if the last step was sound.
    pub fn vouches_for(&self, earlier: &Self) -> bool {
        self.unsound_from.is_none_or(|first| earlier.steps < first)
    }
}
