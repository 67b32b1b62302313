//! What all the groups of one rank share: how to reach the other ranks, and how they are.

mod address;
mod directory;
mod endpoint;
mod health;
mod monitor;
mod rendezvous;
mod stall;

use std::fmt::Display;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

#[cfg(feature = "launch")]
pub(crate) use self::address::LOOKUP_PAUSE;
pub(crate) use self::address::Master;
use self::directory::{Arrivals, Directory, Routes};
pub(crate) use self::directory::{Contact, GroupPath, Lane, Shared};
pub(crate) use self::endpoint::Endpoint;
use self::health::Notice;
pub(crate) use self::health::{Health, Witness};
use self::monitor::{Line, Monitor};
pub(crate) use self::rendezvous::Rendezvous;
pub(crate) use self::stall::Stall;
use crate::net::{Acceptor, TICK};
use crate::resources::Allowance;
use crate::service::Service;
use crate::topology::Topology;
use crate::{Backend, Error, Options, Result};

/// How long a wait spins when every rank of the host has a processor to itself.
const SPIN: Duration = Duration::from_micros(250);

/// One rank's membership of a job. Dropping it tells the others that the rank has left.
pub(crate) struct Job {
    pub(crate) topology: Topology,
    /// Where this rank would dial each rank over TCP.
    #[cfg_attr(not(feature = "gloo"), expect(dead_code))]
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) options: Options,
    pub(crate) health: Arc<Health>,
    pub(crate) directory: Arc<Directory>,
    /// Bytes of this rank's group buffers that are in shared memory.
    pub(crate) shared_bytes: Arc<AtomicUsize>,
    /// This rank's part of its host's cores.
    pub(crate) cores: usize,
    spin: Duration,
    _services: Option<(Service, Acceptor)>,
}

impl Job {
    /// The ranks of the memory back end. Threads cannot die or stop alone, so they share one
    /// record of health and need no heartbeats.
    pub(crate) fn of_threads(size: usize, options: &Options) -> Result<Vec<Self>> {
        let arrivals: Vec<Arc<Arrivals>> = (0..size).map(|_| Arc::default()).collect();
        let ranks: Arc<[_]> = arrivals.iter().map(Arc::downgrade).collect();
        let health = Arc::new(Health::default());
        let allowances = vec![Allowance::of_this_thread(); size];
        let (cores, spin) = cores_and_spin(0, &allowances);
        let job = |rank: usize| {
            let hosts = (0..size).map(|rank| options.ranks_per_host.map(|count| rank / count));
            let (routes, arrivals) = (Routes::Threads(ranks.clone()), arrivals[rank].clone());
            Ok(Self {
                topology: Topology::new(rank, hosts, None)?,
                ips: vec![Ipv4Addr::LOCALHOST.into(); size],
                options: Options { backend: Backend::Memory, ..options.clone() },
                health: health.clone(),
                directory: Arc::new(Directory { rank, routes, arrivals }),
                shared_bytes: Arc::default(),
                cores,
                spin,
                _services: None,
            })
        };
        (0..size).map(job).collect()
    }

    /// A rank that has met the others. `options.backend` is `Auto` only if it is a mix.
    fn of_sockets(
        met: rendezvous::Met,
        options: Options,
        witness: Option<Witness>,
    ) -> Result<Self> {
        let rendezvous::Met { topology, ips, addresses, listeners, lines, credentials, allowances } =
            met;
        let (cores, spin) = cores_and_spin(topology.rank(), &allowances);
        let health = Arc::new(Health::new(witness));
        let lines = lines.into_iter().map(|(rank, connection)| (rank, Line::new(connection, true)));
        health.lines.lock().extend(lines);

        let arrivals = Arc::<Arrivals>::default();
        let routes = Routes::Sockets { addresses, credentials: credentials.clone() };
        let directory =
            Arc::new(Directory { rank: topology.rank(), routes, arrivals: arrivals.clone() });
        let admit =
            move |connection, give_up: &dyn Fn() -> bool| arrivals.admit(connection, give_up);
        let acceptor = Acceptor::start(listeners, credentials, Box::new(admit))?;
        let monitor = Monitor {
            directory: directory.clone(),
            health: health.clone(),
            limit: options.heartbeat,
        };
        let monitor = Service::start("dist-monitor", move |stop| monitor.serve(stop))?;
        let (shared_bytes, _services) = (Arc::default(), Some((monitor, acceptor)));
        Ok(Self { topology, ips, options, health, directory, shared_bytes, cores, spin, _services })
    }

    pub(crate) fn rank(&self) -> usize {
        self.topology.rank()
    }

    /// Whether memory can go along with a connection to `rank`.
    pub(crate) fn is_near(&self, rank: usize) -> bool {
        self.directory.address(rank).is_none_or(|address| address.is_unix())
    }

    /// Memory for this rank and `other`, if they are near and there is room.
    pub(crate) fn share(&self, other: usize, len: usize) -> Option<Shared> {
        let between_processes = self.directory.address(other).is_some();
        self.is_near(other).then(|| Shared::new(len, between_processes).ok())?
    }

    /// Whether the ranks are threads of the memory back end, which have no sockets.
    pub(crate) fn is_of_threads(&self) -> bool {
        matches!(self.directory.routes, Routes::Threads(_))
    }

    /// The connection holds `shared` only if `rank` had room to map it.
    pub(crate) fn dial(&self, rank: usize, lane: Lane, shared: Option<&Shared>) -> Result<Contact> {
        let (start, limit) = (Instant::now(), self.options.timeout);
        let give_up = || self.health.check().is_err() || start.elapsed() > limit;
        self.directory.dial(rank, lane, shared, &give_up).map_err(|error| {
            let address = self.directory.address(rank).and_then(|address| address.as_socket());
            let place = address.map_or_else(|| "on this host".into(), |it| format!("at {it}"));
            let operation = format!("connecting to rank {rank} {place}");
            match error.kind() {
                ErrorKind::TimedOut => {
                    self.health.fail(Error::Timeout { operation, ranks: vec![rank], limit })
                }
                _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENOMEM)) => {
                    self.fail_locally(Error::system(operation, error))
                }
                _ => self.health.lose(rank, format_args!("{operation}: {error}")),
            }
        })
    }

    /// Waits for `rank` to dial.
    pub(crate) fn accept(
        &self,
        rank: usize,
        lane: Lane,
        operation: &dyn Display,
    ) -> Result<Contact> {
        let mut stall = Stall::new(self);
        loop {
            // Read first: a rank may dial and then leave.
            let left = self.health.has_left(rank);
            if let Some(contact) = self.directory.take(rank, lane.clone(), TICK) {
                return Ok(contact);
            }
            if left {
                return Err(self.health.lose(rank, "it left"));
            }
            stall.check(rank, operation)?;
        }
    }

    /// Fails the job for a cause that lies with this rank.
    pub(crate) fn fail_locally(&self, error: Error) -> Error {
        self.health.fail(Error::Aborted { rank: self.rank(), reason: error.to_string() })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.health.announce(Notice::Left(self.rank()));
    }
}

/// Spinning only delays the awaited rank when it needs this one's processor.
fn cores_and_spin(rank: usize, allowances: &[Allowance]) -> (usize, Duration) {
    let own = allowances[rank];
    let spin = if own.is_enough_for(allowances) { SPIN } else { Duration::ZERO };
    (own.share(allowances).cores, spin)
}

/// Reads `bytes` as each control message that ranks send.
#[cfg(any(test, fuzzing))]
pub(crate) fn read_as_messages(bytes: &[u8]) {
    use crate::fuzzing::read_as;
    read_as::<directory::Introduction>(bytes);
    read_as::<rendezvous::Join>(bytes);
    read_as::<Result<rendezvous::Roster>>(bytes);
    match read_as::<Option<Notice>>(bytes).flatten() {
        Some(Notice::Failed(error)) => assert!(!error.to_string().is_empty()),
        Some(notice) => Health::default().announce(notice),
        None => {}
    }
}
