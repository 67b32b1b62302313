//! A run's folder of checkpoints.

use std::sync::mpsc::{Receiver, channel};

use dist_ckpt::{Directory, Resumed};
use dist_comm::Group;
use dist_core::Result;

use crate::Config;
use crate::state::RunState;

/// The checkpoints of a run, if it has a folder for them. Every call but
/// [`Checkpoints::failures`] is collective.
pub(crate) struct Checkpoints {
    directory: Option<Directory>,
    /// The newest step that is known to be on disk.
    saved: Option<u64>,
    /// The step that is being saved in the background.
    saving: Option<u64>,
    failures: Receiver<String>,
}

impl Checkpoints {
    /// Takes the folder for this job, and fails if another job has it. A run that `is_under_way`
    /// only warns then, as of a failed save, and each save tries again.
    pub(crate) fn open(config: &Config, group: &Group, is_under_way: bool) -> Result<Self> {
        let (sender, failures) = channel();
        let mut checkpoints = Self { directory: None, saved: None, saving: None, failures };
        let Some(path) = &config.ckpt else { return Ok(checkpoints) };
        let warnings = sender.clone();
        let report = move |step, error: &_| {
            _ = sender.send(format!("step {step} was not saved, and training goes on: {error}"));
        };
        let directory = Directory::shared(path, group)?.keep_last(config.ckpt_keep);
        match checkpoints.directory.insert(directory.with_failure_report(report)).claim() {
            Err(error) if is_under_way => _ = warnings.send(format!("{error}; training goes on")),
            claimed => claimed?,
        }
        Ok(checkpoints)
    }

    /// Loads the newest sound checkpoint, if there is one.
    pub(crate) fn resume(&mut self, state: &mut RunState<'_>) -> Result<Option<Resumed>> {
        let Some(directory) = &mut self.directory else { return Ok(None) };
        let resumed = directory.resume(state)?;
        self.saved = resumed.as_ref().map(|resumed| resumed.step);
        Ok(resumed)
    }

    /// Copies the state, and writes it while training goes on.
    pub(crate) fn start_saving(&mut self, state: &mut RunState<'_>) -> Result<()> {
        self.wait();
        let Some(directory) = &mut self.directory else { return Ok(()) };
        state.settle()?;
        directory.save_in_background(state.trainer.steps(), state)?;
        self.saving = Some(state.trainer.steps());
        Ok(())
    }

    /// Waits for the background save, and returns the newest step on disk.
    pub(crate) fn wait(&mut self) -> Option<u64> {
        // A failure has gone to `failures`, and is no reason to give up the next save.
        let is_durable = self.directory.as_mut().is_some_and(|it| it.wait().is_ok());
        self.saved = self.saving.take().filter(|_| is_durable).or(self.saved);
        self.saved
    }

    /// Returns once the state as it is now is on disk.
    pub(crate) fn save(&mut self, state: &mut RunState<'_>) -> Result<()> {
        state.settle()?;
        let step = state.trainer.steps();
        if self.wait() != Some(step)
            && let Some(directory) = &mut self.directory
        {
            directory.save(step, state)?;
            self.saved = Some(step);
        }
        Ok(())
    }

    /// On rank 0, a warning for each background save that has failed since the last call.
    pub(crate) fn failures(&self) -> Vec<String> {
        self.failures.try_iter().collect()
    }
}
