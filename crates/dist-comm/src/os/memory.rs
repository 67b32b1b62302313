//! Memory that several ranks see.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::Mode;
use rustix::process::{Resource, getrlimit};
use rustix::shm;

/// macOS rounds the length of shared memory up to this. Doing so everywhere lets tests see it.
const PORTABLE_PAGE_BYTES: usize = 16 << 10;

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

    /// Between processes, this may be more than was asked for.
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

    /// Maps every page now. On macOS and before Linux 5.14 this does nothing, and they come with
    /// their first use.
    pub(crate) fn populate(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::PopulateWrite);
    }

    /// Gives whole pages back to the system.
    ///
    /// # Safety
    /// Nothing may refer to them.
    pub(crate) unsafe fn release(&self, bytes: Range<usize>) {
        let advice = match self.between_processes {
            #[cfg(target_os = "linux")]
            true => UncheckedAdvice::Remove,
            _ => UncheckedAdvice::DontNeed,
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
    #[cfg(target_os = "linux")]
    if !super::is_portable() {
        return with_len(super::linux::nameless_file()?, len);
    }
    with_len(unlinked_file()?, len.next_multiple_of(PORTABLE_PAGE_BYTES))
}

/// macOS lets the length be set only once.
fn with_len(file: OwnedFd, len: usize) -> io::Result<OwnedFd> {
    rustix::fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

/// An empty file in memory. It has a name only between two calls, and no pages until after them.
fn unlinked_file() -> io::Result<OwnedFd> {
    // macOS allows a name 31 bytes.
    let name = format!("/distkit-{:016x}", getrandom::u64().map_err(io::Error::other)?);
    let flags = shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR;
    let file = shm::open(&name, flags, Mode::RUSR | Mode::WUSR)?;
    shm::unlink(&name)?;
    Ok(file)
}

/// Takes the pages now, so that a shortage is an error here and not a SIGBUS later. macOS has no
/// such call and needs none, since it swaps these pages like any others.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn reserve(file: &OwnedFd, bytes: Range<usize>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if !super::is_portable() {
        return super::linux::reserve(file, bytes);
    }
    Ok(())
}

/// Memory files have no size limit of their own: reserving too much would get a process killed.
fn check_room(len: usize) -> io::Result<()> {
    // SAFETY: the call takes a constant and only returns a number.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    if usize::try_from(pages).is_ok_and(|pages| len > pages.saturating_mul(page_size()) / 2) {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    Ok(())
}
