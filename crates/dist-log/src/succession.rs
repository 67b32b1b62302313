//! How the log passes from one rank 0 of an elastic job to the next.
//!
//! The last writer may be alive, stopped, and about to write when it wakes. So its successor puts a
//! copy in the file's place, and the old writer is left with a file that has no name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dist_core::Result;
use dist_core::paths::at_path;

use crate::log::{Log, MAX_LINE_BYTES, Position};
use crate::side_file::SideFile;

impl Log {
    /// Opens the log as [`Log::open`] does, for rank 0 of an elastic job that has regrouped into
    /// its group number `generation`. A copy replaces the file, so that no earlier writer can
    /// change the log afterwards; follow it with `tail -F` and not `-f`.
    ///
    /// `confirm` must succeed only if that group is still the job's, as a barrier on it does. It is
    /// called once, unless there is an error first.
    pub fn take_over(
        path: impl AsRef<Path>,
        resumed: Position,
        generation: u64,
        confirm: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let path = path.as_ref();
        Self::check(path)?;
        let old = SideFile::open(path)?;
        // It is made first, so that any later generation finds it and removes it.
        let draft = if old.is_stream { None } else { Draft::create(path, generation) };
        confirm()?;
        if let Some((draft, side)) = draft {
            let mut log = Self::of(side);
            draft.fill(&mut log, resumed).map_err(at_path(path))?;
            match fs::rename(&draft.path, &draft.target) {
                Ok(()) => return Ok(log.named(path)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Err(at_path(path)(error))?,
                // The file may be mounted by itself, as a container's can be.
                Err(_) => {}
            }
        }
        Self::open(path, Some(resumed))
    }

    /// Returns the step of the log's last line, or 0 if the log is empty or that line has no step.
    /// It is `None` for a stream such as a pipe or a terminal, and if the file cannot be read.
    pub fn last_step(&self) -> Option<u64> {
        let file = Some(&self.side).filter(|side| !side.is_stream).map(|side| &side.file)?;
        let length = file.metadata().ok()?.len();
        let mut tail = vec![0; length.min(MAX_LINE_BYTES) as usize];
        let start = length - tail.len() as u64;
        file.read_exact_at(&mut tail, start).ok()?;
        let line = tail.trim_ascii_end().rsplit(|&byte| byte == b'\n').next()?;
        Some(serde_json::from_slice::<Position>(line).map_or(0, |position| position.step))
    }

    fn named(mut self, path: &Path) -> Self {
        self.side.path = path.to_owned();
        self
    }
}

/// The file that is to take the log's place. It is removed unless it has.
struct Draft {
    path: PathBuf,
    target: PathBuf,
    /// What the names of all generations' drafts start with.
    prefix: String,
    generation: u64,
}

impl Draft {
    /// `None` if the log's folder cannot be written.
    fn create(log: &Path, generation: u64) -> Option<(Self, SideFile)> {
        let target = log.canonicalize().ok()?;
        let prefix = format!(".{}.generation-", target.file_name()?.to_string_lossy());
        let path = target.with_file_name(format!("{prefix}{generation}"));
        let draft = Self { path, target, prefix, generation };
        let side = SideFile::open(&draft.path).ok()?;
        Some((draft, side))
    }

    /// Removes the drafts of earlier generations, and copies the log into `log`, which is this draft.
    fn fill(&self, log: &mut Log, resumed: Position) -> io::Result<()> {
        for entry in fs::read_dir(self.target.parent().unwrap_or(&self.target))?.flatten() {
            let name = entry.file_name();
            let number = name.to_str().and_then(|name| name.strip_prefix(&self.prefix));
            if number.and_then(|it| it.parse().ok()).is_some_and(|it: u64| it < self.generation) {
                _ = fs::remove_file(entry.path());
            }
        }
        let mut old = File::open(&self.target)?;
        let file = &mut log.side.file;
        file.set_len(0)?;
        io::copy(&mut old, file)?;
        // Some file systems have neither, and the log does without them.
        _ = file.set_permissions(old.metadata()?.permissions());
        _ = file.try_lock();
        io::Seek::rewind(file)?;
        log.rewind(Some(resumed))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn append(log: &mut Log, steps: impl IntoIterator<Item = u64>) {
        for step in steps {
            assert_eq!(log.append(step, &BTreeMap::from([("loss", 1.0)])), None);
        }
    }

    fn steps(path: &Path) -> Vec<u64> {
        let step = |line| serde_json::from_str::<Position>(line).unwrap().step;
        fs::read_to_string(path).unwrap().lines().map(step).collect()
    }

    #[test]
    fn a_writer_that_wakes_cannot_change_the_log() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut stopped = Log::open(&path, None).unwrap();
        append(&mut stopped, 1..=3);
        let mut heir = Log::take_over(&path, Position::after(2), 2, || Ok(())).unwrap();
        assert_eq!(heir.last_step(), Some(2));
        append(&mut heir, 3..=5);
        append(&mut stopped, [4]);
        assert_eq!(steps(&path), [1, 2, 3, 4, 5]);
        assert!(Log::open(&path, None).unwrap_err().to_string().contains("another job"));
    }

    #[test]
    fn a_writer_that_is_stopped_while_it_takes_over_fails_when_it_wakes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        append(&mut Log::open(&path, None).unwrap(), 1..=2);
        let meanwhile = || {
            append(&mut Log::take_over(&path, Position::after(2), 3, || Ok(()))?, 3..=4);
            Ok(())
        };
        assert!(Log::take_over(&path, Position::after(2), 2, meanwhile).is_err());
        assert_eq!(steps(&path), [1, 2, 3, 4]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
