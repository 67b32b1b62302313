//! Every I/O call of the crate, behind a trait so that tests can cut the power at each one.

mod claim;
mod disk;
mod flusher;
mod replace;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use replace::{Replacement, is_temporary, new_save_id, parse_save_id};

use self::flusher::Flusher;
use crate::{Error, Result};

/// The disk is set to work each time that this much more is written.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Missing,
    File,
    Folder,
    /// A device, pipe or socket, which opening could wait on for ever.
    Special,
}

/// Holds a lock until it is dropped.
pub(crate) type Lock = Box<dyn Send>;

/// One job's hold on a folder, until it is dropped.
pub(crate) trait Claim: Send {
    /// False if another job has taken this one for dead, or the claim's file was removed.
    fn is_held(&self) -> io::Result<bool>;
}

/// A change to a folder's entries is durable only after `sync_folder`.
pub(crate) trait FileSystem: Send + Sync {
    fn kind(&self, path: &Path) -> io::Result<Kind>;
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Fails if the file exists: nothing is ever written in place.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file a second name, as a hard link.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn remove_folder(&self, path: &Path) -> io::Result<()>;
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
    /// `None` if someone else holds the lock.
    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>>;
    /// `None` if a living job holds the folder, on any host.
    fn claim(&self, folder: &Path) -> io::Result<Option<Box<dyn Claim>>>;
}

/// A write is durable only after `sync`.
pub(crate) trait File: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A file system whose errors name the action and the path.
#[derive(Clone)]
pub(crate) struct Storage(pub(crate) Arc<dyn FileSystem>);

impl Default for Storage {
    fn default() -> Self {
        Self(Arc::new(disk::Disk))
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn tolerate(result: io::Result<()>, harmless: &[io::ErrorKind]) -> io::Result<()> {
    result.or_else(|error| if harmless.contains(&error.kind()) { Ok(()) } else { Err(error) })
}

impl Storage {
    pub(crate) fn kind(&self, path: &Path) -> Result<Kind> {
        self.0.kind(path).map_err(Error::io("look up", path))
    }

    /// The names in a folder; none if it is missing.
    pub(crate) fn list(&self, folder: &Path) -> Result<Vec<String>> {
        match self.0.list(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            result => result.map_err(Error::io("list", folder)),
        }
    }

    pub(crate) fn open(&self, path: &Path) -> Result<OpenFile> {
        if matches!(self.kind(path)?, Kind::Folder | Kind::Special) {
            return Err(Error::foreign(path, "not a regular file"));
        }
        let file = self.0.open(path).map_err(Error::io("open", path))?;
        Ok(OpenFile::new(path, file))
    }

    /// Opens a file that a checkpoint needs, so that its absence is damage.
    pub(crate) fn open_member(&self, path: &Path) -> Result<OpenFile> {
        self.open(path).map_err(|error| match error {
            Error::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                Error::damaged(path, "the file is missing")
            }
            other => other,
        })
    }

    pub(crate) fn create(&self, path: &Path) -> Result<OpenFile> {
        let file = self.0.create(path).map_err(Error::io("create", path))?;
        Ok(OpenFile::new(path, file))
    }

    /// Durably creates a folder and those above it, where they are missing.
    pub(crate) fn create_folders(&self, path: &Path) -> Result<()> {
        if self.kind(path)? != Kind::Missing || folder_of(path) == path {
            return Ok(());
        }
        self.create_folders(folder_of(path))?;
        tolerate(self.0.create_folder(path), &[io::ErrorKind::AlreadyExists])
            .map_err(Error::io("create", path))?;
        self.sync_folder(folder_of(path))
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.rename(from, to).map_err(Error::io("replace", to))
    }

    pub(crate) fn link(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.link(from, to).map_err(Error::io("link", to))
    }

    pub(crate) fn remove(&self, path: &Path) -> Result<()> {
        tolerate(self.0.remove(path), &[io::ErrorKind::NotFound]).map_err(Error::io("remove", path))
    }

    /// Leaves a folder that has something in it, and a link to one.
    pub(crate) fn remove_folder_if_empty(&self, path: &Path) -> Result<()> {
        use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound};
        tolerate(self.0.remove_folder(path), &[NotFound, DirectoryNotEmpty, NotADirectory])
            .map_err(Error::io("remove", path))
    }

    pub(crate) fn sync_folder(&self, path: &Path) -> Result<()> {
        self.0.sync_folder(path).map_err(Error::io("sync", path))
    }

    pub(crate) fn try_lock(&self, path: &Path) -> Result<Option<Lock>> {
        self.0.try_lock(path).map_err(Error::io("lock", path))
    }

    pub(crate) fn claim(&self, folder: &Path) -> Result<Option<Box<dyn Claim>>> {
        self.0.claim(folder).map_err(Error::io("write in", folder))
    }
}

/// A file whose errors name it.
pub(crate) struct OpenFile {
    path: PathBuf,
    file: Arc<dyn File>,
    flusher: Mutex<Option<Flusher>>,
}

impl OpenFile {
    fn new(path: &Path, file: Box<dyn File>) -> Self {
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
