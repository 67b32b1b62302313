use std::fs::{self, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::claim::Claimant;
use super::{Claim, File, FileSystem, Generation, Kind, Lock};

/// The real file system.
pub(super) struct Disk;

struct Locked(fs::File);

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough while a child that was just forked shares the descriptor.
        self.0.unlock().ok();
    }
}

impl FileSystem for Disk {
    fn kind(&self, path: &Path) -> io::Result<Kind> {
        match fs::metadata(path) {
            Ok(metadata) if metadata.is_file() => Ok(Kind::File),
            Ok(metadata) if metadata.is_dir() => Ok(Kind::Folder),
            Ok(_) => Ok(Kind::Special),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Kind::Missing),
            Err(error) => Err(error),
        }
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(folder)?.map(|entry| entry.map(name)).collect()
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::create_new(path)?))
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        // A file that its owner keeps private must not become readable by being saved again.
        if let Ok(replaced) = fs::metadata(to) {
            // A file system that refuses this has no permissions to keep.
            fs::set_permissions(from, replaced.permissions()).ok();
        }
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        match File::sync(&fs::File::open(path)?) {
            // How a file system says that it has no such call, as some network ones do.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result,
        }
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        // NFS gives an exclusive lock only on a file that is open for writing.
        let file = fs::File::options().write(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            // A file system without locks gives no protection, but must still take checkpoints.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Some(Box::new(Locked(file)))),
        }
    }

    fn claim(&self, folder: &Path, by: Option<Generation>) -> io::Result<Option<Box<dyn Claim>>> {
        Claimant { generation: by, ..Claimant::default() }.claim(folder)
    }
}

impl File for fs::File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        super::system::sync(self, Self::sync_all)
    }
}
