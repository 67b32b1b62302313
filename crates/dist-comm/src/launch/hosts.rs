use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::events::{Event, asks_to_end};
use super::{LOOKUP_PAUSE, LaunchError, MAX_RANKS, Master, Meeting, check_exposure};
use crate::{Environment, Launcher, Secret};

pub(super) const JOIN_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_MASTERS: usize = 64;

/// The hosts of a job that spans several. Each runs a launcher with the same settings, but for
/// its own node rank. Traffic between them is [encrypted](super::Job::with_encryption).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hosts {
    /// The least and the most hosts that the job may have. If the two differ, the job starts with
    /// as many as come, of which node 0 must be one. It goes on with those that are left when any
    /// is lost, and takes in new ones.
    pub count: RangeInclusive<usize>,
    /// This host's number, counted from 0, like torchrun's `--node-rank`. When the job starts, its
    /// ranks are numbered in the order of their hosts.
    pub node_rank: usize,
    /// The `host:port` at which node 0's launcher listens, and the others connect. More may follow
    /// after commas, at most 64: once node 0 is lost, a new host finds the job at any of its hosts.
    pub master: String,
    /// The password that the hosts' launchers prove to each other. The default is `DISTKIT_SECRET`.
    pub secret: Option<Secret>,
    /// Whether the launchers may meet beyond loopback with no secret, which lets anyone who can
    /// connect join the job. The default is `DISTKIT_ALLOW_NO_SECRET`.
    pub allow_no_secret: bool,
    /// How long a launcher waits for the least number of hosts that `count` allows. The default is
    /// 300 s.
    pub join_timeout: Duration,
    /// How long the job waits for further hosts before it first starts, once the least number has
    /// come. The default is 30 s.
    pub last_call: Duration,
    /// Tells the other launchers on this machine where node 0 is, for as long as it is kept.
    _meeting: Option<Arc<Meeting>>,
}

impl Hosts {
    /// Describes this launcher as host `node_rank` of `count` hosts that meet at `master`, which is
    /// `host:port`. The other settings have their defaults.
    pub fn new(count: RangeInclusive<usize>, node_rank: usize, master: impl Into<String>) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        Self {
            count,
            node_rank,
            master: master.into(),
            secret: variable("DISTKIT_SECRET").map(|text| Secret::new(text.to_string_lossy())),
            allow_no_secret: variable("DISTKIT_ALLOW_NO_SECRET").is_some_and(|value| value == "1"),
            join_timeout: JOIN_TIMEOUT,
            last_call: Duration::from_secs(30),
            _meeting: None,
        }
    }

    /// Returns the job's hosts if Kubeflow, `srun` or `mpirun` started this process several times,
    /// so that each copy becomes one host's launcher. The copies would otherwise all do the same
    /// work, each alone.
    pub fn from_env(join_timeout: Duration) -> Result<Option<Self>, LaunchError> {
        let invalid = |error: crate::VariableError| LaunchError::Invalid(error.to_string());
        let environment = Environment::detect().map_err(invalid)?;
        environment.check_placed().map_err(invalid)?;
        let count = environment.size();
        // What these two start is a rank, and a job that a rank starts is its own.
        if count == 1
            || matches!(environment.launcher(), Some(Launcher::Distkit | Launcher::Torchrun))
        {
            return Ok(None);
        }
        let deadline = Instant::now() + join_timeout.min(Duration::from_secs(u32::MAX.into()));
        let meeting = environment.meet(deadline);
        let meeting = meeting.map_err(|error| LaunchError::cannot("find node 0", error))?;
        let master = Master { host: meeting.host.clone(), port: meeting.port, spans_hosts: None };
        Ok(Some(Self {
            secret: meeting.secret.clone().map(Secret::new),
            join_timeout,
            _meeting: Some(Arc::new(meeting)),
            ..Self::new(count..=count, environment.rank(), master.to_string())
        }))
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let (min, max) = (*self.count.start(), *self.count.end());
        if min == 0 || min > max || max > MAX_RANKS {
            return Err(format!("{min}:{max} is not a range of hosts from 1 to {MAX_RANKS}"));
        }
        if self.node_rank >= max {
            return Err(format!("the node rank must be below {max}, not {}", self.node_rank));
        }
        self.masters().map(drop).map_err(|error| error.to_string())
    }

    /// At least one.
    pub(super) fn masters(&self) -> Result<Vec<Master>, LaunchError> {
        if self.master.split(',').count() > MAX_MASTERS {
            return Err(LaunchError::Invalid(format!(
                "name at most {MAX_MASTERS} master addresses"
            )));
        }
        let masters = self.master.split(',').map(|text| Master::parse(text.trim()));
        masters.collect::<Result<_, _>>().map_err(|error| LaunchError::Invalid(error.to_string()))
    }

    /// Like [`Self::resolve`], but tries for the join timeout or until a signal comes: a new pod's
    /// name comes into being late.
    pub(super) fn await_master(
        &self,
        events: &Receiver<Event>,
    ) -> Result<Vec<SocketAddr>, LaunchError> {
        let start = Instant::now();
        loop {
            match self.resolve() {
                Err(LaunchError::Start(_)) if start.elapsed() < self.join_timeout => {}
                found => return found,
            }
            if let Ok(Event::Signal(signal)) = events.recv_timeout(LOOKUP_PAUSE)
                && asks_to_end(signal)
            {
                return Err(LaunchError::Interrupted { signal });
            }
        }
    }

    /// At least one address of the master, once it is clear that this host may use them.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>, LaunchError> {
        let mut addresses = Vec::new();
        let mut failure = None;
        for master in self.masters()? {
            match master.resolve() {
                Ok(found) => addresses.extend(found),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        // The name of a host that is gone may be gone too.
        if let Some(error) = failure.filter(|_| addresses.is_empty()) {
            return Err(LaunchError::Start(error.to_string()));
        }
        for address in &addresses {
            check_exposure(address.ip(), self.secret.is_some(), self.allow_no_secret)
                .map_err(|error| LaunchError::Invalid(error.to_string()))?;
        }
        Ok(addresses)
    }
}
