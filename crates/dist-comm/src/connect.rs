//! The ways to make a group.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::environment::{MAX_RANKS, reserve_port};
use crate::job::{Job, Master, Rendezvous};
#[cfg(any(feature = "gloo", feature = "nccl"))]
use crate::library::LibraryGroup;
use crate::resources::{Allowance, ThreadLimit};
use crate::transport::TransportGroup;
use crate::{Backend, Environment, Error, Group, Options, Result, Secret, VariableError, os};

impl Group {
    /// Collective: joins the group of all the processes that `distkit run`, torchrun, mpirun, srun
    /// or Kubeflow started, as PyTorch's `init_process_group` does. If none of them started this
    /// process, the group has one rank. [`Environment`] says which variables decide.
    ///
    /// Call it before the program starts a thread. It then sets `RAYON_NUM_THREADS`, unless that is
    /// set, so that candle and burn use [this rank's cores](crate::Resources::cores) and no more.
    ///
    /// These variables stand in for options that are left at their defaults:
    ///
    /// | variable | option |
    /// |---|---|
    /// | `DISTKIT_TIMEOUT`, `DISTKIT_HEARTBEAT` (seconds) | `timeout`, `heartbeat` |
    /// | `DISTKIT_LISTEN`, `DISTKIT_ADVERTISE` (IP addresses) | `listen`, `advertise` |
    /// | `DISTKIT_SECRET`, `DISTKIT_ALLOW_NO_SECRET` (1 or 0) | `secret`, `allow_no_secret` |
    /// | `DISTKIT_ENCRYPTION` (1 or 0) | `encryption` |
    /// | `DISTKIT_GENERATION` | `generation` |
    pub fn from_env(options: &Options) -> Result<Self> {
        let mut options = with_variables(options)?.checked()?;
        let thread_limit = ThreadLimit::claim();
        let environment = Environment::detect()?;
        let rank = environment.rank();
        let size = environment.size();
        if size == 1 || options.backend == Backend::Mpi {
            // MPI starts threads before the ranks can compare their cores.
            let own = Allowance::of_this_thread();
            if let Some(limit) = thread_limit {
                // SAFETY: no thread has been started.
                unsafe { limit.set(own.share(&[own]).cores) };
            }
            #[cfg(feature = "mpi")]
            if options.backend == Backend::Mpi {
                return crate::mpi::connect(&options);
            }
            environment.check_placed()?;
            return alone(&options);
        }
        check_between_processes(options.backend)?;
        let deadline = Instant::now() + options.timeout;
        let meeting =
            environment.meet(deadline).map_err(|it| Error::system("finding rank 0", it))?;
        options.secret = options.secret.or(meeting.secret.clone().map(Secret::new));
        options.generation = options.generation.or(Some(environment.generation()));
        let spans_hosts = environment.local_size().map(|local| local < size);
        let master = &Master { host: meeting.host.clone(), port: meeting.port, spans_hosts };
        let blame = move |error: &Error| {
            if let Some(culprit) = culprit(error).filter(|&culprit| culprit != rank) {
                environment.blame(culprit);
            }
        };
        let rendezvous = Rendezvous::new(rank, size, master, &options, deadline);
        let job = rendezvous.run(Some(Box::new(blame)))?;
        if let Some(limit) = thread_limit {
            // SAFETY: a back end's library starts its threads only below.
            unsafe { limit.set(job.cores) };
        }
        group_of(job, options.backend)
    }

    /// Joins a group of `size` ranks as `rank`, with no launcher and no environment variables.
    /// Rank 0 listens at `master`, which is `HOST:PORT` or `[IPV6]:PORT`, and the others may
    /// start before or after it.
    pub fn connect(rank: usize, size: usize, master: &str, options: &Options) -> Result<Self> {
        let (options, master) = (&options.checked()?, &Master::parse(master)?);
        check_size(size)?;
        if rank >= size {
            return Err(Error::invalid(
                "connect",
                format_args!("no rank {rank} in a group of {size}"),
            ));
        }
        check_between_processes(options.backend)?;
        let deadline = Instant::now() + options.timeout;
        meet(&Rendezvous::new(rank, size, master, options, deadline))
    }
}

impl From<VariableError> for Error {
    fn from(error: VariableError) -> Self {
        Self::invalid("reading the environment", error)
    }
}

/// Every rank of a job within this process.
pub(crate) fn in_process(size: usize, options: &Options) -> Result<Vec<Group>> {
    let mut options = options.checked()?;
    check_size(size)?;
    os::allow_files_for(size.saturating_mul(size + 16));
    if options.backend == Backend::Memory
        || options.backend == Backend::Auto && options.ranks_per_host.is_none()
    {
        // A rank waits only for lower ones to dial it, so they can be made in order.
        let jobs = Job::of_threads(size, &options)?.into_iter();
        return jobs.map(|job| group_of(job, Backend::Memory)).collect();
    }
    check_between_processes(options.backend)?;
    let host = Ipv4Addr::LOCALHOST;
    let (_reservation, port) =
        reserve_port(host.into()).map_err(|error| Error::system("finding a free port", error))?;
    let master = &Master { host: host.to_string(), port, spans_hosts: Some(false) };
    (options.secret, options.listen, options.advertise) = (Some(Secret::random()?), None, None);
    let (options, deadline) = (&options, Instant::now() + options.timeout);
    std::thread::scope(|scope| {
        let start = |rank| {
            let join = move || meet(&Rendezvous::new(rank, size, master, options, deadline));
            let thread = std::thread::Builder::new().spawn_scoped(scope, join);
            thread.map_err(|error| Error::no_thread("starting a thread for each rank", error))
        };
        let threads: Vec<_> = (0..size).map(start).collect::<Result<_>>()?;
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|group| group.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

fn alone(options: &Options) -> Result<Group> {
    group_of(Job::of_threads(1, options)?.remove(0), options.backend)
}

fn meet(rendezvous: &Rendezvous<'_>) -> Result<Group> {
    group_of(rendezvous.run(None)?, rendezvous.options.backend)
}

fn group_of(job: Job, backend: Backend) -> Result<Group> {
    let links = TransportGroup::of_job(job)?;
    match backend {
        #[cfg(feature = "gloo")]
        Backend::Gloo => LibraryGroup::<crate::gloo::Gloo>::new(links, None).map(Group::new),
        #[cfg(feature = "nccl")]
        Backend::Nccl => LibraryGroup::<crate::nccl::Nccl>::new(links, None).map(Group::new),
        _ => Ok(Group::new(links)),
    }
}

pub(crate) fn culprit(error: &Error) -> Option<usize> {
    match error {
        Error::Lost { rank, .. }
        | Error::Unresponsive { rank, .. }
        | Error::Aborted { rank, .. } => Some(*rank),
        Error::Timeout { ranks, .. } => ranks.first().copied(),
        _ => None,
    }
}

fn check_size(size: usize) -> Result<()> {
    if (1..=MAX_RANKS).contains(&size) {
        return Ok(());
    }
    Err(Error::invalid(
        format_args!("a group of {size} ranks"),
        format_args!("expected 1 to {MAX_RANKS}"),
    ))
}

fn check_between_processes(backend: Backend) -> Result<()> {
    let reason = match backend {
        Backend::Memory => "it joins threads, not processes; use auto, shm or tcp",
        Backend::Mpi => "it needs mpirun or srun, and `Group::from_env`",
        _ => return Ok(()),
    };
    Err(Error::invalid(format_args!("the {backend} back end"), reason))
}

pub(crate) fn with_variables(given: &Options) -> Result<Options> {
    let (mut options, default) = (given.clone(), Options::default());
    let seconds = |name| {
        let parse = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        variable(name, "a number of seconds above 0", |text| parse(text).filter(|it| !it.is_zero()))
    };
    let ip = |name| variable(name, "an IP address", |text| text.parse().ok());
    if given.timeout == default.timeout {
        options.timeout = seconds("DISTKIT_TIMEOUT")?.unwrap_or(default.timeout);
    }
    if given.heartbeat == default.heartbeat {
        options.heartbeat = seconds("DISTKIT_HEARTBEAT")?.unwrap_or(default.heartbeat);
    }
    options.listen = given.listen.or(ip("DISTKIT_LISTEN")?);
    options.advertise = given.advertise.or(ip("DISTKIT_ADVERTISE")?);
    let flag = |text: &str| ["0", "1"].iter().position(|&digit| digit == text);
    options.allow_no_secret |= variable("DISTKIT_ALLOW_NO_SECRET", "1 or 0", flag)? == Some(1);
    options.encryption &= variable("DISTKIT_ENCRYPTION", "1 or 0", flag)? != Some(0);
    Ok(options)
}

/// An empty variable counts as unset.
fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let text = value.to_string_lossy();
    let wrong = || {
        let variable = format_args!(
            "environment variable {name} is \"{:.60}\"",
            text.escape_debug().to_string()
        );
        Error::invalid(variable, format_args!("expected {expected}"))
    };
    parse(text.trim()).map(Some).ok_or_else(wrong)
}
