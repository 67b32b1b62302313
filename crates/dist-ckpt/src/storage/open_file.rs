use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::File;
use super::flusher::Flusher;
use crate::{Error, Result};

/// The disk is set to work each time that this much more is written.
pub(super) const WRITE_BEHIND_BYTES: u64 = 8 << 20;

/// A file whose errors name it.
pub(crate) struct OpenFile {
    path: PathBuf,
    file: Arc<dyn File>,
    flusher: Mutex<Option<Flusher>>,
}

impl OpenFile {
    pub(super) fn new(path: &Path, file: Box<dyn File>) -> Self {
        Self { path: path.to_owned(), file: file.into(), flusher: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn len(&self) -> Result<u64> {
        self.file.len().map_err(Error::io("read", &self.path))
    }

    pub(crate) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::damaged(&self.path, "it is cut short"),
            _ => Error::io("read", &self.path)(error),
        })
    }

    /// The most bytes that are worth reading in one call.
    pub(crate) fn piece_bytes(&self) -> usize {
        self.file.piece_bytes()
    }

    /// `len` bytes from `offset`, which the file is known to have.
    pub(crate) fn reader(&self, offset: u64, len: u64) -> impl Read {
        Reader { file: &*self.file, offset }.take(len)
    }

    pub(crate) fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_at(offset, bytes).map_err(Error::io("write", &self.path))
    }

    /// One of a long series of writes: the disk works behind them, and leaves `sync` little to do.
    pub(crate) fn stream_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_at(offset, bytes)?;
        if offset / WRITE_BEHIND_BYTES < (offset + bytes.len() as u64) / WRITE_BEHIND_BYTES {
            let mut flusher = self.flusher.lock();
            // Without a thread to spare, the last sync does it all.
            *flusher = flusher.take().or_else(|| Flusher::start(self.file.clone()).ok());
            flusher.iter().for_each(Flusher::nudge);
        }
        Ok(())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        let earlier = self.flusher.lock().take().map_or(Ok(()), Flusher::finish);
        earlier.and_then(|()| self.file.sync()).map_err(Error::io("sync", &self.path))
    }
}

struct Reader<'a> {
    file: &'a dyn File,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(self.offset, bytes)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }
}
