use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::LaunchError;
use crate::Secret;
use crate::environment::MAX_RANKS;
use crate::job::Master;

/// The hosts of a job that spans several. Each runs a launcher with the same settings, but for
/// its own node rank. Traffic between them is authenticated and not encrypted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hosts {
    /// How many hosts there are. With a range, the job starts with as many as come, and a restart
    /// goes on with those that are left. Node 0 must always be one of them.
    pub count: RangeInclusive<usize>,
    /// This host's number, from 0. Ranks are numbered in this order.
    pub node_rank: usize,
    /// The `host:port` at which node 0's launcher listens, and the others connect.
    pub master: String,
    /// What the launchers prove to each other. By default, `DISTKIT_SECRET`.
    pub secret: Option<Secret>,
    /// Allows a master beyond loopback with no secret. By default, `DISTKIT_ALLOW_NO_SECRET`.
    pub allow_no_secret: bool,
    /// How long to wait for the least number of hosts: 300 s.
    pub join_timeout: Duration,
    /// How long the first attempt then waits for more: 30 s.
    pub last_call: Duration,
}

impl Hosts {
    /// The given settings, and the defaults for the rest.
    pub fn new(count: RangeInclusive<usize>, node_rank: usize, master: impl Into<String>) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        Self {
            count,
            node_rank,
            master: master.into(),
            secret: variable("DISTKIT_SECRET").map(|text| Secret::new(text.to_string_lossy())),
            allow_no_secret: variable("DISTKIT_ALLOW_NO_SECRET").is_some_and(|value| value == "1"),
            join_timeout: Duration::from_secs(300),
            last_call: Duration::from_secs(30),
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let (min, max) = (*self.count.start(), *self.count.end());
        if min == 0 || min > max || max > MAX_RANKS {
            return Err(format!("{min}:{max} is not a range of hosts from 1 to {MAX_RANKS}"));
        }
        if self.node_rank >= max {
            return Err(format!("the node rank must be below {max}, not {}", self.node_rank));
        }
        Master::parse(&self.master).map(drop).map_err(|error| error.to_string())
    }

    /// At least one address of the master, once it is clear that this host may use them.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>, LaunchError> {
        let found = Master::parse(&self.master).and_then(|master| master.resolve());
        let addresses = found.map_err(|error| LaunchError::Start(error.to_string()))?;
        for address in &addresses {
            crate::net::check_exposure(address.ip(), self.secret.is_some(), self.allow_no_secret)
                .map_err(|error| LaunchError::Invalid(error.to_string()))?;
        }
        Ok(addresses)
    }
}
