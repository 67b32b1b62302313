//! Connections between launchers. Threads do the blocking, so a cut link holds up nothing else.
//!
//! A launcher that gives a link up resets it. So the orderly end of a link that was in use, or of
//! its lifeline, means that the other launcher has exited while it still counted on this one.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

use super::events::Event;
use super::lifeline::{Lifeline, Lifelines};
use super::node::{Ends, LinkId};
use super::protocol::Message;
use super::{Acceptor, Connection, Credentials, HANDSHAKE_LIMIT, Listener, connect, control};
use crate::Secret;

/// Keeps a launcher from being taken for a rank, or the other way round.
const PURPOSE: &str = "launcher 2";
/// The kernel's own retries grow far apart, and a link that is mended should be noticed soon.
const CONNECT_LIMIT: Duration = Duration::from_millis(1500);
/// How long an exiting launcher has to deliver its last messages.
const FAREWELL: Duration = Duration::from_secs(1);
/// How long a launcher that is being killed may take to close its listener after its links.
const PROBE_LIMIT: Duration = Duration::from_millis(100);

/// What every link of a launcher needs.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) secret: Option<Secret>,
    pub(super) encryption: bool,
    pub(super) heartbeat_limit: Duration,
    pub(super) events: Sender<Event>,
    pub(super) next_id: Arc<AtomicU64>,
    pub(super) lifelines: Lifelines,
}

impl Settings {
    fn credentials(&self) -> Credentials {
        Credentials::new(self.secret.clone(), PURPOSE.into(), self.encryption)
    }
}

/// What the launcher that has dialled says first. A link and its lifeline have the same token.
#[derive(Serialize, Deserialize)]
pub(super) enum Opening {
    Link(u64),
    Lifeline(u64),
}

/// An authenticated connection. Its events carry its `id`. Dropping it closes it, once what was
/// sent has gone out.
pub(super) struct Link {
    pub(super) id: LinkId,
    pub(super) ends: Ends,
    outbox: Sender<Message>,
    /// Disconnects when the reader has seen the end.
    reading: Receiver<()>,
    lifeline: Lifeline,
    has_lifeline: bool,
}

impl Link {
    /// A failure shows as [`Event::Closed`].
    pub(super) fn send(&self, message: Message) {
        _ = self.outbox.send(message);
    }

    /// Gives a link that was dialled its lifeline, in the background, unless it has one.
    pub(super) fn secure(&mut self, settings: &Settings) {
        if std::mem::replace(&mut self.has_lifeline, true) {
            return;
        }
        let address = self.ends.remote;
        let token = self.lifeline.token;
        let settings = settings.clone();
        // Without one, the link's own end is all that there is to go by.
        _ = thread::Builder::new().spawn(move || {
            let opened = open(address, &Opening::Lifeline(token), &settings);
            opened.map(|connection| settings.lifelines.attach(token, connection))
        });
    }

    /// After the link has been reset, whether the other launcher has exited without giving it up.
    pub(super) fn has_lost_its_lifeline(&self) -> bool {
        self.lifeline.has_ended(PROBE_LIMIT)
    }
}

/// Tells the other ends that this launcher exits, and gives them a moment to read all it has sent.
pub(super) fn leave(links: impl Iterator<Item = Link>) {
    let deadline = Instant::now() + FAREWELL;
    let readers = links.inspect(|link| link.send(Message::Leave)).map(|link| link.reading);
    for reading in Vec::from_iter(readers) {
        _ = reading.recv_deadline(deadline);
    }
}

/// Accepts launchers until the result is dropped.
pub(super) fn accept(listener: Listener, settings: Settings) -> crate::Result<Acceptor> {
    let credentials = settings.credentials();
    let welcome = move |connection: Connection, give_up: &dyn Fn() -> bool| {
        let settings = settings.clone();
        match control::read(&mut connection.until(give_up))? {
            Opening::Lifeline(token) => settings.lifelines.attach(token, connection),
            Opening::Link(token) => {
                thread::Builder::new().spawn(move || serve(connection, token, None, &settings))?;
            }
        }
        Ok(())
    };
    Acceptor::start(vec![listener], credentials, Box::new(welcome))
}

/// Tries once, in the background. The result is [`Event::Connected`] or [`Event::Unreachable`].
pub(super) fn dial(address: SocketAddr, settings: &Settings) {
    let dialling = {
        let settings = settings.clone();
        move || {
            let token = getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
            let served = token.and_then(|token| {
                let connection = open(address, &Opening::Link(token), &settings)?;
                serve(connection, token, Some(address), &settings)
            });
            if let Err(error) = served {
                _ = settings.events.send(Event::Unreachable(address, error));
            }
        }
    };
    if let Err(error) = thread::Builder::new().spawn(dialling) {
        _ = settings.events.send(Event::Unreachable(address, error));
    }
}

fn open(address: SocketAddr, opening: &Opening, settings: &Settings) -> io::Result<Connection> {
    let start = Instant::now();
    let socket = connect(&address.into(), &|| start.elapsed() > CONNECT_LIMIT)?;
    let give_up = &|| start.elapsed() > HANDSHAKE_LIMIT;
    let connection = Connection::dial(socket, &settings.credentials(), give_up)?;
    control::write(&mut connection.until(give_up), opening)?;
    Ok(connection)
}

/// Whether nothing listens at `address` any more. A proxy between two living launchers may end their
/// link in an orderly way, so that alone does not show that one has exited.
pub(super) fn is_deserted(address: SocketAddr) -> bool {
    let start = Instant::now();
    let is_late = &|| start.elapsed() > PROBE_LIMIT;
    while !is_late() {
        match connect(&address.into(), is_late) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return true,
            _ => thread::sleep(PROBE_LIMIT / 20),
        }
    }
    false
}

/// Announces the link, and reads from it until it ends.
fn serve(
    connection: Connection,
    token: u64,
    dialled: Option<SocketAddr>,
    settings: &Settings,
) -> io::Result<()> {
    let limit = settings.heartbeat_limit;
    let id = settings.next_id.fetch_add(1, SeqCst);
    let canonical =
        |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let ends = Ends {
        local: canonical(connection.local_address()?),
        remote: dialled.map_or_else(|| connection.remote_address().map(canonical), Ok)?,
        was_dialled: dialled.is_some(),
    };
    let connection = Arc::new(connection);
    let is_given_up = Arc::<AtomicBool>::default();
    let (outbox, messages) = unbounded();
    let (_reading, reading) = bounded(0);
    let write = {
        let connection = connection.clone();
        let is_given_up = is_given_up.clone();
        move || {
            if write_all(&connection, &messages, limit).is_err() {
                connection.reset_when_dropped();
            } else if !is_given_up.load(SeqCst) {
                connection.shut_down(Shutdown::Write);
            }
        }
    };
    thread::Builder::new().spawn(write)?;
    let lifeline = settings.lifelines.expect(token);
    let link = Link { id, ends, outbox, reading, lifeline, has_lifeline: false };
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
        ErrorKind::UnexpectedEof => "its launcher has ended".into(),
        ErrorKind::ConnectionReset => "its launcher has ended, or has given the link up".into(),
        _ => error.to_string(),
    };
    let kind = error.kind();
    if kind != ErrorKind::UnexpectedEof {
        connection.reset_when_dropped();
        is_given_up.store(true, SeqCst);
    }
    _ = settings.events.send(Event::Closed { id, reason, kind });
    Ok(())
}

/// Writes until the link is dropped.
fn write_all(
    connection: &Connection,
    messages: &Receiver<Message>,
    limit: Duration,
) -> io::Result<()> {
    // Often enough for the other side, even if it was given a shorter limit.
    let interval = (limit / 5).min(Duration::from_secs(1));
    loop {
        let message = match messages.recv_timeout(interval) {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => Message::Heartbeat,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        control::write(&mut connection.until_silent_for(limit), &message)?;
    }
}
