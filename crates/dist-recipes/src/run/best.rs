//! The checkpoint with the lowest validation loss.

use std::path::PathBuf;

use dist_ckpt::{Checkpoint, Directory};
use dist_comm::Group;
use dist_core::Result;
use dist_core::state::Restore;

use crate::paths::BEST;
use crate::state::RunState;
use crate::validations::{Validated, Validations};
use crate::{Config, at_path};

/// A folder of checkpoints that holds only the best. Every call is collective.
pub(super) struct Best {
    directory: Directory,
    /// What it holds. After a crash that may be newer than the step that the run resumes from.
    kept: Option<Validated>,
    is_first_rank: bool,
}

impl Best {
    /// `None` unless the run keeps its best.
    pub(super) fn open(
        config: &Config,
        group: &Group,
        state: &RunState<'_>,
    ) -> Result<Option<Self>> {
        let Some(ckpt) = config.ckpt.as_ref().filter(|_| config.keep_best) else { return Ok(None) };
        let directory = Directory::shared(ckpt.join(BEST), group)?.keep_last(1);
        // Rank 0 looks for all, since the ranks must agree on when to save.
        let mut found = [f64::NAN; 2];
        if group.rank() == 0
            && let Some(kept) = read(&directory, state)
        {
            found = [kept.step as f64, kept.loss];
        }
        group.broadcast(&mut found, 0)?;
        let [step, loss] = found;
        let kept = loss.is_finite().then_some(Validated { step: step as u64, loss });
        Ok(Some(Self { directory, kept, is_first_rank: group.rank() == 0 }))
    }

    /// Saves the state if its latest validation beats the one that is kept.
    pub(super) fn offer(&mut self, state: &RunState<'_>) -> Result<()> {
        let Some(latest) = state.validations.latest.filter(|it| it.beats(self.kept)) else {
            return Ok(());
        };
        self.directory.save(latest.step, state)?;
        self.kept = Some(latest);
        if self.is_first_rank {
            // A save leaves later steps, as one from before a crash or on other data would be.
            for step in self.directory.steps()?.into_iter().filter(|&step| step > latest.step) {
                let path = self.directory.step_path(step);
                std::fs::remove_dir_all(&path).map_err(at_path(&path))?;
            }
        }
        Ok(())
    }

    /// What is kept, and where.
    pub(super) fn kept(&self) -> Option<(Validated, PathBuf)> {
        self.kept.map(|kept| (kept, self.directory.step_path(kept.step)))
    }
}

/// The newest step's validation, if that step is whole and of this run with this validation data.
fn read(directory: &Directory, state: &RunState<'_>) -> Option<Validated> {
    let checkpoint = Checkpoint::open(directory.step_path(directory.steps().ok()?.pop()?)).ok()?;
    checkpoint.verify(|_| {}).ok()?;
    let saved = Restore::new(&checkpoint);
    state.require_own(&saved).ok()?;
    let validations: Validations = saved.value(Validations::NAME).ok()?;
    validations.latest.filter(|_| validations.data == state.validations.data)
}
