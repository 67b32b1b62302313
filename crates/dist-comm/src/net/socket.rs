//! Bare non-blocking sockets, and how to wait for one.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket, Type};

use crate::os::Listener;

/// The longest that a waiting thread sleeps before it looks at its deadline and the job's health.
pub(crate) const TICK: Duration = Duration::from_millis(25);
/// macOS takes a `poll`'s limit as 32 bits of milliseconds, and fails at once with a longer one.
const LONGEST_POLL: Duration = Duration::from_secs(86_400);

/// When a wait for a socket ends with [`ErrorKind::TimedOut`].
#[derive(Clone, Copy)]
pub(super) enum Deadline<'a> {
    /// When this says so. It is asked at every [`TICK`].
    When(&'a dyn Fn() -> bool),
    /// When one wait has lasted this long. The thread sleeps through it, with hardly a wake-up.
    Silence(Duration),
}

impl Deadline<'_> {
    /// Sleeps until `socket` is ready for `events`.
    pub(super) fn wait(self, socket: &Socket, events: PollFlags) -> io::Result<()> {
        let mut waited = Duration::ZERO;
        loop {
            let nap = match self {
                Self::When(give_up) if !give_up() => TICK,
                Self::Silence(limit) if waited < limit => (limit / 8).max(Duration::from_millis(1)),
                _ => {
                    return Err(io::Error::new(ErrorKind::TimedOut, "there was no answer in time"));
                }
            };
            let start = Instant::now();
            if poll(&mut [PollFd::new(socket, events)], nap) {
                return Ok(());
            }
            // Time for which this process was itself stopped is not the other side's silence.
            waited += start.elapsed().min(nap);
        }
    }
}

/// A non-blocking listener.
pub(crate) fn listen(address: &SockAddr) -> io::Result<Listener> {
    Listener::new(address, Type::STREAM)
}

/// The address that a TCP socket is bound to.
pub(crate) fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| ErrorKind::AddrNotAvailable.into())
}

/// A socket that has reached `address`, for [`Connection::dial`](super::Connection::dial).
pub(crate) fn connect(address: &SockAddr, give_up: &dyn Fn() -> bool) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(address) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
            Deadline::When(give_up).wait(&socket, PollFlags::OUT)?;
            socket.take_error()?.map_or(Ok(()), Err)?;
        }
        connected => connected?,
    }
    // Dialling a local port that nobody listens on can, by chance, connect a socket to itself.
    if !address.is_unix() && socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(socket)
}

/// Sleeps until one of `watched` is ready, and says whether one is. An error is only an early return.
pub(crate) fn poll(watched: &mut [PollFd<'_>], limit: Duration) -> bool {
    let limit = limit.min(LONGEST_POLL).try_into().unwrap_or_default();
    rustix::event::poll(watched, Some(&limit)).is_ok_and(|ready| ready > 0)
}

/// The bytes that a non-blocking call moved: none if it would have blocked.
pub(super) fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}

/// A send that gives an error, not SIGPIPE, when the other side has gone.
pub(super) fn send(socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
}
