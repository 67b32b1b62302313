//! Connections between launchers. Threads do the blocking, so a cut link holds up nothing else.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use socket2::Socket;

use super::events::Event;
use super::protocol::Message;
use super::{
    Acceptor, Connection, Credentials, HANDSHAKE_LIMIT, Hosts, LOOKUP_PAUSE, connect, control,
};
use crate::Secret;

/// Keeps a launcher from being taken for a rank, or the other way round.
const PURPOSE: &str = "launcher 1";
const RETRY: Duration = Duration::from_millis(100);
/// How long a closing link has to deliver its last messages.
const FAREWELL: Duration = Duration::from_secs(1);

/// What every link of a launcher needs.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) secret: Option<Secret>,
    pub(super) encryption: bool,
    pub(super) heartbeat_limit: Duration,
    pub(super) events: Sender<Event>,
}

impl Settings {
    fn credentials(&self) -> Credentials {
        Credentials::new(self.secret.clone(), PURPOSE.into(), self.encryption)
    }
}

/// An authenticated connection. Its events carry its `id`.
pub(super) struct Link {
    pub(super) id: u64,
    /// The two ends of the connection.
    pub(super) local: SocketAddr,
    pub(super) remote: SocketAddr,
    outbox: Option<Sender<Message>>,
    /// Disconnects when the reader has seen the end.
    reading: Receiver<()>,
    connection: Arc<Connection>,
}

impl Link {
    /// A failure shows as [`Event::Closed`].
    pub(super) fn send(&self, message: Message) {
        self.outbox.iter().for_each(|outbox| _ = outbox.send(message.clone()));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.outbox = None;
        _ = self.reading.recv_timeout(FAREWELL);
        self.connection.shut_down(Shutdown::Both);
    }
}

/// Accepts launchers until the result is dropped.
pub(super) fn accept(listener: Socket, settings: Settings) -> crate::Result<Acceptor> {
    let credentials = settings.credentials();
    let next_id = AtomicU64::new(0);
    let welcome = move |connection: Connection, _: &dyn Fn() -> bool| {
        let id = next_id.fetch_add(1, Relaxed);
        let settings = settings.clone();
        thread::Builder::new().spawn(move || serve(id, connection, &settings)).map(drop)
    };
    Acceptor::start(vec![listener], credentials, Box::new(welcome))
}

/// Keeps trying in the background. The result is [`Event::Connected`] or [`Event::Closed`].
pub(super) fn dial(
    hosts: Hosts,
    addresses: Vec<SocketAddr>,
    start: Instant,
    settings: Settings,
) -> io::Result<()> {
    let dialling = move || {
        let served = reach_leader(&hosts, addresses, start, &settings)
            .and_then(|connection| serve(0, connection, &settings));
        if let Err(error) = served {
            _ = settings.events.send(Event::Closed(0, error.to_string()));
        }
    };
    thread::Builder::new().spawn(dialling).map(drop)
}

fn reach_leader(
    hosts: &Hosts,
    mut addresses: Vec<SocketAddr>,
    start: Instant,
    settings: &Settings,
) -> io::Result<Connection> {
    let limit = hosts.join_timeout;
    let mut looked_up = Instant::now();
    for attempt in 0.. {
        // A pod that is started again gets another address.
        if looked_up.elapsed() >= LOOKUP_PAUSE {
            addresses = hosts.resolve().unwrap_or(addresses);
            looked_up = Instant::now();
        }
        let address = addresses[attempt % addresses.len()];
        let patience = limit.saturating_sub(start.elapsed()).clamp(RETRY, HANDSHAKE_LIMIT);
        let dialled = Instant::now();
        match connect(&address.into(), &|| dialled.elapsed() > patience) {
            Ok(socket) => {
                let answered = Instant::now();
                let give_up = &|| answered.elapsed() > HANDSHAKE_LIMIT;
                return Connection::dial(socket, &settings.credentials(), give_up);
            }
            Err(_) if start.elapsed() < limit => thread::sleep(RETRY),
            Err(error) => return Err(io::Error::other(format!("no answer in {limit:?}: {error}"))),
        }
    }
    Err(ErrorKind::AddrNotAvailable.into())
}

/// Announces the link, and reads from it until it ends.
fn serve(id: u64, connection: Connection, settings: &Settings) -> io::Result<()> {
    let limit = settings.heartbeat_limit;
    let connection = Arc::new(connection);
    let (outbox, messages) = unbounded();
    let (_reading, reading) = bounded(0);
    let link = Link {
        id,
        local: connection.local_address()?,
        remote: connection.remote_address()?,
        outbox: Some(outbox),
        reading,
        connection: connection.clone(),
    };
    let writing = connection.clone();
    thread::Builder::new().spawn(move || write_all(&writing, &messages, limit))?;
    _ = settings.events.send(Event::Connected(link));

    let error = loop {
        match control::read(&mut connection.until_silent_for(limit)) {
            Ok(Message::Heartbeat) => {}
            Ok(message) => _ = settings.events.send(Event::Received(id, message)),
            Err(error) => break error,
        }
    };
    let reason = match error.kind() {
        ErrorKind::TimedOut => {
            format!(
                "its launcher sent no heartbeat for {limit:?}: it is stopped or its link is cut"
            )
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "its launcher has ended".into(),
        _ => error.to_string(),
    };
    connection.shut_down(Shutdown::Both);
    _ = settings.events.send(Event::Closed(id, reason));
    Ok(())
}

fn write_all(connection: &Connection, messages: &Receiver<Message>, limit: Duration) {
    // Often enough for the other side, even if it was given a shorter limit.
    let interval = (limit / 5).min(Duration::from_secs(1));
    loop {
        let message = match messages.recv_timeout(interval) {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => Message::Heartbeat,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        if control::write(&mut connection.until_silent_for(limit), &message).is_err() {
            break;
        }
    }
    connection.shut_down(Shutdown::Write);
}
