//! Finds the step from before a divergence, by the [`Health`] that a trainer saves.

use std::collections::BTreeSet;

use dist_core::Health;
use dist_core::state::Restore;

use crate::layout::Layout;
use crate::{Checkpoint, Result};

/// What a step that was saved in doubt says about the earlier ones.
pub(super) struct Doubt {
    /// The newest step from before the trouble.
    pub(super) sound: u64,
    /// Whether the trouble had lasted long enough to be more than a bad batch.
    pub(super) has_diverged: bool,
}

impl Layout<'_> {
    /// `None` if `step` was not saved in doubt, or if no step is left from before the trouble.
    pub(super) fn doubt(&self, step: u64, damaged: &BTreeSet<u64>) -> Result<Option<Doubt>> {
        let Some(health) = self.health(step)?.filter(Health::is_in_doubt) else { return Ok(None) };
        for earlier in self.committed_steps()?.into_iter().rev() {
            if earlier < step
                && !damaged.contains(&earlier)
                && self.health(earlier)?.is_some_and(|then| health.vouches_for(&then))
            {
                return Ok(Some(Doubt { sound: earlier, has_diverged: health.has_diverged() }));
            }
        }
        Ok(None)
    }

    /// `None` if the manifest is damaged. A step that records no health counts as one from before
    /// any was recorded.
    fn health(&self, step: u64) -> Result<Option<Health>> {
        let opened = self.storage.open_member(&self.manifest(step));
        let checkpoint = match opened.and_then(|file| Checkpoint::open_file(self.storage, file)) {
            Err(error) if error.is_damage() => return Ok(None),
            other => other?,
        };
        let mut names = checkpoint.values().map(|(name, _)| name);
        match names.find(|name| name.rsplit('.').next() == Some(Health::NAME)) {
            Some(name) => Ok(Some(Restore::new(&checkpoint).value(name)?)),
            None => Ok(Some(Health::default())),
        }
    }
}
