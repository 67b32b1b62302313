//! The log and the trace: files that a run writes beside its real work, or streams in their place.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use dist_core::paths::at_path;
use dist_core::{Error, Result};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;

use crate::streams::is_stream;

/// How much of a file is read to tell whether a run wrote it.
const HEAD_BYTES: u64 = 1 << 16;

/// How to know a file that a run wrote for one purpose.
pub(crate) struct Kind {
    pub(crate) option: &'static str,
    /// What a line of such a file starts with.
    pub(crate) mark: &'static [u8],
}

impl Kind {
    /// Whether `line` starts with the mark, or was cut off within it.
    pub(crate) fn owns(&self, line: &[u8]) -> bool {
        line.starts_with(self.mark) || (!line.is_empty() && self.mark.starts_with(line))
    }

    /// Fails if `path` is a file that holds something else.
    pub(crate) fn check_contents(&self, path: &Path) -> Result<()> {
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

/// A log or a trace, open for appending.
#[derive(Debug)]
pub(crate) struct SideFile {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) is_stream: bool,
}

impl SideFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        dist_core::paths::require_local("a log or a trace", path)?;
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
}

/// Fails unless a log or a trace could be written at `path`, and creates the file if it is missing.
/// A stream is left alone, since a pipe's reader would take its closing for the end.
pub fn check_writable(path: &Path) -> Result<()> {
    if is_stream(path) { Ok(()) } else { SideFile::open(path).map(drop) }
}
