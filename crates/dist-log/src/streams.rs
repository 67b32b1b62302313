//! Tells files apart, and from the streams that a process's own output goes to.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The device and inode, which are the same for every name that a file or folder has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64, u64);

impl FileId {
    /// Returns the identity of the file or folder that `metadata` describes.
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino())
    }

    /// Returns the identity of whatever `path` leads to, or `None` if nothing is there or it cannot
    /// be reached.
    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }
}

/// Returns the regular files that standard output and standard error go to, both this process's and
/// those of its parent, which may be a launcher.
pub fn redirections() -> Vec<FileId> {
    let own = |stream: BorrowedFd<'_>| File::from(stream.try_clone_to_owned()?).metadata();
    // A launcher reads its ranks' output from pipes, and writes it to its own streams.
    let parent = std::os::unix::process::parent_id();
    let launchers = |number: u8| std::fs::metadata(format!("/proc/{parent}/fd/{number}"));
    let all = [own(io::stdout().as_fd()), own(io::stderr().as_fd()), launchers(1), launchers(2)];
    all.iter().flatten().filter(|stream| stream.is_file()).map(FileId::of).collect()
}

/// Returns whether `path` is a device, a pipe, or a file that this run's standard output or error
/// goes to. A log or a trace only ever appends to those.
pub fn is_stream(path: &Path) -> bool {
    let Ok(entry) = path.metadata() else { return false };
    !entry.is_dir() && (!entry.is_file() || redirections().contains(&FileId::of(&entry)))
}
