//! What macOS has in place of some calls of `linux.rs`.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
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

/// The folder that macOS keeps for this user's temporary files, whatever `TMPDIR` says. Its path has
/// about 50 bytes.
pub(super) fn own_temporary_folder() -> io::Result<PathBuf> {
    let mut path = [0u8; libc::PATH_MAX as usize];
    // SAFETY: the call writes at most that many bytes, to a place that outlives it.
    let len = unsafe {
        libc::confstr(libc::_CS_DARWIN_USER_TEMP_DIR, path.as_mut_ptr().cast(), path.len())
    };
    if len == 0 {
        return Err(io::Error::last_os_error());
    }
    let path = CStr::from_bytes_until_nul(&path).map_err(io::Error::other)?;
    Ok(OsStr::from_bytes(path.to_bytes()).into())
}
