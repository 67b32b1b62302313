//! Tells whether two paths lead to the same place, however they are spelled or linked.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// The device and inode, which are the same for every name that a file or folder has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino())
    }

    /// `None` if nothing is there.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }
}

/// `path` made absolute, with no links, `.` or `..`. Unlike with `canonicalize`, it need not exist,
/// and neither need what a link points to: writing through that link would create it.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let mut links_left = MAX_LINKS;
    follow(std::env::current_dir().unwrap_or_default(), path, &mut links_left)
}

fn follow(mut real: PathBuf, path: &Path, links_left: &mut usize) -> PathBuf {
    for component in path.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        let next = real.join(component);
        real = match (next.canonicalize(), next.read_link()) {
            (Ok(existing), _) => existing,
            (_, Ok(target)) if *links_left > 0 => {
                *links_left -= 1;
                follow(real, &target, links_left)
            }
            _ => next,
        };
    }
    real
}

/// The regular files that this run's standard output and standard error go to.
pub(crate) fn redirections() -> Vec<FileId> {
    let own = |stream: BorrowedFd<'_>| File::from(stream.try_clone_to_owned()?).metadata();
    // A launcher reads its ranks' output from pipes, and writes it to its own streams.
    let parent = std::os::unix::process::parent_id();
    let launchers = |number: u8| std::fs::metadata(format!("/proc/{parent}/fd/{number}"));
    let all = [own(io::stdout().as_fd()), own(io::stderr().as_fd()), launchers(1), launchers(2)];
    all.iter().flatten().filter(|stream| stream.is_file()).map(FileId::of).collect()
}

/// Whether a folder of checkpoints would give a step this name.
pub(crate) fn is_step_name(name: &str) -> bool {
    name.strip_prefix("step-").is_some_and(|step| step.len() >= 8 && step.parse::<u64>().is_ok())
}

/// Whether `folder` is one saved step, under any name.
pub(crate) fn holds_step(folder: &Path) -> bool {
    folder.join("manifest.dkpt").exists()
}
