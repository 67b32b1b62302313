//! What a run remembers of its validations, for `keep-best` and `patience`.

use serde::{Deserialize, Serialize};

/// The validation loss after a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Validated {
    pub(crate) step: u64,
    pub(crate) loss: f64,
}

impl Validated {
    /// A loss that is not finite beats nothing.
    pub(crate) fn beats(self, other: Option<Self>) -> bool {
        self.loss < other.map_or(f64::INFINITY, |other| other.loss)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Validations {
    /// Tells the data that the losses are of from any other.
    pub(crate) data: String,
    pub(crate) latest: Option<Validated>,
    pub(crate) best: Option<Validated>,
    /// How many validations in a row have not beaten the best.
    since_best: u64,
}

impl Validations {
    pub(crate) const NAME: &str = "validations";

    pub(crate) fn of(data: String) -> Self {
        Self { data, ..Self::default() }
    }

    pub(crate) fn record(&mut self, validated: Validated) {
        self.latest = Some(validated);
        if validated.beats(self.best) {
            self.best = Some(validated);
            self.since_best = 0;
        } else {
            self.since_best += 1;
        }
    }

    pub(crate) fn exhaust(&self, patience: Option<u64>) -> bool {
        patience.is_some_and(|patience| self.since_best >= patience)
    }
}
