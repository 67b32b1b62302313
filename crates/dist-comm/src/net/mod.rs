//! Sockets for control traffic: deadlines, the handshake, and framed messages.

mod acceptor;
pub(crate) mod control;
pub(crate) mod handshake;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket, Type};

pub(crate) use self::acceptor::Acceptor;
use crate::{Error, Result};

/// The longest that a waiting thread sleeps before it looks at its deadline and the job's health.
pub(crate) const TICK: Duration = Duration::from_millis(25);
/// How long a handshake may take.
pub(crate) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// Refuses to listen beyond loopback with neither a secret nor the explicit opt-out.
pub(crate) fn check_exposure(ip: IpAddr, has_secret: bool, opted_out: bool) -> Result<()> {
    if ip.to_canonical().is_loopback() || has_secret || opted_out {
        return Ok(());
    }
    let reason = "beyond loopback a job needs a secret: set DISTKIT_SECRET to the same text on \
                  every host, or DISTKIT_ALLOW_NO_SECRET=1 to let anyone who can connect join";
    Err(Error::invalid(format_args!("listening on {ip}"), reason))
}

/// A non-blocking listener.
pub(crate) fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if !address.is_unix() {
        socket.set_reuse_address(true)?;
    }
    socket.bind(address)?;
    socket.listen(4096)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The address that a TCP socket is bound to.
pub(crate) fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| ErrorKind::AddrNotAvailable.into())
}

/// A non-blocking connection.
pub(crate) fn connect(address: &SockAddr, give_up: &dyn Fn() -> bool) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    prepare(&socket)?;
    match socket.connect(address) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
            Patient { socket: &socket, give_up }.wait(PollFlags::OUT)?;
            socket.take_error()?.map_or(Ok(socket), Err)
        }
        connected => connected.map(|()| socket),
    }
}

fn prepare(socket: &Socket) -> io::Result<()> {
    if !socket.local_addr()?.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    socket.set_nonblocking(true)
}

/// Sleeps until one of `watched` is ready, and says whether one is. An error is only an early return.
pub(crate) fn poll(watched: &mut [PollFd<'_>], limit: Duration) -> bool {
    let limit = limit.try_into().unwrap_or_default();
    rustix::event::poll(watched, Some(&limit)).is_ok_and(|ready| ready > 0)
}

/// The bytes that a non-blocking call moved: none if it would have blocked.
pub(crate) fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}

/// A send that gives an error, not SIGPIPE, when the other side has gone.
pub(crate) fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    moved(socket.send_with_flags(bytes, libc::MSG_NOSIGNAL))
}

/// A non-blocking socket that blocks until `give_up` says otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Patient<'a> {
    pub(crate) socket: &'a Socket,
    pub(crate) give_up: &'a dyn Fn() -> bool,
}

impl Patient<'_> {
    pub(crate) fn wait(self, events: PollFlags) -> io::Result<()> {
        while !(self.give_up)() {
            if poll(&mut [PollFd::new(self.socket, events)], TICK) {
                return Ok(());
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, "there was no answer in time"))
    }

    fn retry(
        self,
        events: PollFlags,
        mut attempt: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match attempt()? {
                0 => self.wait(events)?,
                count => return Ok(count),
            }
        }
    }
}

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut socket = self.socket;
        self.retry(PollFlags::IN, || moved(socket.read(buffer)))
    }
}

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, || send(self.socket, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
