use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, bounded};

use super::File;

/// A thread that syncs a file while it is still being written, so that the disk works alongside
/// the processor and the last sync has little left to do.
pub(super) struct Flusher {
    wake: Sender<()>,
    thread: JoinHandle<io::Result<()>>,
}

impl Flusher {
    pub(super) fn start(file: Arc<dyn File>) -> io::Result<Self> {
        let (wake, wakes) = bounded(1);
        let flush = move || wakes.iter().try_for_each(|()| file.sync_so_far());
        let thread = thread::Builder::new().name("distkit-ckpt-sync".into()).spawn(flush)?;
        Ok(Self { wake, thread })
    }

    pub(super) fn nudge(&self) {
        // Either a sync is already due, or one failed and `finish` will say so.
        self.wake.try_send(()).ok();
    }

    /// The system reports a failed write to one sync only, so this error must not be lost.
    pub(super) fn finish(self) -> io::Result<()> {
        drop(self.wake);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;
    use crate::storage::open_file::{OpenFile, WRITE_BEHIND_BYTES};

    struct FailsFirstSync(AtomicBool);

    impl File for FailsFirstSync {
        fn len(&self) -> io::Result<u64> {
            Err(io::ErrorKind::Unsupported.into())
        }
        fn read_at(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
            Err(io::ErrorKind::Unsupported.into())
        }
        fn write_at(&self, _: u64, _: &[u8]) -> io::Result<()> {
            Ok(())
        }
        fn sync(&self) -> io::Result<()> {
            if self.0.swap(true, Relaxed) { Ok(()) } else { Err(io::Error::other("a bad sector")) }
        }
    }

    #[test]
    fn the_error_of_an_early_sync_fails_the_last() {
        let file = OpenFile::new(Path::new("a"), Box::new(FailsFirstSync(false.into())));
        file.stream_at(WRITE_BEHIND_BYTES - 1, &[0; 2]).unwrap();
        assert_eq!(file.sync().unwrap_err().to_string(), "cannot sync a: a bad sector");
    }
}
