//! Connects two ranks when they first need each other, so that a job of W ranks does not open W²
//! connections.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use socket2::SockAddr;

use super::Endpoint;
use crate::net::{self, Connection, Credentials, control};
use crate::os::{self, Region};

/// Names a group: the number of each split on the way to it from the whole job.
pub(crate) type GroupPath = Vec<u64>;

/// What a connection is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    Control,
    Collectives(GroupPath),
    /// Tagged messages from the rank that dialled.
    Messages(GroupPath),
    /// Only hands over the memory of a group buffer.
    Buffer(GroupPath),
}

/// Memory that can go along with a connection.
#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) region: Arc<Region>,
    /// `None` between threads.
    file: Option<Arc<OwnedFd>>,
}

impl Shared {
    pub(crate) fn new(len: usize, between_processes: bool) -> io::Result<Self> {
        match between_processes {
            true => Self::of(os::memory_file(len)?),
            false => Ok(Self { region: Arc::new(Region::private(len)?), file: None }),
        }
    }

    fn of(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { region: Arc::new(Region::map(&file)?), file: Some(Arc::new(file)) })
    }

    pub(crate) fn file(&self) -> Option<&OwnedFd> {
        self.file.as_deref()
    }

    pub(crate) fn reserve(&self, bytes: Range<usize>) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| os::reserve(file, bytes))
    }
}

/// What a dial gives each of its two ranks.
pub(crate) struct Contact {
    pub(crate) endpoint: Endpoint,
    pub(crate) shared: Option<Shared>,
}

/// The first message of a connection.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    from: usize,
    lane: Lane,
    brings_memory: bool,
}

/// Connections that other ranks have dialled, until a group claims them.
#[derive(Default)]
pub(crate) struct Arrivals {
    unclaimed: Mutex<HashMap<(Lane, usize), Contact>>,
    changed: Condvar,
}

impl Arrivals {
    /// The accepting side of [`Directory::dial`], after the handshake.
    pub(super) fn admit(
        &self,
        connection: Connection,
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<()> {
        let Introduction { from, lane, brings_memory } =
            control::read(&mut connection.until(give_up))?;
        let file = if brings_memory { connection.receive_file(give_up)? } else { None };
        // With no room to map it, as under `ulimit -v`, both sides do without.
        let shared = file.and_then(|file| Shared::of(file).ok());
        // Under the lock, so that neither side can act on the connection before the other has it.
        let mut unclaimed = self.unclaimed.lock();
        connection.until(give_up).write_all(&[shared.is_some().into()])?;
        unclaimed.insert((lane, from), Contact { endpoint: Endpoint::Socket(connection), shared });
        self.changed.notify_all();
        Ok(())
    }
}

/// How the ranks of a job reach each other.
pub(super) enum Routes {
    /// Weak, so that the connections that a rank never claimed close when it leaves.
    Threads(Arc<[Weak<Arrivals>]>),
    Sockets {
        addresses: Vec<SockAddr>,
        credentials: Credentials,
    },
}

pub(crate) struct Directory {
    pub(super) rank: usize,
    pub(super) routes: Routes,
    pub(super) arrivals: Arc<Arrivals>,
}

impl Directory {
    pub(super) fn size(&self) -> usize {
        match &self.routes {
            Routes::Threads(ranks) => ranks.len(),
            Routes::Sockets { addresses, .. } => addresses.len(),
        }
    }

    /// The address of `rank`, unless it is a thread that needs none.
    pub(super) fn address(&self, rank: usize) -> Option<&SockAddr> {
        match &self.routes {
            Routes::Sockets { addresses, .. } if rank != self.rank => Some(&addresses[rank]),
            _ => None,
        }
    }

    /// Returns once `rank` can claim the other end. Its own thread need not be doing anything.
    pub(super) fn dial(
        &self,
        rank: usize,
        lane: Lane,
        shared: Option<&Shared>,
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<Contact> {
        let arrivals = match &self.routes {
            Routes::Threads(ranks) => ranks[rank].upgrade().ok_or(ErrorKind::ConnectionRefused)?,
            Routes::Sockets { .. } if rank == self.rank => self.arrivals.clone(),
            Routes::Sockets { addresses, credentials } => {
                let socket = net::connect(&addresses[rank], give_up)?;
                let connection = Connection::dial(socket, credentials, give_up)?;
                let stream = &mut connection.until(give_up);
                let file = shared.and_then(|shared| shared.file.as_ref());
                let brings_memory = file.is_some();
                control::write(stream, &Introduction { from: self.rank, lane, brings_memory })?;
                file.map_or(Ok(()), |file| connection.send_file(file.as_fd()))?;
                let mut has_mapped = [0];
                stream.read_exact(&mut has_mapped)?;
                let shared = shared.filter(|_| has_mapped == [1]).cloned();
                return Ok(Contact { endpoint: Endpoint::Socket(connection), shared });
            }
        };
        let [near, far] = Endpoint::pair(matches!(self.routes, Routes::Threads(_)))?;
        let contact = Contact { endpoint: far, shared: shared.cloned() };
        arrivals.unclaimed.lock().insert((lane, self.rank), contact);
        arrivals.changed.notify_all();
        Ok(Contact { endpoint: near, shared: shared.cloned() })
    }

    /// The connection that `rank` has dialled, if it arrives within `limit`.
    pub(crate) fn take(&self, rank: usize, lane: Lane, limit: Duration) -> Option<Contact> {
        let (key, mut unclaimed) = ((lane, rank), self.arrivals.unclaimed.lock());
        if !limit.is_zero() {
            self.arrivals.changed.wait_while_for(
                &mut unclaimed,
                |it| !it.contains_key(&key),
                limit,
            );
        }
        unclaimed.remove(&key)
    }

    pub(super) fn take_all(&self, lane: Lane) -> Vec<(usize, Contact)> {
        let mut unclaimed = self.arrivals.unclaimed.lock();
        unclaimed.extract_if(|key, _| key.0 == lane).map(|((_, rank), it)| (rank, it)).collect()
    }
}
