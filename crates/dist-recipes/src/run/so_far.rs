//! What a run remembers beside its checkpoints, and takes along when its ranks regroup.

use std::collections::VecDeque;

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Progress;
use crate::divergence::Watch;

const NAME: &str = "so-far";
/// A host that loses power takes with it the lines that it had not yet sent to a shared file system.
const RECENT_STEPS: usize = 1024;

/// How this run began.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Beginning {
    pub(super) step: u64,
    /// Whether its weights had not diverged.
    pub(super) is_sound: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SoFar {
    /// `None` until the run has resumed and is about to train.
    pub(super) beginning: Option<Beginning>,
    pub(super) watch: Watch,
    /// The last steps of this run, from which a new rank 0 writes what the log lacks.
    pub(super) recent: VecDeque<Progress>,
    /// The last step that was handed to the log.
    pub(super) logged: u64,
    /// Whether the trainer has been given other weights than those of its last step.
    #[serde(skip)]
    pub(super) is_spent: bool,
}

impl SoFar {
    pub(super) fn new(watch: Watch) -> Self {
        Self { beginning: None, watch, recent: VecDeque::new(), logged: 0, is_spent: false }
    }

    pub(super) fn add(&mut self, progress: Progress) {
        if self.recent.len() == RECENT_STEPS {
            self.recent.pop_front();
        }
        self.recent.push_back(progress);
    }
}

impl State for SoFar {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        if self.is_spent {
            return Err(Error::invalid("keeping the run", "it has left its last step's weights"));
        }
        to.value(NAME, self)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        *self = from.value(NAME)?;
        Ok(())
    }
}
