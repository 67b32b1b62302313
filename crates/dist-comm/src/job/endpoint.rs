//! One end of a connection between two ranks, and how a thread sleeps until one is ready.
//!
//! Between processes it is a socket. Threads move their data through memory and need only to wake
//! each other, which takes no file descriptor: 64 of them would otherwise hold over 4,000.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use crate::net::{self, Connection};

pub(crate) enum Endpoint {
    Socket(Connection),
    Thread { own: Arc<Mutex<Waker>>, other: Peer },
}

/// The other thread, which hears when this is dropped.
pub(crate) struct Peer(Arc<Mutex<Waker>>);

/// What one of two threads has heard from the other.
#[derive(Default)]
pub(crate) struct Waker {
    woken: bool,
    closed: bool,
    sleeper: Option<Thread>,
}

impl Endpoint {
    /// Both ends of a connection within this process. Only that between `threads` carries no data.
    pub(crate) fn pair(threads: bool) -> io::Result<[Self; 2]> {
        if threads {
            let [first, second] = [Arc::<Mutex<Waker>>::default(), Arc::default()];
            let near = Self::Thread { own: first.clone(), other: Peer(second.clone()) };
            return Ok([near, Self::Thread { own: second, other: Peer(first) }]);
        }
        Ok(Connection::pair()?.map(Self::Socket))
    }

    pub(crate) fn connection(&self) -> io::Result<&Connection> {
        match self {
            Self::Socket(connection) => Ok(connection),
            Self::Thread { .. } => Err(ErrorKind::Unsupported.into()),
        }
    }

    /// Makes the other end ready to read.
    pub(crate) fn wake(&self) {
        match self {
            // A full socket will wake its reader anyway, and a closed one has none.
            Self::Socket(connection) => _ = connection.write(&[], &[0]),
            Self::Thread { other, .. } => other.tell(|waker| waker.woken = true),
        }
    }

    /// Takes what [`Self::wake`] sent, and says whether the other end has closed.
    pub(crate) fn clear_wake_ups(&self) -> bool {
        match self {
            Self::Socket(connection) => connection.read(&mut [0; 64]).is_err(),
            Self::Thread { own, .. } => {
                let mut own = own.lock();
                own.woken = false;
                own.closed
            }
        }
    }

    /// Sleeps until one of `watched` is ready or `limit` has passed, and says which are ready. They
    /// are all of one kind, as a job's endpoints are.
    pub(crate) fn wait(watched: &[(Arc<Self>, PollFlags)], limit: Duration) -> Vec<bool> {
        let polled = watched.iter().map(|(it, events)| Ok(PollFd::new(it.connection()?, *events)));
        if let Ok(mut polled) = polled.collect::<io::Result<Vec<_>>>() {
            net::poll(&mut polled, limit);
            return polled.iter().map(|it| !it.revents().is_empty()).collect();
        }
        if !watched.iter().any(|(endpoint, _)| endpoint.set_sleeper(Some(thread::current()))) {
            thread::park_timeout(limit);
        }
        watched.iter().map(|(endpoint, _)| endpoint.set_sleeper(None)).collect()
    }

    /// Says whether this end is ready already.
    fn set_sleeper(&self, sleeper: Option<Thread>) -> bool {
        let Self::Thread { own, .. } = self else { return false };
        let mut own = own.lock();
        own.sleeper = sleeper;
        own.woken || own.closed
    }
}

impl Peer {
    fn tell(&self, news: impl FnOnce(&mut Waker)) {
        let mut waker = self.0.lock();
        news(&mut waker);
        let sleeper = waker.sleeper.take();
        drop(waker);
        sleeper.iter().for_each(Thread::unpark);
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.tell(|waker| waker.closed = true);
    }
}
