//! The calls that only Linux has.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockAddr, Socket};

/// Wakes a thread that is in `poll`.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(crate) fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn watched(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}

/// Zeroed pages that several ranks see. They have no name, so the last process to go frees them,
/// however it ends.
pub(crate) struct Region {
    map: MmapRaw,
    between_processes: bool,
}

impl Region {
    /// For the threads of this process.
    pub(crate) fn private(len: usize) -> io::Result<Self> {
        check_room(len)?;
        Ok(Self { map: MmapOptions::new().len(len).map_anon()?.into(), between_processes: false })
    }

    pub(crate) fn map(file: &OwnedFd) -> io::Result<Self> {
        Ok(Self { map: MmapRaw::map_raw(file)?, between_processes: true })
    }

    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    /// The address of `bytes`.
    ///
    /// # Panics
    /// If they lie outside.
    pub(crate) fn address(&self, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len());
        self.map.as_mut_ptr().wrapping_add(bytes.start)
    }

    /// Maps every page now. Before Linux 5.14 this does nothing, and they come with their first use.
    pub(crate) fn populate(&self) {
        _ = self.map.advise(Advice::PopulateWrite);
    }

    /// Gives whole pages back to the system.
    ///
    /// # Safety
    /// Nothing may refer to them.
    pub(crate) unsafe fn release(&self, bytes: Range<usize>) {
        let advice = if self.between_processes {
            UncheckedAdvice::Remove
        } else {
            UncheckedAdvice::DontNeed
        };
        // SAFETY: the caller vouches that nobody sees the pages turn to zeros.
        _ = unsafe { self.map.unchecked_advise_range(advice, bytes.start, bytes.len()) };
    }
}

pub(crate) fn page_size() -> usize {
    rustix::param::page_size()
}

/// A file in memory, for [`Region::map`]. Its pages must be [`reserve`]d before use.
pub(crate) fn memory_file(len: usize) -> io::Result<OwnedFd> {
    check_room(len)?;
    // Passing this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = rustix::fs::memfd_create("distkit", MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

/// Takes the pages now, so that a shortage is an error here and not a SIGBUS later.
pub(crate) fn reserve(file: &OwnedFd, bytes: Range<usize>) -> io::Result<()> {
    let (start, len) = (bytes.start as u64, bytes.len() as u64);
    let reserve = || rustix::fs::fallocate(file, FallocateFlags::empty(), start, len);
    Ok(rustix::io::retry_on_intr(reserve)?)
}

/// Memory files have no size limit of their own: reserving too much would get a process killed.
fn check_room(len: usize) -> io::Result<()> {
    let system = rustix::system::sysinfo();
    if len as u128 > system.totalram as u128 * u128::from(system.mem_unit) / 2 {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    Ok(())
}

/// A Unix socket's address that is no file, and is seen only within this network namespace.
pub(crate) fn local_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0distkit-{name}"))
}

/// Sends one byte, with `file` attached.
pub(crate) fn send_file(socket: &Socket, file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, files) = (SendAncillaryBuffer::new(&mut space), [file]);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(crate) fn receive_file(socket: &Socket) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let mut parts = [IoSliceMut::new(&mut byte)];
    rustix::net::recvmsg(socket, &mut parts, &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("no descriptor came with the message"))
}

/// Whether a TCP socket holds bytes that the other side has not acknowledged.
pub(crate) fn has_unacknowledged_bytes(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int, to a place that outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status == 0 && bytes > 0
}

/// Equal for two processes exactly when they can reach each other's [`local_address`]es: network
/// namespaces on one machine are different hosts.
pub(crate) fn host_identity() -> String {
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

/// This process's group, unless its leader is outside this container. rustix's call panics then.
pub(crate) fn process_group() -> Option<i32> {
    // SAFETY: the call takes nothing and only returns a number.
    Some(unsafe { libc::getpgrp() }).filter(|&group| group > 0)
}

/// Raises the soft limit on open files, often 1,024, if it is too low for links to `ranks` ranks.
pub(crate) fn allow_files_for(ranks: usize) {
    const FILES_PER_RANK: usize = 4;
    const OTHER_FILES: usize = 512;
    let needed = ranks * FILES_PER_RANK + OTHER_FILES;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|limit| limit < needed as u64) {
        let current = Some(maximum.unwrap_or(u64::MAX).min(needed as u64));
        _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}
