//! How one thread wakes another that is in `poll`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};

/// Wakes a thread that is in `poll`. Once it has rung, it stays ready.
pub(crate) struct Bell {
    watched: OwnedFd,
    /// A pipe's other end. Linux's eventfd is both ends in one descriptor.
    writer: Option<OwnedFd>,
}

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if !super::is_portable() {
            return Ok(Self { watched: super::linux::event_counter()?, writer: None });
        }
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self { watched: reader.into(), writer: Some(writer.into()) })
    }

    pub(crate) fn ring(&self) {
        _ = rustix::io::write(self.writer.as_ref().unwrap_or(&self.watched), &1u64.to_ne_bytes());
    }

    pub(crate) fn watched(&self) -> PollFd<'_> {
        PollFd::new(&self.watched, PollFlags::IN)
    }

    /// Sleeps until `socket` can be read or the bell rings, and returns false if the bell has rung.
    pub(crate) fn wait_for(&self, socket: impl AsFd) -> bool {
        let mut both = [self.watched(), PollFd::new(&socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut both, None)).is_ok() && both[0].revents().is_empty()
    }
}
