//! How ranks meet: each sends rank 0 a card, and rank 0 sends all the cards to each. Those
//! connections stay open as the control plane.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use socket2::SockAddr;

use super::address::advertised_ip;
use super::{Job, Master, Witness};
use crate::net::{self, Acceptor, Connection, Credentials, HANDSHAKE_LIMIT, TICK, control};
use crate::os::Listener;
use crate::resources::Allowance;
use crate::topology::Topology;
use crate::{Backend, Error, Options, Result, Secret, os};

/// How long past its deadline a rank waits for rank 0 to say who is missing.
const REPLY_GRACE: Duration = Duration::from_secs(2);

/// How to reach a rank.
#[derive(Clone, Serialize, Deserialize)]
struct Card {
    host: [u8; 16],
    allowance: Allowance,
    /// `None` on the master's host.
    ip: Option<IpAddr>,
    port: u16,
    local_name: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Join {
    rank: usize,
    settings: String,
    /// What is left of this rank's timeout.
    patience: Duration,
    card: Card,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Roster {
    /// Random, so that no connection of another job or attempt is taken for one of ours.
    job_id: String,
    cards: Vec<Card>,
}

/// What a rank has after the meeting.
pub(super) struct Met {
    pub(super) topology: Topology,
    pub(super) ips: Vec<IpAddr>,
    pub(super) addresses: Vec<SockAddr>,
    pub(super) listeners: Vec<Listener>,
    pub(super) lines: BTreeMap<usize, Connection>,
    pub(super) credentials: Credentials,
    /// What each rank may use of its host.
    pub(super) allowances: Vec<Allowance>,
}

/// A rank's listeners for its peers, and the card that describes them.
struct Doors {
    card: Card,
    tcp: Listener,
    local: Listener,
}

/// One rank on its way into a job.
pub(crate) struct Rendezvous<'a> {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) master: &'a Master,
    pub(crate) options: &'a Options,
    pub(crate) deadline: Instant,
    /// Whether to give up before the deadline, since a rank that should come has been lost.
    pub(crate) is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

impl<'a> Rendezvous<'a> {
    /// One that only its deadline ends.
    pub(crate) fn new(
        rank: usize,
        size: usize,
        master: &'a Master,
        options: &'a Options,
        deadline: Instant,
    ) -> Self {
        Self { rank, size, master, options, deadline, is_cancelled: &|| false }
    }

    pub(crate) fn run(&self, witness: Option<Witness>) -> Result<Job> {
        os::allow_files_for(self.size);
        let met = if self.rank == 0 { self.host() } else { self.join() };
        if let (Err(error), Some(witness)) = (&met, &witness) {
            witness(error);
        }
        let met = met?;
        let near = met.addresses.iter().filter(|address| address.is_unix()).count();
        let backend = match self.options.backend {
            Backend::Auto if near == self.size => Backend::Shm,
            Backend::Auto if met.topology.nodes().len() == self.size => Backend::Tcp,
            chosen => chosen,
        };
        Job::of_sockets(met, Options { backend, ..self.options.clone() }, witness)
    }

    fn host(&self) -> Result<Met> {
        let own = match self.options.listen {
            Some(ip) => ip,
            None => self.master.resolve_by(self.deadline)?[0].ip(),
        };
        let address = SocketAddr::new(self.master.listen_ip(own, self.options), self.master.port);
        let doors = self.open_doors(address.ip(), None)?;
        let listener = net::listen(&address.into()).map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::AddrInUse => "; another program or job has that port",
                ErrorKind::AddrNotAvailable => "; rank 0 must run on the master's host",
                _ => "",
            };
            Error::system(format_args!("listening on {address}"), format_args!("{error}{hint}"))
        })?;

        let mut guests = BTreeMap::new();
        let roster = self.receive_guests(listener, address, &mut guests).and_then(|()| {
            let cards = [&doors.card].into_iter().chain(guests.values().map(|(_, card)| card));
            Ok(Roster {
                job_id: Secret::random()?.expose().into(),
                cards: cards.cloned().collect(),
            })
        });
        let reply = control::encode(&roster).map_err(|error| Error::system(self.name(), error))?;
        let start = Instant::now();
        for (connection, _) in guests.values() {
            // A rank that has gone is found by the monitor.
            let give_up = &|| start.elapsed() > HANDSHAKE_LIMIT;
            _ = io::Write::write_all(&mut connection.until(give_up), &reply);
        }
        let route = guests.values().find_map(|(connection, _)| connection.local_address().ok());
        let lines = guests.into_iter().map(|(rank, (connection, _))| (rank, connection)).collect();
        self.conclude(roster?, doors, lines, route.unwrap_or(address).ip())
    }

    /// The listener closes before any rank is answered, so the port is free for the next meeting.
    fn receive_guests(
        &self,
        listener: Listener,
        address: SocketAddr,
        guests: &mut BTreeMap<usize, (Connection, Card)>,
    ) -> Result<()> {
        let (announce, arrivals) = crossbeam_channel::unbounded();
        let welcome = move |connection: Connection, give_up: &dyn Fn() -> bool| {
            let join: Join = control::read(&mut connection.until(give_up))?;
            announce.send((connection, join)).map_err(|_| ErrorKind::BrokenPipe.into())
        };
        let acceptor = Acceptor::start(vec![listener], self.credentials(), Box::new(welcome))?;
        let mut deadline = self.deadline;
        while guests.len() + 1 < self.size {
            if let Ok((connection, join)) = arrivals.recv_timeout(TICK) {
                if let Err(error) = self.check_join(&join, guests.contains_key(&join.rank)) {
                    guests.insert(usize::MAX, (connection, join.card));
                    return Err(error);
                }
                deadline = deadline.min(Instant::now() + join.patience.min(self.options.timeout));
                guests.insert(join.rank, (connection, join.card));
                continue;
            }
            // The guests get this error too, perhaps before their own launchers have told them.
            if (self.is_cancelled)() {
                return Err(Error::Regrouping);
            }
            if Instant::now() >= deadline {
                let missing = (1..self.size).filter(|rank| !guests.contains_key(rank)).collect();
                let note = match acceptor.strangers() {
                    0 if self.master.is_hidden_at(address.ip())
                        && self.options.listen.is_none() =>
                    {
                        self.master.hidden_note(address.ip())
                    }
                    0 => format!("listening on {}", address.ip()),
                    count => format!("{count} connections lacked its secret or generation"),
                };
                return Err(self.timeout(missing, &note));
            }
            // A guest has nothing more to say, so a readable socket is a closed one.
            let watched =
                guests.values().map(|(connection, _)| PollFd::new(connection, PollFlags::IN));
            let mut watched: Vec<_> = watched.collect();
            net::poll(&mut watched, Duration::ZERO);
            if let Some((&rank, _)) =
                guests.keys().zip(&watched).find(|it| !it.1.revents().is_empty())
            {
                return Err(Error::Lost { rank, reason: "it ended during the rendezvous".into() });
            }
        }
        Ok(())
    }

    fn check_join(&self, join: &Join, taken: bool) -> Result<()> {
        if join.settings != self.settings() {
            return Err(Error::mismatch((0, self.settings()), (join.rank, &join.settings)));
        }
        if taken || !(1..self.size).contains(&join.rank) {
            let reason = format_args!("two processes claim to be rank {}", join.rank);
            return Err(Error::invalid(self.name(), reason));
        }
        Ok(())
    }

    fn join(&self) -> Result<Met> {
        let (connection, master) = self.reach_master()?;
        let route = connection.local_address().map_err(|it| Error::system(self.name(), it))?.ip();
        let doors = self.open_doors(self.master.listen_ip(route, self.options), Some(route))?;
        let patience = self.deadline.saturating_duration_since(Instant::now());
        let join =
            Join { rank: self.rank, settings: self.settings(), patience, card: doors.card.clone() };

        let give_up = &|| Instant::now() > self.deadline + REPLY_GRACE || (self.is_cancelled)();
        let stream = &mut connection.until(give_up);
        let reply =
            control::write(stream, &join).and_then(|()| control::read::<Result<Roster>>(stream));
        let roster = reply.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => self.timeout(vec![0], "it has stopped answering"),
            ErrorKind::InvalidData => Error::Lost { rank: 0, reason: error.to_string() },
            _ => {
                Error::Lost { rank: 0, reason: format!("it ended during the rendezvous: {error}") }
            }
        })??;
        self.conclude(roster, doors, [(0, connection)].into(), master.ip())
    }

    /// Tries until the deadline, since rank 0 may start late, or an earlier attempt's end late.
    fn reach_master(&self) -> Result<(Connection, SocketAddr)> {
        let mut pause = Duration::from_millis(1);
        let mut obstacle = String::from("it has not been tried");
        loop {
            let addresses = self.master.resolve_by(self.deadline)?;
            // Said now, since a master with no secret may be listening on loopback alone.
            if self.options.listen.is_none() && !addresses.iter().any(|it| it.ip().is_loopback()) {
                self.check_exposure(addresses[0].ip())?;
            }
            for address in addresses {
                match self.knock(address) {
                    Ok(connection) => return Ok((connection, address)),
                    Err(error) => match error.kind() {
                        ErrorKind::InvalidData | ErrorKind::PermissionDenied => {
                            return Err(Error::system(self.name(), error));
                        }
                        // The attempt that the deadline cut short says less than those before.
                        ErrorKind::TimedOut if pause > Duration::from_millis(1) => {}
                        _ => obstacle = error.to_string(),
                    },
                }
                if Instant::now() >= self.deadline || (self.is_cancelled)() {
                    return Err(self.timeout(vec![0], &obstacle));
                }
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(4 * TICK);
        }
    }

    fn knock(&self, address: SocketAddr) -> io::Result<Connection> {
        let limit = self.deadline.min(Instant::now() + HANDSHAKE_LIMIT);
        let give_up = &|| Instant::now() > limit || (self.is_cancelled)();
        let socket = net::connect(&address.into(), give_up)?;
        Connection::dial(socket, &self.credentials(), give_up)
    }

    fn check_exposure(&self, ip: IpAddr) -> Result<()> {
        net::check_exposure(ip, self.options.secret.is_some(), self.options.allow_no_secret)
    }

    fn open_doors(&self, ip: IpAddr, route: Option<IpAddr>) -> Result<Doors> {
        self.check_exposure(ip)?;
        let local_name = Secret::random()?.expose()[..24].to_owned();
        let open = || {
            let tcp = net::listen(&SocketAddr::new(ip, 0).into())?;
            let local = net::listen(&os::local_address(&local_name)?)?;
            let mut host = [0; 16];
            host.copy_from_slice(&Sha256::digest(os::host_identity())[..16]);
            let (ip, port) =
                (advertised_ip(ip, route, self.options), net::local_address(&tcp)?.port());
            let card = Card { host, allowance: Allowance::of_this_thread(), ip, port, local_name };
            Ok(Doors { card, tcp, local })
        };
        open().map_err(|error: io::Error| Error::system(format_args!("listening on {ip}"), error))
    }

    fn conclude(
        &self,
        Roster { job_id, cards }: Roster,
        doors: Doors,
        lines: BTreeMap<usize, Connection>,
        master_ip: IpAddr,
    ) -> Result<Met> {
        let Options { backend, ranks_per_host, .. } = *self.options;
        let node = |rank: usize| (cards[rank].host, ranks_per_host.map(|count| rank / count));
        let master = Some(self.master.to_string());
        let topology = Topology::new(self.rank, (0..cards.len()).map(node), master)?;
        if let (Backend::Shm, Some(rank)) =
            (backend, cards.iter().position(|it| it.host != cards[0].host))
        {
            let reason = format_args!("ranks 0 and {rank} are on different hosts; use auto or tcp");
            return Err(Error::invalid("the shm back end", reason));
        }
        let ips: Vec<_> = cards.iter().map(|card| card.ip.unwrap_or(master_ip)).collect();
        let address = |(rank, card): (usize, &Card)| {
            if backend == Backend::Shm || backend != Backend::Tcp && node(rank) == node(self.rank) {
                return os::local_address(&card.local_name);
            }
            Ok(SocketAddr::new(ips[rank], card.port).into())
        };
        let addresses: io::Result<Vec<_>> = cards.iter().enumerate().map(address).collect();
        let addresses = addresses.map_err(|error| Error::system(self.name(), error))?;
        let needed = |unix| addresses.iter().any(|address| address.is_unix() == unix);
        let listeners = [needed(false).then_some(doors.tcp), needed(true).then_some(doors.local)];

        let allowances = cards.iter().map(|card| card.allowance).collect();
        let listeners = listeners.into_iter().flatten().collect();
        let credentials = Credentials::of_rank(self.rank, self.options, job_id);
        Ok(Met { topology, ips, addresses, listeners, lines, credentials, allowances })
    }

    /// What the ranks must agree on, as the call that an error shows.
    fn settings(&self) -> String {
        let Options { backend, algorithm, chunk_bytes, ranks_per_host, heartbeat, .. } =
            self.options;
        let optional = |name, value: &Option<usize>| value.map(|it| format!(", {name} {it}"));
        format!(
            "connect({} ranks, back end {backend}, algorithm {algorithm}, heartbeat {heartbeat:?}{}{}{})",
            self.size,
            optional("chunk_bytes", chunk_bytes).unwrap_or_default(),
            optional("ranks_per_host", ranks_per_host).unwrap_or_default(),
            if self.options.encryption { "" } else { ", encryption off" },
        )
    }

    fn credentials(&self) -> Credentials {
        let purpose = format!("rendezvous {}", self.options.generation.unwrap_or(0));
        Credentials::of_rank(self.rank, self.options, purpose)
    }

    fn name(&self) -> String {
        format!("the rendezvous at {}", self.master)
    }

    fn timeout(&self, ranks: Vec<usize>, note: &str) -> Error {
        let operation = format!("{} ({note})", self.name());
        Error::Timeout { operation, ranks, limit: self.options.timeout }
    }
}
