//! The folder that keeps stores from one run to the next.
//!
//! An entry is named after the data's paths and the options, and is valid only for the contents
//! that it was made from. So when a file changes, its new tokens replace the old ones.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use tempfile::NamedTempFile;

use super::Store;

/// An entry that no run has used for this long is removed.
const MAX_UNUSED: Duration = Duration::from_secs(14 * 24 * 60 * 60);
/// How long a process waits for another that holds the lock and gets no further.
const MAX_STALL: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);
/// It keeps backups, and our own search for data, out of the folder.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

/// The place of one entry.
pub(crate) struct Slot {
    pub(crate) folder: PathBuf,
    name: String,
}

/// An entry that is being written. Until it is dropped, other processes wait for it.
pub(crate) struct Draft {
    pub(crate) file: NamedTempFile,
    /// It holds how many bytes are done, for those that wait.
    lock: File,
}

pub(crate) enum Turn {
    /// Another process wrote the entry in the meantime.
    Done(Store),
    Write(Draft),
}

fn default_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let users = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("DISTKIT_CACHE").or(users.map(|folder| folder.join("distkit")))
}

impl Slot {
    /// `None` if no folder is given and the user has no home.
    pub(crate) fn new(cache: Option<&Path>, name: String) -> Option<Self> {
        // The subfolder is ours alone, so whatever is old in it can go.
        let folder = cache.map(PathBuf::from).or_else(default_folder)?.join("tokens");
        Some(Self { folder, name })
    }

    /// The entry, unless it is missing, damaged, or was made with another `key`.
    pub(crate) fn find(&self, key: &str) -> Option<Store> {
        let store = Store::open(File::open(self.folder.join(&self.name)).ok()?, key).ok()?;
        _ = store.file.set_modified(SystemTime::now());
        Some(store)
    }

    /// Waits for any process that is writing this entry, and tells `progress` how far that one is.
    pub(crate) fn take_turn(&self, key: &str, progress: &mut dyn FnMut(u64)) -> io::Result<Turn> {
        dist_core::paths::require_local("the cache", &self.folder).map_err(io::Error::other)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = self.folder.join(format!("{}.lock", self.name));
        let lock =
            File::options().read(true).write(true).create(true).truncate(false).open(lock)?;
        let is_locked = wait_for(&lock, MAX_STALL, progress);
        if let Some(store) = self.find(key) {
            return Ok(Turn::Done(store));
        }
        _ = lock.set_modified(SystemTime::now());
        let drafts = format!("{}.draft", self.name);
        // Whoever holds the lock knows that this entry's other drafts are those of killed runs.
        self.remove_old(|name| is_locked && name.starts_with(&drafts));
        std::fs::write(self.folder.join("CACHEDIR.TAG"), CACHE_TAG)?;
        Ok(Turn::Write(Draft { file: NamedTempFile::with_prefix_in(drafts, &self.folder)?, lock }))
    }

    /// Makes the draft the entry, all at once.
    pub(crate) fn commit(&self, draft: Draft) -> io::Result<()> {
        draft.file.persist(self.folder.join(&self.name)).map(drop).map_err(|failure| failure.error)
    }

    /// A run that still reads a removed entry goes on, since it has the file open.
    fn remove_old(&self, is_abandoned: impl Fn(&str) -> bool) {
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_ours = name.bytes().take_while(u8::is_ascii_hexdigit).count() == self.name.len();
            let used = entry.metadata().and_then(|metadata| metadata.modified());
            let is_old = used.is_ok_and(|used| used.elapsed().is_ok_and(|age| age > MAX_UNUSED));
            if is_ours && (is_old || is_abandoned(&name)) {
                _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

impl Draft {
    /// Tells the processes that wait how many bytes are done.
    pub(crate) fn report(&self, bytes: u64) {
        _ = self.lock.write_all_at(&bytes.to_le_bytes(), 0);
    }
}

/// Takes the lock, or gives up once its holder has stalled. The lock only saves work, so a caller
/// that does not get it can still go on.
fn wait_for(lock: &File, max_stall: Duration, progress: &mut dyn FnMut(u64)) -> bool {
    let mut done = [0; 8];
    let mut since = Instant::now();
    loop {
        match lock.try_lock() {
            Ok(()) => return true,
            Err(TryLockError::WouldBlock) if since.elapsed() < max_stall => {
                std::thread::sleep(POLL)
            }
            Err(_) => return false,
        }
        let before = done;
        if lock.read_exact_at(&mut done, 0).is_ok() && done != before {
            since = Instant::now();
            progress(u64::from_le_bytes(done));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_gets_no_further_is_not_waited_for() {
        let holder = NamedTempFile::new().unwrap();
        holder.as_file().lock().unwrap();
        holder.as_file().write_all_at(&7u64.to_le_bytes(), 0).unwrap();
        let mut seen = Vec::new();
        assert!(!wait_for(&holder.reopen().unwrap(), 5 * POLL, &mut |done| seen.push(done)));
        assert_eq!(seen, [7]);
    }
}
