//! The variables of each launcher.

use super::variables::{Result, VariableError, Variables};
use super::{Environment, Launcher, MAX_RANKS, Master, kubeflow, report, slurm};

/// torchrun's default.
pub(super) const DEFAULT_PORT: u16 = 29500;

pub(super) fn read(variables: &Variables) -> Result<Environment> {
    // `srun --mpi=pmi2` sets PMI_RANK too, but only an `mpirun` adds the local rank.
    let srun_set_pmi = variables.is_set("SLURM_PROCID") && !variables.is_set("MPI_LOCALRANKID");
    if variables.is_set("RANK") && !kubeflow::set_the_rank(variables) {
        torch_style(variables)
    } else if variables.is_set("OMPI_COMM_WORLD_RANK") {
        open_mpi(variables)
    } else if variables.is_set("PMI_RANK") && !srun_set_pmi {
        hydra(variables)
    } else if variables.is_set("PMI_PORT") && variables.is_set("MPI_LOCALRANKID") {
        let why = "the ranks need it: leave out mpirun's -pmi-port, or use the mpi back end";
        let unplaced = Some(VariableError::missing("PMI_SIZE", why));
        Ok(Environment { unplaced, ..Environment::bare(Some(Launcher::Mpirun), 0, 1) })
    } else if slurm::is_one_of_several_tasks(variables)? {
        srun(variables)
    } else if variables.is_set("PET_NNODES") {
        kubeflow::pod(variables)
    } else {
        let mut alone = Environment::bare(None, 0, 1);
        alone.read_restarts(variables, "SLURM_RESTART_COUNT")?;
        Ok(alone)
    }
}

fn torch_style(variables: &Variables) -> Result<Environment> {
    let report_token = variables.text(report::TOKEN_VARIABLE)?;
    // torchrun passes on what it inherits, but `distkit run` never claims to run a store.
    let has_store = variables.text("TORCHELASTIC_USE_AGENT_STORE")?.as_deref() == Some("True");
    let launcher = match report_token {
        Some(_) if !has_store => Launcher::Distkit,
        _ if variables.is_set("TORCHELASTIC_RUN_ID") => Launcher::Torchrun,
        _ => Launcher::Other,
    };
    let mut environment = place(variables, launcher, "RANK", "WORLD_SIZE")?;
    environment.read_local(variables, "LOCAL_RANK", "LOCAL_WORLD_SIZE")?;
    environment.read_node(variables, variables.first_set(&["GROUP_RANK", "NODE_RANK"]))?;
    environment.read_restarts(variables, "TORCHELASTIC_RESTART_COUNT")?;
    environment.report_token = report_token.filter(|_| launcher == Launcher::Distkit);

    if launcher == Launcher::Torchrun && environment.on_one_host() {
        // Across hosts each torchrun keeps a count of its own, so the count is no generation.
        environment.generation = environment.restarts as u64;
        let job = ["TORCHELASTIC_RUN_ID", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"];
        environment.master = posted(variables, &job)?;
        return Ok(environment);
    }
    let mut port = variables.port("MASTER_PORT")?.unwrap_or(DEFAULT_PORT);
    if has_store {
        port = port.checked_add(1).unwrap_or(port - 1);
    }
    environment.master = match variables.text("MASTER_ADDR")? {
        Some(host) => {
            address("MASTER_ADDR", host, variables.port("DISTKIT_PORT")?.unwrap_or(port))?
        }
        None => unknown_master(),
    };
    Ok(environment)
}

fn open_mpi(variables: &Variables) -> Result<Environment> {
    let mut environment =
        place(variables, Launcher::Mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    environment.read_local(
        variables,
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    )?;
    let job = ["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"];
    environment.master = mpirun_master(variables, &environment, &job)?;
    Ok(environment)
}

/// The `mpirun` of MPICH and Intel MPI.
fn hydra(variables: &Variables) -> Result<Environment> {
    let mut environment = place(variables, Launcher::Mpirun, "PMI_RANK", "PMI_SIZE")?;
    environment.read_local(variables, "MPI_LOCALRANKID", "MPI_LOCALNRANKS")?;
    environment.master = mpirun_master(variables, &environment, &["PMI_JOBID"])?;
    // Hydra names no job, but its ranks on a host all inherit one socket. Unlike their parent, that
    // is the same under a wrapping script and in a container.
    if let Master::Posted { job } = &mut environment.master
        && let Some(descriptor) = variables.number("HYDI_CONTROL_FD", 0..=usize::MAX)?
        && let Ok(socket) = std::fs::read_link(format!("/proc/self/fd/{descriptor}"))
        && let Some(socket) = socket.to_str().filter(|name| name.starts_with("socket:"))
    {
        *job = format!("hydra/{socket}");
    }
    Ok(environment)
}

fn mpirun_master(
    variables: &Variables,
    environment: &Environment,
    job: &[&'static str],
) -> Result<Master> {
    match variables.text("MASTER_ADDR")? {
        Some(host) => address("MASTER_ADDR", host, chosen_port(variables)?.unwrap_or(DEFAULT_PORT)),
        None if environment.on_one_host() => posted(variables, job),
        None => Ok(unknown_master()),
    }
}

fn srun(variables: &Variables) -> Result<Environment> {
    // The step's variables are right when `srun` takes only a part of the allocation.
    let size = slurm::size_variable(variables);
    let tasks = variables.first_set(&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"]);
    let hosts = variables.first_set(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"]);

    let mut environment = place(variables, Launcher::Srun, "SLURM_PROCID", size)?;
    environment.read_node(variables, "SLURM_NODEID")?;
    environment.read_restarts(variables, "SLURM_RESTART_COUNT")?;
    environment.generation = environment.restarts as u64;
    if let (Some(counts), Some(node)) = (variables.text(tasks)?, environment.node) {
        let expected = format!("task counts such as 2(x3),1 that include node {node}");
        let count = slurm::tasks_on_node(&counts, node).filter(|&count| count <= environment.size);
        let count = count.ok_or_else(|| VariableError::wrong(tasks, &counts, expected))?;
        environment.local_size = Some(count);
    }
    environment.read_local_rank(variables, "SLURM_LOCALID")?;

    let id = |name| variables.number(name, 0..=usize::MAX).map(Option::unwrap_or_default);
    let step_port = slurm::step_port(id("SLURM_JOB_ID")?, id("SLURM_STEP_ID")?);
    let port = chosen_port(variables)?.unwrap_or(step_port);
    environment.master = match (variables.text("MASTER_ADDR")?, variables.text(hosts)?) {
        (Some(host), _) => address("MASTER_ADDR", host, port)?,
        _ if environment.on_one_host() => posted(variables, &["SLURM_JOB_ID", "SLURM_STEP_ID"])?,
        (None, Some(list)) => match slurm::first_host(&list) {
            Some(host) => Master::Address { host, port },
            None => return Err(VariableError::wrong(hosts, &list, "hosts such as n[01-03,07]")),
        },
        (None, None) => unknown_master(),
    };
    Ok(environment)
}

fn place(
    variables: &Variables,
    launcher: Launcher,
    rank_variable: &'static str,
    size_variable: &'static str,
) -> Result<Environment> {
    let missing = || VariableError::missing(size_variable, format_args!("{rank_variable} is"));
    let size = variables.number(size_variable, 1..=MAX_RANKS)?.ok_or_else(missing)?;
    let rank = variables.number(rank_variable, 0..=size - 1)?.unwrap_or_default();
    Ok(Environment::bare(Some(launcher), rank, size))
}

fn chosen_port(variables: &Variables) -> Result<Option<u16>> {
    variables.port(variables.first_set(&["DISTKIT_PORT", "MASTER_PORT"]))
}

pub(super) fn address(variable: &'static str, text: String, port: u16) -> Result<Master> {
    let trimmed = text.trim();
    let host = trimmed.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(trimmed);
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let is_ipv6 = host.split('%').next().is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok());
    if is_ipv6 || ((1..=253).contains(&host.len()) && host.chars().all(is_name)) {
        return Ok(Master::Address { host: host.into(), port });
    }
    Err(VariableError::wrong(variable, &text, "a host name or an IP address, with no port"))
}

/// A launcher that names no job still is the parent of all its ranks on this host.
fn posted(variables: &Variables, job: &[&'static str]) -> Result<Master> {
    let parent = || format!("parent/{}", std::os::unix::process::parent_id());
    Ok(Master::Posted { job: variables.joined(job)?.unwrap_or_else(parent) })
}

fn unknown_master() -> Master {
    Master::Unknown(VariableError::missing(
        "MASTER_ADDR",
        "the ranks need it to find each other: set it to the host of rank 0",
    ))
}

impl Environment {
    fn on_one_host(&self) -> bool {
        self.local_size == Some(self.size)
    }

    fn read_local(
        &mut self,
        variables: &Variables,
        rank_variable: &'static str,
        size_variable: &'static str,
    ) -> Result<()> {
        self.local_size = variables.number(size_variable, 1..=self.size)?.or(self.local_size);
        if self.on_one_host() {
            self.node = Some(0);
        }
        self.read_local_rank(variables, rank_variable)
    }

    fn read_local_rank(&mut self, variables: &Variables, variable: &'static str) -> Result<()> {
        let last = self.local_size.unwrap_or(self.size) - 1;
        self.local_rank = variables.number(variable, 0..=last)?.or(self.local_rank);
        Ok(())
    }

    fn read_node(&mut self, variables: &Variables, variable: &'static str) -> Result<()> {
        self.node = variables.number(variable, 0..=MAX_RANKS - 1)?.or(self.node);
        Ok(())
    }

    fn read_restarts(&mut self, variables: &Variables, variable: &'static str) -> Result<()> {
        self.restarts = variables.number(variable, 0..=usize::MAX)?.unwrap_or(0);
        Ok(())
    }
}
