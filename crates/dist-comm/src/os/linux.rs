//! The calls that only Linux has.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::mm::{MremapFlags, mremap_fixed};
use rustix::thread::{CpuSet, sched_getaffinity};
use socket2::Socket;

pub(super) fn event_counter() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// An empty file in memory that never has a name.
pub(super) fn nameless_file() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("distkit", MemfdFlags::CLOEXEC)?)
}

pub(super) fn reserve(file: &OwnedFd, bytes: Range<usize>) -> io::Result<()> {
    let (start, len) = (bytes.start as u64, bytes.len() as u64);
    let reserve = || rustix::fs::fallocate(file, FallocateFlags::empty(), start, len);
    Ok(rustix::io::retry_on_intr(reserve)?)
}

/// Moves the mapping of `len` bytes at `from` to `to`, in one step.
///
/// # Safety
/// Nothing may refer to `from`, and whatever refers to `to` must be ready for the other pages.
pub(crate) unsafe fn move_mapping(from: *mut u8, len: usize, to: *mut u8) -> io::Result<()> {
    // SAFETY: the caller vouches for both places.
    unsafe { mremap_fixed(from.cast(), len, len, MremapFlags::MAYMOVE, to.cast()) }?;
    Ok(())
}

/// The numbers of the cores that this thread is bound to.
pub(crate) fn allowed_cores() -> Option<Vec<usize>> {
    let allowed = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// Whether a TCP socket holds bytes that the other side has not acknowledged.
pub(crate) fn has_unacknowledged_bytes(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int, to a place that outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status == 0 && bytes > 0
}

/// Names the running kernel and the network namespace, since those of one machine are different
/// hosts.
pub(super) fn host_identity() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let system = rustix::system::uname();
    format!("{} {} {}", system.nodename().to_string_lossy(), boot.trim(), namespace.display())
}

/// The user at the other end of a Unix socket. rustix's call cannot be used: it takes the peer's
/// process id to be above 0, and that of a process in another container is 0.
pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<u32> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let place = (&raw mut peer).cast();
    // SAFETY: the call writes at most `len` bytes, to a place that outlives it.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}
