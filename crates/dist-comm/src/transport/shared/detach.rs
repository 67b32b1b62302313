//! Cuts a process's pages off from a file in memory that other processes still write to.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw};

use crate::os;

/// Whether a [`PrivateView`] can be had. macOS has no copy-on-write mapping of shared memory, and no
/// call that moves a mapping.
pub(super) fn is_possible() -> bool {
    !os::is_portable()
}

/// A second, copy-on-write mapping of some pages of the file. It takes no memory until it replaces
/// the first, and is made beforehand so that the file need not stay open.
pub(super) struct PrivateView(MmapRaw);

impl PrivateView {
    pub(super) fn new(file: &OwnedFd, pages: Range<usize>) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(pages.start as u64).len(pages.len());
        // SAFETY: the mapping becomes a raw one at once, so no reference sees the file change.
        Ok(Self(unsafe { options.map_copy(file) }?.into()))
    }

    /// Moves the view to `start`. From then on, no other process sees what this one writes there.
    /// Every byte keeps its value, even if another thread is writing it at that moment.
    ///
    /// # Safety
    /// `start` must be where a shared mapping has the same pages of the same file. That mapping's
    /// owner then unmaps the view.
    pub(super) unsafe fn replace(self, start: *mut u8) {
        let view = std::mem::ManuallyDrop::new(self.0);
        // SAFETY: nothing refers to the view, and the pages that it replaces hold the same bytes.
        let moved = unsafe { os::move_mapping(view.as_mut_ptr(), view.len(), start) };
        if let Err(error) = moved {
            // Returning or unwinding would give the caller memory that is still shared, or gone.
            eprintln!("cannot take a group buffer back from the other ranks: {error}");
            std::process::abort();
        }
    }
}

/// A page of a [`PrivateView`] still shows what others write to the file, until this process first
/// writes to it. This does so for each page that `bytes` touch, and changes no value.
///
/// # Safety
/// `bytes` must be writable, and nothing else in this process may be using them.
pub(super) unsafe fn copy_pages(bytes: *mut [u8]) {
    let page = os::page_size();
    let mut offset = 0;
    while offset < bytes.len() {
        let byte = bytes.cast::<u8>().wrapping_add(offset);
        // SAFETY: the caller vouches for the byte. Volatile, because the write is all that matters.
        unsafe { byte.write_volatile(byte.read_volatile()) };
        offset += page - byte.addr() % page;
    }
}
