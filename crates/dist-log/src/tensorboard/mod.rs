//! Curves for TensorBoard: a folder that gets one more file each time that a run starts.

mod event;

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dist_core::paths::at_path;
use dist_core::{Error, Result};

use event::{Event, seconds_now};

/// An event file's name goes on with a time in seconds, and then with its writer's name.
const PREFIX: &str = "events.out.tfevents.";

/// A writer of scalars for `tensorboard --logdir FOLDER`, like PyTorch's `SummaryWriter`. Each step
/// is shown once, however often the run is resumed.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// let mut curves = dist_log::TensorBoard::open(&folder, None)?;
/// if let Some(warning) = curves.append(1, &[("train/loss", 2.5), ("train/lr", 1e-4)]) {
///     eprintln!("warning: {warning}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TensorBoard {
    path: PathBuf,
    file: File,
    /// The end of the last whole record.
    length: u64,
    is_failing: bool,
    /// The folder, which stays locked while it is open.
    _folder: File,
}

impl TensorBoard {
    /// Starts a new file in `folder`, which is created if it is missing. A folder that another job
    /// is writing to is refused.
    ///
    /// No file that is there is changed. TensorBoard shows a folder as one run, in which the new
    /// points replace the old ones after the step `resumed_after`, or all of them if that is
    /// `None`. So runs that are to be compared need a folder each. TensorBoard's fast loader, which
    /// is its default on Linux, drops a curve's old points only when that curve gets a new one.
    pub fn open(folder: impl AsRef<Path>, resumed_after: Option<u64>) -> Result<Self> {
        Self::start(folder.as_ref(), resumed_after, false)
    }

    /// Starts a new file as [`TensorBoard::open`] does, for rank 0 of an elastic job that has
    /// regrouped. It succeeds even while the previous rank 0, which may be stopped, still has the
    /// folder.
    pub fn take_over(folder: impl AsRef<Path>, resumed_after: u64) -> Result<Self> {
        Self::start(folder.as_ref(), Some(resumed_after), true)
    }

    fn start(folder: &Path, resumed_after: Option<u64>, is_heir: bool) -> Result<Self> {
        dist_core::paths::require_local("the folder for curves", folder)?;
        let refuse = |reason| Error::invalid(format_args!("curves {}", folder.display()), reason);
        if folder.exists() && !folder.is_dir() {
            return Err(refuse("it is not a folder"));
        }
        fs::create_dir_all(folder).map_err(at_path(folder))?;
        let lock = File::open(folder).map_err(at_path(folder))?;
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && !is_heir {
            return Err(refuse("another job is writing to it, so name another folder"));
        }
        let path = folder.join(next_name(folder).map_err(at_path(folder))?);
        let file = File::create_new(&path).map_err(at_path(&path))?;
        let mut curves = Self { path, file, length: 0, is_failing: false, _folder: lock };

        // A new run says that it starts as well, since TensorBoard ignores a folder's first start.
        let first_step = resumed_after.map_or(0, |step| step.saturating_add(1));
        let header = [Event::version().record(), Event::start(first_step).record()].concat();
        curves.write(&header).map_err(at_path(&curves.path))?;
        Ok(curves)
    }

    /// Adds a point at `step` to the curve of each tag, rounded to `f32`. Nothing is buffered, so a
    /// running TensorBoard sees it, and it outlives a process that is killed.
    ///
    /// A failure costs those points and nothing else. The first in a row returns a warning to show.
    pub fn append(&mut self, step: u64, scalars: &[(&str, f64)]) -> Option<String> {
        let failure = self.write(&Event::scalars(step, scalars).record()).err();
        let was_failing = std::mem::replace(&mut self.is_failing, failure.is_some());
        failure.filter(|_| !was_failing).map(|error| {
            let path = self.path.display();
            format!("{path}: {error}; steps from {step} on are not drawn while that lasts")
        })
    }

    /// Returns whether `path` is named like a TensorBoard event file, as this type and PyTorch's
    /// `SummaryWriter` write them. The file is not opened.
    pub fn is_event_file(path: impl AsRef<Path>) -> bool {
        let name = path.as_ref().file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
    }

    fn write(&mut self, records: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(records, self.length) {
            // A full disk takes part of a record, behind which TensorBoard would read nothing.
            self.file.set_len(self.length).ok();
            return Err(error);
        }
        self.length += records.len() as u64;
        Ok(())
    }
}

/// TensorBoard reads files in the order of their names, so the new one must come last, even if the
/// run is resumed within a second or on a host whose clock is behind.
fn next_name(folder: &Path) -> io::Result<String> {
    let time_in = |name: &str| name.strip_prefix(PREFIX)?.split('.').next()?.parse::<u64>().ok();
    let mut time = seconds_now() as u64;
    for entry in fs::read_dir(folder)? {
        if let Some(earlier) = time_in(&entry?.file_name().to_string_lossy()) {
            time = time.max(earlier.saturating_add(1));
        }
    }
    Ok(format!("{PREFIX}{time:010}.distkit"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_in_a_row_are_one_warning() {
        let folder = tempfile::tempdir().unwrap();
        let mut curves = TensorBoard::open(&folder, None).unwrap();
        let read_only = File::open(&curves.path).unwrap();
        let writable = std::mem::replace(&mut curves.file, read_only);
        assert!(curves.append(1, &[("loss", 1.0)]).unwrap().contains("steps from 1 on"));
        assert_eq!(curves.append(2, &[("loss", 1.0)]), None);
        curves.file = writable;
        assert_eq!(curves.append(3, &[("loss", 1.0)]), None);
        assert!(!curves.is_failing);
        assert_eq!(curves.path.metadata().unwrap().len(), curves.length);
    }
}
