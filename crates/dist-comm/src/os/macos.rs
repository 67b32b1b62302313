//! What macOS has in place of some calls of `linux.rs`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use socket2::Socket;

/// macOS cannot do this.
///
/// # Safety
/// As on Linux.
pub(crate) unsafe fn move_mapping(_from: *mut u8, _len: usize, _to: *mut u8) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// macOS binds no thread to cores.
pub(crate) fn allowed_cores() -> Option<Vec<usize>> {
    None
}

/// Whether a TCP socket holds bytes that the other side has not acknowledged.
pub(crate) fn has_unacknowledged_bytes(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    let mut len = size_of_val(&bytes) as libc::socklen_t;
    let place = (&raw mut bytes).cast();
    // SAFETY: the call writes at most `len` bytes, to a place that outlives it.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_NWRITE, place, &mut len)
    };
    status == 0 && bytes > 0
}

/// Names the running kernel. The host's name is a last resort, since a Mac changes it with its
/// network, and two Macs often have the same.
pub(super) fn host_identity() -> String {
    let mut id = [0u8; 64];
    let mut len = id.len();
    let name = c"kern.bootsessionuuid".as_ptr();
    // SAFETY: the call writes at most `len` bytes, to a place that outlives it.
    match unsafe { libc::sysctlbyname(name, id.as_mut_ptr().cast(), &mut len, ptr::null_mut(), 0) }
    {
        0 => String::from_utf8_lossy(&id[..len]).into(),
        _ => rustix::system::uname().nodename().to_string_lossy().into(),
    }
}

/// The user at the other end of a Unix socket.
pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<u32> {
    let mut user = u32::MAX;
    let mut group = u32::MAX;
    // SAFETY: the call writes one number to each of two places that outlive it.
    let status = unsafe { libc::getpeereid(socket.as_raw_fd(), &mut user, &mut group) };
    if status == 0 { Ok(user) } else { Err(io::Error::last_os_error()) }
}
