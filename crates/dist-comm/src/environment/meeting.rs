//! Turns what the launcher said into an address and a secret for the rendezvous.
//!
//! `torchrun`, `mpirun` and `srun` give neither a free port nor a secret. When the whole job is on
//! one host, rank 0 makes both and posts them on a Unix socket named after the job, where only
//! processes of the same user are answered or believed.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

use super::report::hashed_address;
use super::{Environment, Master};
use crate::Secret;
use crate::os::{self, Bell, Listener};

const RETRY: Duration = Duration::from_millis(10);
/// How long one exchange with a process on this host may take.
const EXCHANGE: Duration = Duration::from_secs(2);
const MAX_NOTICE_BYTES: u64 = 256;

/// Where rank 0 listens and the others connect. Keep it until the rendezvous is over.
pub(crate) struct Meeting {
    /// A name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) secret: Option<String>,
    _board: Option<Board>,
}

// Written out to keep the secret out of logs.
impl std::fmt::Debug for Meeting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Meeting({}, {})", self.host, self.port)
    }
}

impl Environment {
    pub(crate) fn meet(&self, deadline: Instant) -> io::Result<Meeting> {
        let job = match &self.master {
            Master::Unknown(error) => return Err(io::Error::other(error.clone())),
            Master::Address { host, port } => {
                let (host, secret) = (host.clone(), self.secret.clone());
                return Ok(Meeting { host, port: *port, secret, _board: None });
            }
            Master::Posted { job } => job,
        };
        let address = hashed_address(&format!("{}/{job}", geteuid().as_raw()))?;
        let (port, secret, board) = if self.rank == 0 {
            let (reservation, port) = reserve_port(Ipv4Addr::LOCALHOST.into())?;
            let secret = fresh_token()?;
            let board = Board::post(&address, format!("{port} {secret}"), reservation)?;
            (port, secret, Some(board))
        } else {
            let (port, secret) = await_notice(&address, self.rank, deadline)?;
            (port, secret, None)
        };
        let secret = Some(self.secret.clone().unwrap_or(secret));
        Ok(Meeting { host: Ipv4Addr::LOCALHOST.to_string(), port, secret, _board: board })
    }
}

/// 256 random bits as text.
pub(crate) fn fresh_token() -> io::Result<String> {
    Ok(Secret::random().map_err(io::Error::other)?.expose().into())
}

/// Picks a free port and holds it without listening. The kernel hands it to nobody else, yet a
/// listener that asks for it with `SO_REUSEADDR` gets it: there is no moment at which it is free.
///
/// macOS would refuse that listener. There the port is only picked, and no socket is returned.
pub(crate) fn reserve_port(ip: IpAddr) -> io::Result<(Option<Socket>, u16)> {
    let address = std::net::SocketAddr::new(ip, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok(((!os::is_portable()).then_some(socket), bound.port()))
}

/// Rank 0's thread that answers the others, until it is dropped.
struct Board {
    stop: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
    _reservation: Option<Socket>,
}

impl Board {
    fn post(address: &SockAddr, notice: String, reservation: Option<Socket>) -> io::Result<Self> {
        let listener = Listener::new(address, Type::STREAM).map_err(|error| {
            let hint = "is another rank 0 of this job running?";
            io::Error::new(error.kind(), format!("cannot post rank 0's port ({hint}): {error}"))
        })?;
        let stop = Arc::new(Bell::new()?);
        let bell = Arc::clone(&stop);
        let thread = thread::Builder::new().name("distkit-board".into()).spawn(move || {
            let mut answered = HashSet::new();
            while bell.wait_for(&listener) {
                match listener.accept() {
                    // A rank that gets no answer asks again.
                    Ok((stream, _)) => _ = answer(stream, &notice, &mut answered),
                    Err(_) => thread::sleep(RETRY),
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread), _reservation: reservation })
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.stop.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// A rank that asks twice is already making its next group, and must wait for the next board.
fn answer(mut stream: Socket, notice: &str, answered: &mut HashSet<u64>) -> io::Result<()> {
    // On macOS it is non-blocking, as its listener is.
    stream.set_nonblocking(false)?;
    trust(&stream)?;
    let mut rank = [0; 8];
    stream.read_exact(&mut rank)?;
    if answered.insert(u64::from_le_bytes(rank)) {
        stream.write_all(notice.as_bytes())?;
    }
    Ok(())
}

fn await_notice(address: &SockAddr, rank: usize, deadline: Instant) -> io::Result<(u16, String)> {
    loop {
        match ask(address, rank, deadline) {
            Ok(notice) => return Ok(notice),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            Err(_) if Instant::now() < deadline => thread::sleep(RETRY),
            Err(_) => {
                let message = format!(
                    "rank {rank} timed out waiting for rank 0 to start on this host; if they are \
                     in containers with separate networks, set MASTER_ADDR for mpirun or srun"
                );
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            }
        }
    }
}

fn ask(address: &SockAddr, rank: usize, deadline: Instant) -> io::Result<(u16, String)> {
    let mut stream = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    stream.connect(address)?;
    trust(&stream)?;
    // Giving up early would lose the one answer that this rank gets.
    let patience = deadline.saturating_duration_since(Instant::now());
    stream.set_read_timeout(Some(patience.max(RETRY)))?;
    stream.write_all(&(rank as u64).to_le_bytes())?;
    let mut notice = String::new();
    stream.take(MAX_NOTICE_BYTES).read_to_string(&mut notice)?;
    let (port, secret) = notice.split_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok((port.parse().map_err(io::Error::other)?, secret.into()))
}

fn trust(stream: &Socket) -> io::Result<()> {
    let user = os::peer_user(stream.as_fd())?;
    if user != geteuid().as_raw() {
        let message = format!("user {user} holds the socket where this job meets");
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    stream.set_read_timeout(Some(EXCHANGE))?;
    stream.set_write_timeout(Some(EXCHANGE))
}
