//! One of the groups that an elastic job has, one after another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// Identifies one of the successive groups of an elastic job. Each time a rank is lost or joins,
/// the job *regroups*: its ranks leave their group and make one of a higher generation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Generation {
    /// A random number that only this job has, in all its generations.
    pub job: u64,
    /// The generation's number, which is higher than that of every earlier group of the job.
    /// Numbers may be skipped.
    pub number: u64,
    /// How many times the job had regrouped when this generation began.
    pub regroups: usize,
    /// How many times a launcher had started one rank again, or all of them, when this generation
    /// began.
    pub restarts: usize,
    #[serde(skip)]
    is_asked_to_end: Arc<AtomicBool>,
}

impl Generation {
    /// Whether this rank has heard that new ranks wait to join. Ranks hear it at different times, so
    /// they must agree on a moment to call [`Group::end_generation`](crate::Group::end_generation).
    pub fn is_asked_to_end(&self) -> bool {
        self.is_asked_to_end.load(Relaxed)
    }

    pub(crate) fn ask_to_end(&self) {
        self.is_asked_to_end.store(true, Relaxed);
    }
}
