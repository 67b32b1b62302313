//! Every I/O call of the crate, behind one trait: a disk and an object store implement it, and so
//! does a simulated disk whose power the tests cut at each call.

mod address;
mod claim;
mod disk;
mod flusher;
mod generation;
mod open_file;
mod replace;
#[cfg(feature = "s3")]
pub(crate) mod store;
mod system;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub(crate) use generation::Generation;
pub(crate) use open_file::OpenFile;
pub(crate) use replace::{Replacement, is_temporary, new_save_id, parse_save_id};

use self::address::Address;
use crate::{Error, Result};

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
    /// Nothing is ever written in place. On a disk this fails if the file exists. On a store the
    /// file appears whole when it is synced, in the place of any that had its name.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    /// Changes `to` all at once, and fails if `from` has been removed.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file a second name, as a hard link.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn remove_folder(&self, path: &Path) -> io::Result<()>;
    fn sync_folder(&self, path: &Path) -> io::Result<()>;
    /// `None` if someone else holds the lock.
    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>>;
    /// `None` if a living job holds the folder, on any host.
    fn claim(&self, folder: &Path, by: Option<Generation>) -> io::Result<Option<Box<dyn Claim>>>;
}

/// Each byte is written once, in any order, and is durable only after `sync`.
pub(crate) trait File: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// No write may follow it.
    fn sync(&self) -> io::Result<()>;

    /// Leaves `sync` less to do, while writes go on.
    fn sync_so_far(&self) -> io::Result<()> {
        self.sync()
    }

    /// The most bytes that are worth reading in one call. From a disk, this many are still in the
    /// processor's cache when their checksum is taken.
    fn piece_bytes(&self) -> usize {
        256 << 10
    }
}

/// The file systems that a path can lead to, with errors that name the action and the path.
#[derive(Clone)]
pub(crate) struct Storage {
    pub(crate) disk: Arc<dyn FileSystem>,
    /// Serves `s3://`, if that is built in.
    pub(crate) store: Option<Arc<dyn FileSystem>>,
}

impl Default for Storage {
    fn default() -> Self {
        #[cfg(feature = "s3")]
        let store = Some(store::Store::from_env() as _);
        #[cfg(not(feature = "s3"))]
        let store = None;
        Self { disk: Arc::new(disk::Disk), store }
    }
}

/// Whether `path` is a URL, which is never taken for a path on the disk.
pub(crate) fn is_on_store(path: &Path) -> bool {
    dist_core::paths::url_scheme(path).is_some()
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn tolerate(result: io::Result<()>, harmless: &[io::ErrorKind]) -> io::Result<()> {
    result.or_else(|error| if harmless.contains(&error.kind()) { Ok(()) } else { Err(error) })
}

impl Storage {
    /// The file system that has `path`.
    fn of(&self, path: &Path) -> Result<&dyn FileSystem> {
        if !is_on_store(path) {
            return Ok(&*self.disk);
        }
        // The error leaves the path out, since a URL that is refused may hold a password.
        Address::parse(path).map_err(|reason| Error::invalid("an object store's URL", reason))?;
        let reason = "object stores are not built in; build with the feature `s3`";
        self.store.as_deref().ok_or_else(|| Error::invalid(path.display(), reason))
    }

    /// Fails if `path` is a URL that cannot be used. It asks no store.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        self.of(path).map(drop)
    }

    pub(crate) fn kind(&self, path: &Path) -> Result<Kind> {
        self.of(path)?.kind(path).map_err(Error::io("look up", path))
    }

    /// The names in a folder; none if it is missing.
    pub(crate) fn list(&self, folder: &Path) -> Result<Vec<String>> {
        match self.of(folder)?.list(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            result => result.map_err(Error::io("list", folder)),
        }
    }

    pub(crate) fn open(&self, path: &Path) -> Result<OpenFile> {
        if matches!(self.kind(path)?, Kind::Folder | Kind::Special) {
            return Err(Error::foreign(path, "not a regular file"));
        }
        let file = self.of(path)?.open(path).map_err(Error::io("open", path))?;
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
        let file = self.of(path)?.create(path).map_err(Error::io("create", path))?;
        Ok(OpenFile::new(path, file))
    }

    /// Durably creates a folder and those above it, where they are missing. A store needs none.
    pub(crate) fn create_folders(&self, path: &Path) -> Result<()> {
        if is_on_store(path) {
            return self.check(path);
        }
        if self.kind(path)? != Kind::Missing || folder_of(path) == path {
            return Ok(());
        }
        self.create_folders(folder_of(path))?;
        tolerate(self.of(path)?.create_folder(path), &[io::ErrorKind::AlreadyExists])
            .map_err(Error::io("create", path))?;
        self.sync_folder(folder_of(path))
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.of(from)?.rename(from, to).map_err(Error::io("replace", to))
    }

    pub(crate) fn link(&self, from: &Path, to: &Path) -> Result<()> {
        self.of(from)?.link(from, to).map_err(Error::io("link", to))
    }

    pub(crate) fn remove(&self, path: &Path) -> Result<()> {
        tolerate(self.of(path)?.remove(path), &[io::ErrorKind::NotFound])
            .map_err(Error::io("remove", path))
    }

    /// Leaves a folder that has something in it, and a link to one.
    pub(crate) fn remove_folder_if_empty(&self, path: &Path) -> Result<()> {
        use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound};
        tolerate(self.of(path)?.remove_folder(path), &[NotFound, DirectoryNotEmpty, NotADirectory])
            .map_err(Error::io("remove", path))
    }

    pub(crate) fn sync_folder(&self, path: &Path) -> Result<()> {
        self.of(path)?.sync_folder(path).map_err(Error::io("sync", path))
    }

    pub(crate) fn try_lock(&self, path: &Path) -> Result<Option<Lock>> {
        self.of(path)?.try_lock(path).map_err(Error::io("lock", path))
    }

    pub(crate) fn claim(
        &self,
        folder: &Path,
        by: Option<Generation>,
    ) -> Result<Option<Box<dyn Claim>>> {
        self.of(folder)?.claim(folder, by).map_err(Error::io("write in", folder))
    }
}
