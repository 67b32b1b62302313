//! Makes sure that a directory is one job's alone, and that it is not a step of another directory.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Directory, Setup};
use crate::storage::{Claim, Generation};
use crate::{Error, Result};

/// Rank 0's hold on the directory, which a background save shares with its caller.
#[derive(Clone, Default)]
pub(super) struct Ownership(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    claim: Option<Box<dyn Claim>>,
    /// The committed steps as this job last saw them, once it has resumed or saved.
    steps: Option<Vec<u64>>,
    /// The steps that a resume passed over because training had diverged, newest first.
    disowned: Vec<u64>,
}

impl Ownership {
    /// Notes the steps that this job's state follows from.
    pub(super) fn saw(&self, steps: Vec<u64>) {
        self.0.lock().steps = Some(steps);
    }

    /// Notes the steps that this job has gone back on, newest first.
    pub(super) fn disown(&self, steps: Vec<u64>) {
        self.0.lock().disowned = steps;
    }
}

impl Directory {
    /// Declares that these ranks are group number `generation` of an elastic job, whose identifier
    /// `job` is a random number that only this job has. A later generation takes the folder from an
    /// earlier one at once, even from one that is still running, and that one can then commit
    /// nothing more.
    pub fn with_generation(mut self, job: u64, generation: u64) -> Self {
        self.setup.generation = Some(Generation { job, number: generation });
        self
    }

    /// Takes the folder for this job now, and not at its first save. So it fails at the job's start
    /// if another job is using the folder, or if that cannot be written. This call is collective.
    ///
    /// A dead job's folder is free: at once on its own host, and after 10 s on any other.
    pub fn claim(&mut self) -> Result<()> {
        self.wait()?;
        let claimed = if self.setup.team.rank() == 0 { self.setup.claim() } else { Ok(()) };
        self.setup.team.all_succeed(claimed)
    }
}

impl Setup {
    /// Takes the directory, or confirms that this job still has it.
    pub(super) fn claim(&self) -> Result<()> {
        let storage = &self.options.storage;
        let mut known = self.ownership.0.lock();
        if let Some(claim) = &known.claim
            && claim.is_held().map_err(Error::io("read the claim on", &self.root))?
        {
            return Ok(());
        }
        known.claim = None;
        let refuse =
            |reason| Error::invalid(format_args!("saving in {}", self.root.display()), reason);
        self.layout().require_not_a_step()?;
        storage.create_folders(&self.root)?;
        let claim = storage.claim(&self.root, self.generation)?.ok_or_else(|| {
            refuse("another job is saving there; end it, or give this one a folder of its own")
        })?;
        self.layout().revoke_commits()?;
        let present = self.layout().committed_steps()?;
        if known.steps.as_ref().is_some_and(|seen| present.iter().any(|it| !seen.contains(it))) {
            return Err(refuse("another job has saved there since this one read it; resume again"));
        }
        known.claim = Some(claim);
        Ok(())
    }

    /// Fails if another has taken the directory over. Unlike [`Setup::claim`], it never takes it back.
    pub(super) fn require_claim(&self) -> Result<()> {
        let is_held =
            self.ownership.0.lock().claim.as_ref().map(|claim| claim.is_held()).transpose();
        if is_held.map_err(Error::io("read the claim on", &self.root))? == Some(true) {
            return Ok(());
        }
        Err(Error::invalid(
            format_args!("saving in {}", self.root.display()),
            "another job has taken it over",
        ))
    }

    /// The newest goes last, since it is the one that tells a resume to pass over the others.
    pub(super) fn remove_disowned(&self) -> Result<()> {
        let mut known = self.ownership.0.lock();
        while let Some(&oldest) = known.disowned.last() {
            self.layout().remove(oldest)?;
            known.disowned.pop();
        }
        Ok(())
    }
}
