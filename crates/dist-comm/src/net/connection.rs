//! The one owner of a socket between two processes.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::Mutex;
use rustix::event::PollFlags;
use socket2::{Domain, Socket, Type};

use super::socket::{self, Deadline};
use super::tls::Session;
use crate::os;

/// macOS refuses a write of 2 GiB, where Linux takes its start. No socket has room for this much.
const MAX_BODY_BYTES: usize = 1 << 30;

/// A stream of bytes each way, whose other end has proved the job's secret. Between hosts it is
/// encrypted. [`Self::dial`] and [`Self::accept`] make one.
///
/// Reads and writes never block, and one thread may read while another writes. To wait, use
/// [`Self::until`], or `poll` the connection after a call that moved less than it was asked to.
pub(crate) struct Connection {
    socket: Socket,
    session: Option<Box<Mutex<Session>>>,
}

impl Connection {
    /// A connection on which nothing has been proved yet.
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        socket.set_nonblocking(true)?;
        Ok(Self { socket, session: None })
    }

    /// Both ends of a connection within this process, which has nothing to prove.
    pub(crate) fn pair() -> io::Result<[Self; 2]> {
        let sockets = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let sockets = <[Socket; 2]>::from(sockets);
        sockets.iter().try_for_each(|socket| socket.set_nonblocking(true))?;
        Ok(sockets.map(|socket| Self { socket, session: None }))
    }

    /// Encrypts all that follows, and returns a value that only the two ends of `session` know.
    pub(super) fn encrypt(
        &mut self,
        mut session: Session,
        deadline: Deadline<'_>,
    ) -> io::Result<[u8; 32]> {
        let binding = session.establish(&self.socket, deadline)?;
        self.session = Some(Box::new(Mutex::new(session)));
        Ok(binding)
    }

    /// Fills the start of `into`, and returns how much. The end of the stream is an error, and
    /// data that was changed in transit is one of the kind [`ErrorKind::InvalidData`].
    #[inline]
    pub(crate) fn read(&self, into: &mut [u8]) -> io::Result<usize> {
        match &self.session {
            Some(session) => session.lock().read(&self.socket, into),
            None => socket::moved((&self.socket).read(into)),
        }
    }

    /// Writes the start of `head` followed by `body`, and returns how much the kernel now has, so
    /// nothing is left to flush. The next call must go on with the bytes that come after those,
    /// since some of them may be encrypted already.
    #[inline]
    pub(crate) fn write(&self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let parts = [IoSlice::new(head), IoSlice::new(&body[..body.len().min(MAX_BODY_BYTES)])];
        match &self.session {
            Some(session) => session.lock().write(&self.socket, &parts),
            None => socket::moved(socket::send(&self.socket, &parts)),
        }
    }

    /// Whether bytes have left the socket and are still unread, which `poll` cannot see. Only the
    /// handshake and a read that filled its buffer leave any.
    pub(crate) fn holds_unread_bytes(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.lock().holds_unread_bytes())
    }

    /// Whether the connection stands, and has bytes that the other host has not acknowledged.
    pub(crate) fn is_delivering(&self) -> bool {
        os::has_unacknowledged_bytes(&self.socket) && self.socket.peer_addr().is_ok()
    }

    /// Hands `file` to the other end of a Unix socket.
    pub(crate) fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        os::send_file(&self.socket, file)
    }

    /// Waits for what [`Self::send_file`] sent. It is `None` if this process could not take it.
    pub(crate) fn receive_file(&self, give_up: &dyn Fn() -> bool) -> io::Result<Option<OwnedFd>> {
        self.wait(PollFlags::IN, Deadline::When(give_up))?;
        Ok(os::receive_file(&self.socket).ok())
    }

    /// Ends one direction or both, and wakes the threads that wait on them.
    pub(crate) fn shut_down(&self, how: Shutdown) {
        // It fails only if the connection has ended already.
        _ = self.socket.shutdown(how);
    }

    /// Makes the other end see a reset when this one is dropped, and not the end of the stream.
    #[cfg(feature = "launch")]
    pub(crate) fn reset_when_dropped(&self) {
        // It fails only if the connection has ended already.
        _ = self.socket.set_linger(Some(std::time::Duration::ZERO));
    }

    /// This end of a TCP connection.
    pub(crate) fn local_address(&self) -> io::Result<SocketAddr> {
        socket::local_address(&self.socket)
    }

    /// The other end of a TCP connection.
    pub(crate) fn remote_address(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()?.as_socket().ok_or_else(|| ErrorKind::AddrNotAvailable.into())
    }

    pub(super) fn is_unix(&self) -> io::Result<bool> {
        Ok(self.socket.local_addr()?.is_unix())
    }

    pub(super) fn wait(&self, events: PollFlags, deadline: Deadline<'_>) -> io::Result<()> {
        deadline.wait(&self.socket, events)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
