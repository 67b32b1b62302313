//! The names in a directory of checkpoints, and the removal of files by them. Nothing that has
//! another name is ever touched.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::format::header::Header;
use crate::storage::{Kind, Storage, is_temporary, parse_save_id};
use crate::{Error, Result};

/// A step is committed once its folder has this file.
pub(crate) const MANIFEST: &str = "manifest.dkpt";

fn step_name(step: u64) -> String {
    format!("step-{step:08}")
}

pub(crate) fn shard_name(number: usize, save_id: u64) -> String {
    format!("shard-{number:05}-{save_id:016x}.dkpt")
}

/// The save that a file of this name is a shard of.
pub(crate) fn save_of_shard(name: &str) -> Option<u64> {
    let (rank, id) = name.strip_prefix("shard-")?.strip_suffix(".dkpt")?.split_once('-')?;
    parse_save_id(id).filter(|&id| rank.parse().is_ok_and(|rank| shard_name(rank, id) == name))
}

pub(crate) struct Layout<'a> {
    pub(crate) storage: &'a Storage,
    pub(crate) root: &'a Path,
}

impl Layout<'_> {
    pub(crate) fn folder(&self, step: u64) -> PathBuf {
        self.root.join(step_name(step))
    }

    pub(crate) fn manifest(&self, step: u64) -> PathBuf {
        self.folder(step).join(MANIFEST)
    }

    /// Fails if the root is itself one step's folder, where no other command would look for steps.
    pub(crate) fn require_not_a_step(&self) -> Result<()> {
        let names = self.storage.list(self.root)?;
        let is_a_step = names.iter().any(|name| name == MANIFEST || save_of_shard(name).is_some());
        if !is_a_step {
            return Ok(());
        }
        let reason = "it is one step of a run, not a folder of steps; name the run's folder to go on \
                      from its newest step, or copy this step into a new folder, under a name such \
                      as step-00000020";
        Err(Error::invalid(self.root.display(), reason))
    }

    /// Every step that has a folder, ascending, and whether it is committed.
    pub(crate) fn steps(&self) -> Result<Vec<(u64, bool)>> {
        let mut steps = Vec::new();
        for name in self.storage.list(self.root)? {
            if let Some(step) = name.strip_prefix("step-").and_then(|digits| digits.parse().ok())
                && step_name(step) == name
                && let Some(is_committed) = self.is_committed(step)?
            {
                steps.push((step, is_committed));
            }
        }
        steps.sort_unstable();
        Ok(steps)
    }

    /// `None` if the step has no folder. On a store each question is a request, so the one that
    /// usually settles it comes first.
    fn is_committed(&self, step: u64) -> Result<Option<bool>> {
        match self.storage.kind(&self.manifest(step)) {
            Ok(Kind::Missing) => {
                Ok((self.storage.kind(&self.folder(step))? == Kind::Folder).then_some(false))
            }
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotADirectory => Ok(None),
            found => found.map(|_| Some(true)),
        }
    }

    pub(crate) fn committed_steps(&self) -> Result<Vec<u64>> {
        Ok(self.steps()?.into_iter().filter(|step| step.1).map(|step| step.0).collect())
    }

    /// Removes the manifests that wait to be put in place. An earlier holder of the directory may
    /// have been stopped just before that last move, which then fails when it wakes.
    pub(crate) fn revoke_commits(&self) -> Result<()> {
        for (step, _) in self.steps()? {
            let folder = self.folder(step);
            for name in self.storage.list(&folder)?.iter().filter(|name| is_temporary(name)) {
                self.storage.remove(&folder.join(name))?;
            }
        }
        Ok(())
    }

    /// Removes what failed, killed and replaced saves left. No save may be under way.
    pub(crate) fn tidy(&self, confirm: Confirm<'_>) -> Result<()> {
        let mut steps = self.steps()?.into_iter();
        steps.try_for_each(|(step, committed)| self.tidy_step(step, committed, confirm))
    }

    pub(crate) fn tidy_step(
        &self,
        step: u64,
        is_committed: bool,
        confirm: Confirm<'_>,
    ) -> Result<()> {
        let folder = self.folder(step);
        let mut names = self.storage.list(&folder)?;
        let saves: BTreeSet<u64> = names.iter().filter_map(|name| save_of_shard(name)).collect();
        let current = match saves.len() {
            _ if !is_committed => None,
            0 | 1 => saves.first().copied(),
            _ => match self.storage.open(&self.manifest(step)).and_then(|file| Header::read(&file))
            {
                Ok(header) => Some(header.save_id),
                // With no telling which shards it means, all of them stay.
                Err(_) => return Ok(()),
            },
        };
        names.retain(|name| {
            is_temporary(name) || save_of_shard(name).is_some_and(|id| Some(id) != current)
        });
        if !names.is_empty() {
            confirm()?;
            // Or a loss of power could bring back a manifest that needs these.
            self.storage.sync_folder(&folder)?;
        }
        names.iter().try_for_each(|name| self.storage.remove(&folder.join(name)))?;
        if is_committed { Ok(()) } else { self.storage.remove_folder_if_empty(&folder) }
    }

    pub(crate) fn remove(&self, step: u64) -> Result<()> {
        self.storage.remove(&self.manifest(step))?;
        self.tidy_step(step, false, &|| Ok(()))
    }
}

/// Fails unless the directory is still this job's. It comes between listing files and removing them:
/// a rank that was stopped in between would otherwise take its successor's shards for leftovers.
pub(crate) type Confirm<'a> = &'a dyn Fn() -> Result<()>;
