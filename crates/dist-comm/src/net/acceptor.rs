use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

use super::{Connection, Credentials, HANDSHAKE_LIMIT, TICK};
use crate::os::Listener;
use crate::service::{Service, Stop};

/// Handshakes under way at once. Further connections wait in the kernel's backlog.
const MAX_HANDSHAKES: usize = 128;

/// Takes a connection that has proved the secret, and the test of when to stop waiting on it.
type Welcome = dyn Fn(Connection, &dyn Fn() -> bool) -> io::Result<()> + Send + Sync;

/// Accepts connections until it is dropped. Each is vetted on a thread of its own, so that a
/// silent stranger holds up nobody.
pub(crate) struct Acceptor {
    _service: Service,
    strangers: Arc<AtomicUsize>,
}

struct Door {
    credentials: Credentials,
    welcome: Box<Welcome>,
    handshakes: AtomicUsize,
    strangers: Arc<AtomicUsize>,
}

impl Acceptor {
    pub(crate) fn start(
        listeners: Vec<Listener>,
        credentials: Credentials,
        welcome: Box<Welcome>,
    ) -> crate::Result<Self> {
        let strangers = Arc::<AtomicUsize>::default();
        let door =
            Door { credentials, welcome, handshakes: 0.into(), strangers: strangers.clone() };
        let service = Service::start("dist-acceptor", move |stop| door.serve(&listeners, stop))?;
        Ok(Self { _service: service, strangers })
    }

    /// How many connections were turned away.
    pub(crate) fn strangers(&self) -> usize {
        self.strangers.load(Relaxed)
    }
}

impl Door {
    fn serve(&self, listeners: &[Listener], stop: &Stop) {
        thread::scope(|scope| {
            while !stop.is_requested() {
                let watched = listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
                super::poll(&mut watched.chain([stop.watched()]).collect::<Vec<_>>(), 40 * TICK);
                if self.handshakes.load(Relaxed) >= MAX_HANDSHAKES {
                    thread::sleep(TICK);
                    continue;
                }
                for listener in listeners {
                    match listener.accept() {
                        Ok((socket, _)) => {
                            self.handshakes.fetch_add(1, Relaxed);
                            let socket = Arc::new(Mutex::new(Some(socket)));
                            let vet = move || {
                                socket.lock().take().into_iter().for_each(|it| self.vet(it, stop));
                            };
                            // With no memory for a thread, hanging up would look like a death.
                            if thread::Builder::new().spawn_scoped(scope, vet.clone()).is_err() {
                                vet();
                            }
                        }
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        // Out of descriptors, most likely: the listener stays ready meanwhile.
                        Err(_) => thread::sleep(TICK),
                    }
                }
            }
        });
    }

    fn vet(&self, socket: Socket, stop: &Stop) {
        let start = Instant::now();
        let give_up = &|| stop.is_requested() || start.elapsed() > HANDSHAKE_LIMIT;
        let proved = Connection::accept(socket, &self.credentials, give_up);
        if proved.and_then(|connection| (self.welcome)(connection, give_up)).is_err() {
            self.strangers.fetch_add(1, Relaxed);
        }
        self.handshakes.fetch_sub(1, Relaxed);
    }
}
