//! Which steps stay once a save has committed.

use std::collections::BTreeSet;

use super::Directory;
use crate::Result;
use crate::layout::Layout;

impl Directory {
    /// Removes every committed step after `step`; saving an earlier step does not do that. This
    /// call is collective, and fails if another job is using the folder.
    pub fn remove_after(&mut self, step: u64) -> Result<()> {
        self.wait()?;
        let layout = self.setup.layout();
        let remove = || {
            self.setup.claim()?;
            let mut later = layout.committed_steps()?.into_iter().filter(|&it| it > step);
            later.try_for_each(|it| layout.remove(it))
        };
        self.setup.team.all_succeed(if self.setup.team.rank() == 0 { remove() } else { Ok(()) })
    }
}

impl Layout<'_> {
    /// Removes the steps before `newest`, but for the last `keep - 1` not known to be `damaged`,
    /// and the last from before a divergence. Later steps stay: after a fall back they are
    /// damaged, and must not push out a sound one.
    pub(super) fn prune(&self, newest: u64, keep: usize, damaged: &BTreeSet<u64>) -> Result<()> {
        let sound = self.doubt(newest, damaged)?.map(|doubt| doubt.sound);
        let mut room = keep.saturating_sub(1);
        for step in self.committed_steps()?.into_iter().rev().filter(|&step| step < newest) {
            if room > 0 && !damaged.contains(&step) {
                room -= 1;
            } else if Some(step) != sound {
                self.remove(step)?;
            }
        }
        Ok(())
    }
}
