//! Connections between launchers. Threads do the blocking, so a cut link holds up nothing else.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use socket2::Socket;

use super::events::Event;
use super::protocol::Message;
use super::{Acceptor, HANDSHAKE_LIMIT, Hosts, LOOKUP_PAUSE, control, handshake};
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
    pub(super) heartbeat_limit: Duration,
    pub(super) events: Sender<Event>,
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
    stream: TcpStream,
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
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Accepts launchers until the result is dropped.
pub(super) fn accept(listener: Socket, settings: Settings) -> crate::Result<Acceptor> {
    let (secret, next_id) = (settings.secret.clone(), AtomicU64::new(0));
    let welcome = move |socket: Socket, _: &dyn Fn() -> bool| {
        let (id, settings) = (next_id.fetch_add(1, Relaxed), settings.clone());
        socket.set_nonblocking(false)?;
        thread::Builder::new().spawn(move || serve(id, socket.into(), &settings)).map(drop)
    };
    Acceptor::start(vec![listener], secret, PURPOSE.into(), Box::new(welcome))
}

/// Keeps trying in the background. The result is [`Event::Connected`] or [`Event::Closed`].
pub(super) fn dial(
    hosts: Hosts,
    addresses: Vec<SocketAddr>,
    start: Instant,
    settings: Settings,
) -> io::Result<()> {
    let dialling = move || {
        let served = connect(&hosts, addresses, start, &settings)
            .and_then(|stream| serve(0, stream, &settings));
        if let Err(error) = served {
            _ = settings.events.send(Event::Closed(0, error.to_string()));
        }
    };
    thread::Builder::new().spawn(dialling).map(drop)
}

fn connect(
    hosts: &Hosts,
    mut addresses: Vec<SocketAddr>,
    start: Instant,
    settings: &Settings,
) -> io::Result<TcpStream> {
    let limit = hosts.join_timeout;
    let mut looked_up = Instant::now();
    for attempt in 0.. {
        // A pod that is started again gets another address.
        if looked_up.elapsed() >= LOOKUP_PAUSE {
            addresses = hosts.resolve().unwrap_or(addresses);
            looked_up = Instant::now();
        }
        let address = &addresses[attempt % addresses.len()];
        let patience = limit.saturating_sub(start.elapsed()).clamp(RETRY, HANDSHAKE_LIMIT);
        match TcpStream::connect_timeout(address, patience) {
            // With no listener, a connection to a local ephemeral port can meet itself.
            Ok(stream) if stream.local_addr().ok() == stream.peer_addr().ok() => {}
            Ok(mut stream) => {
                limit_waits(&stream, HANDSHAKE_LIMIT)?;
                handshake::dial_side(&mut stream, settings.secret.as_ref(), PURPOSE)?;
                return Ok(stream);
            }
            Err(_) if start.elapsed() < limit => thread::sleep(RETRY),
            Err(error) => return Err(io::Error::other(format!("no answer in {limit:?}: {error}"))),
        }
    }
    Err(ErrorKind::AddrNotAvailable.into())
}

/// Announces the link, and reads from it until it ends.
fn serve(id: u64, mut stream: TcpStream, settings: &Settings) -> io::Result<()> {
    let limit = settings.heartbeat_limit;
    limit_waits(&stream, limit)?;
    stream.set_nodelay(true)?;
    let ((outbox, messages), (_reading, reading)) = (unbounded(), bounded(0));
    let (local, remote, writing) = (stream.local_addr()?, stream.peer_addr()?, stream.try_clone()?);
    let link =
        Link { id, local, remote, outbox: Some(outbox), reading, stream: stream.try_clone()? };
    // Often enough for the other side, even if it was given a shorter limit.
    let interval = (limit / 5).min(Duration::from_secs(1));
    thread::Builder::new().spawn(move || write_all(writing, &messages, interval))?;
    _ = settings.events.send(Event::Connected(link));

    let error = loop {
        match control::read(&mut stream) {
            Ok(Message::Heartbeat) => {}
            Ok(message) => _ = settings.events.send(Event::Received(id, message)),
            Err(error) => break error,
        }
    };
    let reason = match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!(
                "its launcher sent no heartbeat for {limit:?}: it is stopped or its link is cut"
            )
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "its launcher has ended".into(),
        _ => error.to_string(),
    };
    _ = stream.shutdown(Shutdown::Both);
    _ = settings.events.send(Event::Closed(id, reason));
    Ok(())
}

fn write_all(mut stream: TcpStream, messages: &Receiver<Message>, interval: Duration) {
    loop {
        let message = match messages.recv_timeout(interval) {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => Message::Heartbeat,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        if control::write(&mut stream, &message).is_err() {
            break;
        }
    }
    _ = stream.shutdown(Shutdown::Write);
}

fn limit_waits(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(limit))?;
    stream.set_write_timeout(Some(limit))
}
