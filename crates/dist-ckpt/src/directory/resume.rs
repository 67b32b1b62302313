use serde::{Deserialize, Serialize};

use super::Setup;
use crate::{Checkpoint, Error, Result, Skipped};

/// The outcome of a resume: which step was loaded, and which were skipped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// The step that was loaded.
    pub step: u64,
    /// The later steps that were skipped as damaged, unfinished or diverged, newest first. Show
    /// them to the user.
    pub skipped: Vec<Skipped>,
}

/// What rank 0 finds in the directory.
#[derive(Default, Serialize, Deserialize)]
struct Listing {
    /// Every step that has a folder, ascending, and whether it is committed.
    steps: Vec<(u64, bool)>,
    /// If training had diverged by the newest step, the last one from before that.
    last_sound: Option<u64>,
}

impl Setup {
    /// Gives the newest sound checkpoint to `load`, on every rank.
    pub(super) fn resume<T>(
        &mut self,
        load: impl FnOnce(&Checkpoint) -> Result<T>,
    ) -> Result<Option<(T, Resumed)>> {
        let listed = if self.team.rank() == 0 { self.list() } else { Ok(Listing::default()) };
        let Listing { steps, last_sound } = self.team.agree_on(listed)?.swap_remove(0);
        let has_diverged = |step: u64| last_sound.is_some_and(|sound| step > sound);
        if !steps.iter().any(|&(_, is_committed)| is_committed) {
            return Ok(None);
        }
        let mut skipped = Vec::new();
        for (step, is_committed) in steps.into_iter().rev() {
            let examined = if !is_committed {
                Err("it has no manifest, as when a save does not finish".into())
            } else if has_diverged(step) {
                Err("training had diverged, so the next save removes it".into())
            } else {
                self.examine(step)?
            };
            match examined {
                Ok(checkpoint) => {
                    let loaded = self.team.all_succeed(load(&checkpoint))?;
                    let steps = skipped.iter().map(|skipped: &Skipped| skipped.step);
                    let (diverged, damaged): (Vec<_>, _) = steps.partition(|&it| has_diverged(it));
                    self.damaged.extend(damaged);
                    self.ownership.disown(diverged);
                    return Ok(Some((loaded, Resumed { step, skipped })));
                }
                Err(reason) => skipped.push(Skipped { step, reason }),
            }
        }
        Err(Error::NoneSound { path: self.root.clone(), skipped })
    }

    fn list(&self) -> Result<Listing> {
        let layout = self.layout();
        layout.require_not_a_step()?;
        let steps = layout.steps()?;
        let committed: Vec<u64> = steps.iter().filter(|step| step.1).map(|step| step.0).collect();
        let doubt = committed.last().map_or(Ok(None), |&it| layout.doubt(it, &self.damaged))?;
        self.ownership.saw(committed);
        let last_sound = doubt.filter(|doubt| doubt.has_diverged).map(|doubt| doubt.sound);
        Ok(Listing { steps, last_sound })
    }

    /// The ranks check a share each of one step. The inner error is the damage that any found.
    fn examine(&self, step: u64) -> Result<Result<Checkpoint, String>> {
        let (storage, mut kept) = (&self.options.storage, None);
        let checked = storage.open_member(&self.layout().manifest(step)).and_then(|file| {
            let checkpoint = kept.insert(Checkpoint::open_file(storage, file)?);
            checkpoint.verify_share(self.team.rank(), self.team.size(), &mut |_| ())?;
            Ok(checkpoint.header.map(|header| header.save_id))
        });
        let finding = match checked {
            Ok(save_id) => Ok(Ok(save_id)),
            Err(error) if error.is_damage() => Ok(Err(error.to_string())),
            Err(error) => Err(error),
        };
        let findings: Result<Vec<_>, String> = self.team.agree_on(finding)?.into_iter().collect();
        match findings {
            Ok(saves) if saves.iter().any(|&save| save != saves[0]) => Err(Error::invalid(
                format_args!("resuming from {}", self.layout().folder(step).display()),
                "the ranks see different checkpoints there; they must share a file system",
            )),
            findings => Ok(findings.map(|_| kept.expect("no rank failed"))),
        }
    }
}
