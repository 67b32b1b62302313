//! What the launcher that started this process says about its place in the job.

pub(crate) mod elastic;
mod kubeflow;
mod launchers;
mod meeting;
pub(crate) mod report;
mod slurm;
#[cfg(test)]
mod tests;
mod variables;

use std::ffi::OsString;
use std::fmt;

pub(crate) use meeting::reserve_port;
#[cfg(feature = "launch")]
pub(crate) use meeting::{Meeting, fresh_token};
pub use variables::VariableError;
use variables::Variables;

/// The most ranks that a job may have.
pub(crate) const MAX_RANKS: usize = 1 << 20;

/// The program that started this process as one rank of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// The process was started by `distkit run`, or by a program that uses the `launch` module.
    Distkit,
    /// The process was started by PyTorch's `torchrun`.
    Torchrun,
    /// The process was started by something else that sets `RANK` and `WORLD_SIZE`, such as a
    /// script.
    Other,
    /// The process was started by the `mpirun` of Open MPI, MPICH or Intel MPI.
    Mpirun,
    /// The process was started by Slurm's `srun`.
    Srun,
    /// The process was started by Kubeflow, as the only one in a pod of a `TrainJob` or a
    /// `PyTorchJob`.
    Kubeflow,
}

/// This process's place in its job, as the launcher's environment variables give it.
///
/// Launchers nest (`srun` starts `torchrun`, which starts the ranks), so the first row whose
/// variable is set decides, and the rank variables of the others are ignored:
///
/// | variable | launcher |
/// |---|---|
/// | `RANK`, unless Kubeflow set it | `distkit run`, `torchrun`, a script |
/// | `OMPI_COMM_WORLD_RANK` | Open MPI's `mpirun` |
/// | `PMI_RANK`, unless `srun` itself set it | the `mpirun` of MPICH or Intel MPI |
/// | `SLURM_PROCID`, in a step of several tasks; not in a batch script or an interactive shell | `srun` |
/// | `PET_NNODES`, if it is above 1 | Kubeflow |
///
/// With none of them the process is rank 0 of 1. A job has at most 1,048,576 ranks, and a variable
/// at most 64 KiB.
///
/// ```
/// let environment = dist_comm::Environment::detect()?;
/// if environment.launcher().is_none() {
///     assert_eq!((environment.rank(), environment.size()), (0, 1));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Environment {
    launcher: Option<Launcher>,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    local_size: Option<usize>,
    node: Option<usize>,
    restarts: usize,
    generation: u64,
    master: Master,
    secret: Option<String>,
    report_token: Option<String>,
    /// What this process goes by with its launcher, if the job may regroup.
    ticket: Option<usize>,
    /// Set when a launcher started several ranks, and only MPI can tell which one this is.
    unplaced: Option<VariableError>,
}

/// Where the ranks find rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Master {
    Address {
        host: String,
        port: u16,
    },
    /// On this host, at a port that rank 0 picks and posts under the job's name.
    Posted {
        job: String,
    },
    /// Nowhere, which matters only to a back end that needs our rendezvous.
    Unknown(VariableError),
}

impl Environment {
    /// Reads this process's environment. The error names the variable that is missing or wrong.
    pub fn detect() -> Result<Self, VariableError> {
        Self::from_lookup(&|name| std::env::var_os(name))
    }

    pub(crate) fn from_lookup(
        lookup: &dyn Fn(&str) -> Option<OsString>,
    ) -> Result<Self, VariableError> {
        let variables = Variables::new(lookup);
        let mut environment = launchers::read(&variables)?;
        environment.secret = variables.text("DISTKIT_SECRET")?;
        if let Some(generation) = variables.number("DISTKIT_GENERATION", 0..=usize::MAX)? {
            environment.generation = generation as u64;
        }
        environment.ticket = variables.number(elastic::TICKET_VARIABLE, 0..=usize::MAX)?;
        Ok(environment)
    }

    /// Rank `rank` of `size`, with nothing else known.
    fn bare(launcher: Option<Launcher>, rank: usize, size: usize) -> Self {
        let alone = size == 1;
        Self {
            launcher,
            rank,
            size,
            local_rank: alone.then_some(0),
            local_size: alone.then_some(1),
            node: alone.then_some(0),
            restarts: 0,
            generation: 0,
            master: Master::Posted { job: std::process::id().to_string() },
            secret: None,
            report_token: None,
            ticket: None,
            unplaced: None,
        }
    }

    /// The launcher that started this process, if any did.
    pub fn launcher(&self) -> Option<Launcher> {
        self.launcher
    }

    /// Returns this process's rank in the job, counted from 0. It is 0 with no launcher.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Returns the number of ranks in the job, which PyTorch calls the world size. It is 1 with no
    /// launcher.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's index among the ranks on its host, if the launcher says.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// The number of ranks on this host, if the launcher says.
    pub fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    /// This host's index in the job, if the launcher says.
    pub fn node(&self) -> Option<usize> {
        self.node
    }

    /// How often the launcher has restarted the job.
    pub fn restarts(&self) -> usize {
        self.restarts
    }

    /// Returns how many ranks this process should start, with `launch::Job`, so that the job has
    /// `ranks` in all. That is all of them if no launcher started the process, and an equal part in
    /// a Kubeflow job of fewer pods. It is `None` if the process is a rank itself.
    pub fn ranks_to_start(&self, ranks: usize) -> Option<usize> {
        match self.launcher {
            None => Some(ranks),
            Some(Launcher::Kubeflow) if ranks > self.size && ranks.is_multiple_of(self.size) => {
                Some(ranks / self.size)
            }
            Some(_) => None,
        }
    }

    /// Fails if there are other ranks, and the launcher has not said how many.
    pub(crate) fn check_placed(&self) -> Result<(), VariableError> {
        self.unplaced.clone().map_or(Ok(()), Err)
    }

    /// Equal on all ranks of one attempt, and different in the next.
    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// The launcher's token and this process's ticket, if the job may regroup.
    pub(crate) fn elastic(&self) -> Option<(&str, usize)> {
        self.report_token.as_deref().zip(self.ticket)
    }

    /// Tells `distkit run`, if it started this process, that this rank is failing only because
    /// `culprit` did.
    pub(crate) fn blame(&self, culprit: usize) {
        if let Some(token) = &self.report_token {
            report::send(token, report::Blame { rank: self.rank, culprit });
        }
    }
}

// Written out to keep the secret out of logs.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment")
            .field("launcher", &self.launcher)
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("local_rank", &self.local_rank)
            .field("local_size", &self.local_size)
            .field("node", &self.node)
            .field("restarts", &self.restarts)
            .finish_non_exhaustive()
    }
}
