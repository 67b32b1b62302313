//! The checkpoint with the lowest validation loss.

use std::path::{Path, PathBuf};

use dist_ckpt::{Checkpoint, Directory};
use dist_comm::Group;
use dist_core::state::Restore;
use dist_core::{Error, Result};

use crate::Config;
use crate::paths::BEST;
use crate::state::RunState;
use crate::validations::{Validated, Validations};

/// A folder of checkpoints that holds only the best. Every call is collective.
pub(super) struct Best {
    directory: Directory,
    /// What it holds. After a crash that may be newer than the step that the run resumes from.
    kept: Option<Validated>,
}

impl Best {
    /// `resumed` is the state that the run has loaded, if any. Rank 0 also gets a warning if the
    /// folder lacks what that state would expect.
    pub(super) fn open(
        ckpt: &Path,
        config: &Config,
        group: &Group,
        resumed: Option<&RunState<'_>>,
    ) -> Result<(Self, Option<String>)> {
        let path = ckpt.join(BEST);
        let directory = Directory::shared(&path, group)?.keep_last(1);
        // Rank 0 looks for all, since the ranks must agree on when to save.
        let mut found = [f64::NAN; 2];
        let mut warning = None;
        if group.rank() == 0 {
            let kept = match (directory.steps()?.pop(), resumed) {
                (None, _) => Ok(None),
                (Some(step), Some(state)) => {
                    read(&directory.step_path(step), config, state).map(Some)
                }
                (Some(_), None) => {
                    let reason = "it is left from an earlier run, whose other checkpoints are gone; move it away";
                    return Err(Error::invalid(path.display(), reason));
                }
            };
            let expected = resumed.and_then(|state| state.validations.best);
            warning = match (&kept, expected) {
                (Err(error), _) => {
                    Some(format!("the next validation replaces {}, since {error}", path.display()))
                }
                (Ok(kept), Some(best)) if best.beats(*kept) => Some(format!(
                    "step {} had the lowest validation loss so far, but was not kept",
                    best.step
                )),
                _ => None,
            };
            found = kept.ok().flatten().map_or(found, |kept| [kept.step as f64, kept.loss]);
        }
        group.broadcast(&mut found, 0)?;
        let [step, loss] = found;
        let kept = loss.is_finite().then_some(Validated { step: step as u64, loss });
        Ok((Self { directory, kept }, warning))
    }

    /// Saves the state if its latest validation beats the one that is kept.
    pub(super) fn offer(&mut self, state: &RunState<'_>) -> Result<()> {
        let Some(latest) = state.validations.latest.filter(|it| it.beats(self.kept)) else {
            return Ok(());
        };
        self.directory.save(latest.step, state)?;
        self.kept = Some(latest);
        // A save leaves later steps, as one from before a crash or on other data would be.
        Ok(self.directory.remove_after(latest.step)?)
    }

    /// What is kept, and where.
    pub(super) fn kept(&self) -> Option<(Validated, PathBuf)> {
        self.kept.map(|kept| (kept, self.directory.step_path(kept.step)))
    }
}

/// The validation of the step at `path`, or why the resumed run cannot count it.
fn read(path: &Path, config: &Config, state: &RunState<'_>) -> Result<Validated> {
    let checkpoint = Checkpoint::open(path)?;
    checkpoint.verify(|_| {})?;
    let saved = Restore::new(&checkpoint);
    state.require_own(&saved)?;
    let validations: Validations = saved.value(Validations::NAME)?;
    let last_step = config.steps.max(state.trainer.steps());
    match validations.latest {
        Some(_) if validations.data != state.validations.data => {
            Err(Error::external("its loss is of other validation data"))
        }
        Some(latest) if latest.step <= last_step => Ok(latest),
        _ => Err(Error::external("it is past this run's last step")),
    }
}
