//! Starts a program on several ranks, keeps it going when ranks or hosts fail, and leaves no process
//! behind.
//!
//! ```
//! use dist_comm::launch::Job;
//!
//! let job = Job::new("sh", 3).args(["-c", "test $RANK != 1 || exit 7"]);
//! let error = job.run().unwrap_err();
//! assert_eq!(error.to_string(), "rank 1 exited with code 7");
//! assert_eq!(error.exit_code(), 7);
//! ```
//!
//! A program can start its own ranks: if [`Environment::ranks_to_start`]
//! gives a number, it runs [`Job::this_program`] and exits with the result.
//!
//! With a range of hosts or with restarts, the ranks of a program that asks for a
//! [`Membership`](crate::Membership) regroup after a loss. Those of any other are all restarted.
//!
//! The ranks get torchrun's variables (`RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `MASTER_ADDR` and the
//! rest), and for each attempt a new port, secret and generation. Rank 0 gets the standard input.

mod agent;
mod blames;
mod cause;
mod coordinator;
mod doors;
mod driver;
mod error;
mod events;
mod family;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;
mod history;
mod hosts;
mod lifeline;
mod link;
mod node;
mod output;
mod post;
mod protocol;
mod seats;
mod workers;

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

pub use error::LaunchError;
use events::SignalWatch;
pub use hosts::Hosts;

// The launcher's boundary. Nothing else in the crate depends on this module, and the lines below
// are all that it takes from the crate's private parts. Its other files import them from here.
//
// - `environment` is the contract with the ranks, whose two ends must agree: the limit on their
//   number, their port and token, their reports of blame, and the orders to elastic ranks. Launchers
//   that a scheduler started also find node 0 as ranks find rank 0, by `Environment`'s private
//   `check_placed` and `meet`.
// - `job` parses and resolves the master's address, so that it means the same to both.
// - `os` has what differs between systems: listeners, the limit on open files, the process group.
// - `net` gives the links between launchers the ranks' connections, framing and rule on exposure.
use crate::environment::elastic::{self, Invitation, Order, Report, TICKET_VARIABLE};
use crate::environment::report::{Blame, TOKEN_VARIABLE, hashed_address, hex};
use crate::environment::{MAX_RANKS, Meeting, fresh_token, reserve_port};
#[cfg(any(test, fuzzing))]
use crate::fuzzing::read_as;
use crate::job::{LOOKUP_PAUSE, Master};
use crate::net::{
    Acceptor, Connection, Credentials, HANDSHAKE_LIMIT, check_exposure, connect, control, listen,
    local_address,
};
use crate::os::{Bell, Listener, allow_files_for, is_portable, process_group};
use crate::{Environment, Launcher, Options};

/// More than this on one host is a typing mistake, and would exhaust it.
const MAX_LOCAL_RANKS: usize = 4096;

/// Where a [`Job`]'s ranks write their standard output and standard error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// The launcher copies the ranks' output to its own, a whole line at a time, each after
    /// `[rank N] `. This is the default.
    #[default]
    Prefixed,
    /// The ranks' output goes unchanged to the launcher's terminal or file.
    Inherited,
}

/// A program to run on several ranks, with the settings of its launcher. It does in code what
/// `distkit run` and torchrun do.
#[must_use]
pub struct Job {
    program: OsString,
    args: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    ranks: usize,
    output: Output,
    grace: Duration,
    heartbeat_limit: Duration,
    encryption: bool,
    max_restarts: usize,
    hosts: Option<Hosts>,
}

impl Job {
    /// Describes a job that runs `program` as each of `ranks` ranks on this host. [`Self::run`]
    /// starts it.
    pub fn new(program: impl Into<OsString>, ranks: usize) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            variables: Vec::new(),
            ranks,
            output: Output::default(),
            grace: Duration::from_secs(120),
            heartbeat_limit: inherited_heartbeat_limit().unwrap_or(Options::default().heartbeat),
            encryption: inherited_encryption(),
            max_restarts: 0,
            hosts: None,
        }
    }

    /// Describes a job that runs the current program, with its own arguments, as each of `ranks`
    /// ranks on this host.
    pub fn this_program(ranks: usize) -> Result<Self, LaunchError> {
        let program = std::env::current_exe()
            .map_err(|error| LaunchError::cannot("find the running program", error))?;
        Ok(Self::new(program, ranks).args(std::env::args_os().skip(1)))
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable for every rank.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Sets where the ranks' standard output and standard error go. The default is
    /// [`Output::Prefixed`].
    pub fn with_output(mut self, output: Output) -> Self {
        self.output = output;
        self
    }

    /// Sets how long the ranks have to save and exit after a signal, before they get SIGKILL. The
    /// default is 120 s.
    pub fn with_grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Sets how many times all ranks are started again after one dies or hangs. The default is 0.
    /// Of an elastic program, only the rank that died is started again, and a lost host does not
    /// count.
    pub fn with_max_restarts(mut self, restarts: usize) -> Self {
        self.max_restarts = restarts;
        self
    }

    /// Sets how long a rank or a host may stay silent or stopped before it is taken for dead. The
    /// ranks' groups get the limit too, as `DISTKIT_HEARTBEAT`. The default is that variable, or
    /// else 30 s.
    pub fn with_heartbeat(mut self, limit: Duration) -> Self {
        self.heartbeat_limit = limit;
        self.env("DISTKIT_HEARTBEAT", limit.as_secs_f64().to_string())
    }

    /// Whether traffic between hosts is encrypted. All launchers of a job must agree. The ranks'
    /// groups get it too, as `DISTKIT_ENCRYPTION`. By default it is on, unless that variable is 0.
    pub fn with_encryption(mut self, encryption: bool) -> Self {
        self.encryption = encryption;
        self.env("DISTKIT_ENCRYPTION", if encryption { "1" } else { "0" })
    }

    /// Makes this launcher one of several, each with its own number of ranks. Node 0's
    /// [most restarts](Self::with_max_restarts) counts for all. By default there is one host, or
    /// in a Kubeflow job [one for each pod](Hosts::from_env).
    pub fn with_hosts(mut self, hosts: Hosts) -> Self {
        self.hosts = Some(hosts);
        self
    }

    /// Runs the job until it ends and every process that it started is gone. Restarts and the like
    /// are noted on standard error.
    ///
    /// | signal to the launcher | what happens |
    /// |---|---|
    /// | SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGXCPU | every process gets it once, then has the [grace period](Self::with_grace); no restart. It is `Ok` if all ranks exit with 0 |
    /// | a second Ctrl-C | SIGKILL at once |
    /// | SIGUSR1, SIGUSR2 | passed on. If a rank then ends, the others have the grace period and there is no restart |
    /// | Ctrl-Z | the ranks stop and continue with the launcher |
    /// | SIGKILL | every process is killed |
    ///
    /// A signal that ends one host's ranks is passed to those of all hosts, so that they can save
    /// together. If the job can do without that host, the others regroup, or restart if it is not
    /// the leader's. Ctrl-C to the leader always ends the job.
    ///
    /// A signal that is ignored at the start, as under `nohup`, stays ignored, for the ranks too.
    /// Output that can no longer be written is dropped, and the ranks go on.
    ///
    /// These signals stay caught afterwards, so a program should exit soon after this returns.
    pub fn run(&self) -> Result<(), LaunchError> {
        self.validate().map_err(LaunchError::Invalid)?;
        let hosts = match &self.hosts {
            Some(hosts) => Some(hosts.clone()),
            // Under any other launcher, a rank may start a job of its own.
            None if Environment::detect()
                .is_ok_and(|it| it.launcher() != Some(Launcher::Kubeflow)) =>
            {
                None
            }
            None => Hosts::from_env(hosts::JOIN_TIMEOUT)?,
        };
        allow_files_for(self.ranks + hosts.as_ref().map_or(0, |hosts| *hosts.count.end()));
        let (sender, events) = crossbeam_channel::unbounded();
        let _signals = SignalWatch::start(sender.clone())
            .map_err(|error| LaunchError::cannot("watch for signals", error))?;
        let secret = hosts.as_ref().and_then(|hosts| hosts.secret.clone());
        let settings = link::Settings {
            secret,
            encryption: self.encryption,
            heartbeat_limit: self.heartbeat_limit,
            events: sender,
            next_id: Default::default(),
            lifelines: Default::default(),
        };
        driver::run(self, hosts.as_ref(), settings, &events)
    }

    fn validate(&self) -> Result<(), String> {
        if !(1..=MAX_LOCAL_RANKS).contains(&self.ranks) {
            return Err(format!("a host runs 1 to {MAX_LOCAL_RANKS} ranks, not {}", self.ranks));
        }
        if self.heartbeat_limit.is_zero() {
            return Err("the heartbeat limit must be above zero".into());
        }
        self.hosts.as_ref().map_or(Ok(()), Hosts::validate)
    }
}

/// A wrong value is left for the ranks to refuse by name.
fn inherited_heartbeat_limit() -> Option<Duration> {
    let seconds = std::env::var("DISTKIT_HEARTBEAT").ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok()
}

/// A wrong value leaves encryption on, and the ranks refuse it by name.
fn inherited_encryption() -> bool {
    !std::env::var("DISTKIT_ENCRYPTION").is_ok_and(|value| value.trim() == "0")
}

// Written out because the variables may hold secrets.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("program", &self.program)
            .field("args", &self.args)
            .field("ranks", &self.ranks)
            .finish_non_exhaustive()
    }
}
