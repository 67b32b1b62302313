//! Sockets between the processes of one host: their addresses, and the files that they carry.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::geteuid;
use socket2::{SockAddr, Socket, Type};

use super::socket_file::{self, SocketFile};
use super::{is_portable, native};

/// macOS has this flag too, though rustix gives it no name there.
const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);
#[cfg(target_os = "linux")]
const CLOSE_ON_EXEC: RecvFlags = RecvFlags::CMSG_CLOEXEC;
#[cfg(not(target_os = "linux"))]
const CLOSE_ON_EXEC: RecvFlags = RecvFlags::empty();

/// A Unix socket's address. On Linux it is no file, and is seen only within this network namespace.
/// The portable form is a file that only this user can reach.
pub(crate) fn local_address(name: &str) -> io::Result<SockAddr> {
    match is_portable() {
        true => SockAddr::unix(socket_file::path(name)?),
        false => SockAddr::unix(format!("\0distkit-{name}")),
    }
}

/// Equal for two processes exactly when they can reach each other's [`local_address`]es.
pub(crate) fn host_identity() -> String {
    match is_portable() {
        true => format!("{} {}", native::host_identity(), geteuid().as_raw()),
        false => native::host_identity(),
    }
}

/// A bound, non-blocking socket. If its address is a file, that goes with it.
pub(crate) struct Listener {
    /// Dropped first, so that the file is never taken for a dead process's.
    _file: Option<SocketFile>,
    socket: Socket,
}

impl Listener {
    /// Takes connections or datagrams at `address`, as `kind` says.
    pub(crate) fn new(address: &SockAddr, kind: Type) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), kind, None)?;
        if !address.is_unix() {
            socket.set_reuse_address(true)?;
        }
        let file = match address.as_pathname() {
            Some(path) => Some(SocketFile::bind(&socket, path)?),
            None => socket.bind(address).map(|()| None)?,
        };
        if kind == Type::STREAM {
            socket.listen(4096)?;
        }
        socket.set_nonblocking(true)?;
        Ok(Self { _file: file, socket })
    }
}

impl Deref for Listener {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sends one byte, with `file` attached.
pub(crate) fn send_file(socket: &Socket, file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, files) = (SendAncillaryBuffer::new(&mut space), [file]);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, NO_SIGNAL)?;
    Ok(())
}

pub(crate) fn receive_file(socket: &Socket) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let mut parts = [IoSliceMut::new(&mut byte)];
    rustix::net::recvmsg(socket, &mut parts, &mut attached, CLOSE_ON_EXEC)?;
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let file = file.ok_or_else(|| io::Error::other("no descriptor came with the message"))?;
    if is_portable() {
        fcntl_setfd(&file, FdFlags::CLOEXEC)?;
    }
    Ok(file)
}
