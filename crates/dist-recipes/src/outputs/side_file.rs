//! The log and the trace: files that a run writes beside its real work, or streams in their place.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use dist_core::{Error, Result};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;

use crate::at_path;
use crate::paths::{FileId, redirections};

/// How much of a file is read to tell whether a run wrote it.
const HEAD_BYTES: u64 = 1 << 16;

/// How to know a file that a run wrote for one purpose.
pub(super) struct Kind {
    pub(super) option: &'static str,
    /// What a line of such a file starts with.
    pub(super) mark: &'static [u8],
}

impl Kind {
    /// Whether `line` starts with the mark, or was cut off within it.
    pub(super) fn owns(&self, line: &[u8]) -> bool {
        line.starts_with(self.mark) || (!line.is_empty() && self.mark.starts_with(line))
    }

    /// Fails if `path` is a file that holds something else.
    pub(super) fn check_contents(&self, path: &Path) -> Result<()> {
        if !path.is_file() || is_stream(path) {
            return Ok(());
        }
        let mut head = Vec::new();
        let file = File::open(path).map_err(at_path(path))?;
        file.take(HEAD_BYTES).read_to_end(&mut head).map_err(at_path(path))?;
        let mut lines = head.split_inclusive(|&byte| byte == b'\n');
        if head.trim_ascii().is_empty() || lines.any(|line| self.owns(line)) {
            return Ok(());
        }
        let option = self.option;
        let reason = format_args!("it holds something else than a {option}, so name another file");
        Err(Error::invalid(format_args!("{option} {}", path.display()), reason))
    }
}

/// Whether `path` is a device, a pipe, or the file that this process's own output goes to. Those
/// are only ever appended to.
pub(super) fn is_stream(path: &Path) -> bool {
    let Ok(entry) = path.metadata() else { return false };
    !entry.is_dir() && (!entry.is_file() || redirections().contains(&FileId::of(&entry)))
}

/// A log or a trace, open for appending.
pub(super) struct SideFile {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) is_stream: bool,
}

impl SideFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let is_stream = is_stream(path);
        let mut options = File::options();
        // Without NONBLOCK, opening a named pipe would wait for a reader for ever.
        options
            .create(true)
            .append(true)
            .read(!is_stream)
            .custom_flags(OFlags::NONBLOCK.bits() as i32);
        let file = options.open(path).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::NXIO) => Error::invalid(path.display(), "nothing is reading from it"),
            _ => at_path(path)(error),
        })?;
        fcntl_setfl(&file, OFlags::APPEND).map_err(|error| at_path(path)(error.into()))?;
        Ok(Self { path: path.to_owned(), file, is_stream })
    }

    /// A stream is left alone, since a pipe's reader would take its closing for the end.
    pub(super) fn check_writable(path: &Path) -> Result<()> {
        if is_stream(path) { Ok(()) } else { Self::open(path).map(drop) }
    }
}
