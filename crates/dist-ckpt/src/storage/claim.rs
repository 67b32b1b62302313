//! One job's hold on a folder, for as long as the job lives.
//!
//! The holder creates a file, locks it, and keeps counting up in it. On the holder's own host the
//! lock shows at once whether it is alive. NFS and Lustre can be mounted so that a lock is local to
//! a host or does not work at all, so every other host watches whether the count still moves.

use std::cmp::Ordering;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::system::{boot_id, sync};
use super::{Claim, Generation};

pub(super) const FILE: &str = ".dkpt-claim";
/// A claim's one line is far shorter.
pub(super) const MAX_BYTES: u64 = 256;
const POLL: Duration = Duration::from_millis(20);

/// How this host takes part in claims.
#[derive(Clone, Debug)]
pub(crate) struct Claimant {
    /// Names the running kernel, whose processes all see each other's locks.
    pub(crate) kernel: Option<String>,
    /// Whether to lock the file as well. Only a test of a file system without locks does not.
    pub(crate) locks: bool,
    /// The time between two counts. A holder that misses ten is taken for dead.
    pub(crate) beat: Duration,
    pub(crate) generation: Option<Generation>,
}

impl Default for Claimant {
    fn default() -> Self {
        Self { kernel: boot_id(), locks: true, beat: Duration::from_secs(1), generation: None }
    }
}

/// A claim's line without its count. A random number sets it apart from every other claim's.
pub(super) fn new_holder(place: &str, generation: Option<Generation>) -> io::Result<String> {
    let random = getrandom::u64().map_err(io::Error::other)?;
    Ok(format!("{place} {random:016x} {} ", Generation::word(generation)))
}

impl Claimant {
    /// `None` if a living job holds `folder`.
    pub(crate) fn claim(&self, folder: &Path) -> io::Result<Option<Box<dyn Claim>>> {
        let path = folder.join(FILE);
        // A third try is lost only to another job that starts at the same moment.
        for _ in 0..3 {
            match File::create_new(&path) {
                Ok(file) => {
                    let held = self.hold(file, &path);
                    return held.inspect_err(|_| drop(fs::remove_file(&path))).map(Some);
                }
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                Err(_) => {}
            }
            match self.remove_if_over(&path) {
                Ok(false) => return Ok(None),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    fn hold(&self, file: File, path: &Path) -> io::Result<Box<dyn Claim>> {
        // Without the lock, jobs on this host must watch the count as those on others do.
        let kernel = self.kernel.as_deref().filter(|_| self.lock(&file).is_ok()).unwrap_or("-");
        let name = new_holder(kernel, self.generation)?;
        let write = {
            let file = file.try_clone()?;
            let name = name.clone();
            move |count: u64| {
                file.write_all_at(format!("{name}{count:020}\n").as_bytes(), 0)?;
                // Other hosts see nothing that is still in this one's cache.
                sync(&file, File::sync_data)
            }
        };
        write(0)?;
        let beat = self.beat;
        let (stop, stopped) = crossbeam_channel::bounded(0);
        let counter =
            thread::Builder::new().name("distkit-ckpt-claim".into()).spawn(move || {
                let is_due = |_: &u64| stopped.recv_timeout(beat) == Err(RecvTimeoutError::Timeout);
                // If failed writes let another job take over, the next save finds that out.
                (1..).take_while(is_due).for_each(|count| drop(write(count)));
            })?;
        Ok(Box::new(Held { path: path.to_owned(), name, file, counter: Some((stop, counter)) }))
    }

    /// Waits a little, since the ranks of a job that was just killed take a moment to go.
    fn lock(&self, file: &File) -> Result<(), TryLockError> {
        if !self.locks {
            return Err(TryLockError::Error(ErrorKind::Unsupported.into()));
        }
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < 2 * self.beat => {
                    thread::sleep(POLL);
                }
                result => return result,
            }
        }
    }

    /// Returns false if the holder keeps its claim.
    fn remove_if_over(&self, path: &Path) -> io::Result<bool> {
        let first = read(path)?;
        // A dead holder's lock stays taken until its file is gone, so that only one job removes it.
        let _lock = match self.generation.and_then(|it| it.compare_with_holder(&first)) {
            Some(Ordering::Less) => return Ok(false),
            Some(Ordering::Greater) => None,
            _ => match self.probe(path, &first)? {
                Holder::Alive => return Ok(false),
                Holder::Dead(lock) => lock,
            },
        };
        // Another job may have replaced the file while this one waited for the lock.
        if holder(&read(path)?) == holder(&first) {
            fs::remove_file(path)?;
        }
        Ok(true)
    }

    fn probe(&self, path: &Path, first: &[u8]) -> io::Result<Holder> {
        // NFS gives an exclusive lock only on a file that is open for writing.
        let file = File::options().read(true).write(true).open(path);
        let is_ours = self.kernel.as_ref().is_some_and(|it| first.starts_with(it.as_bytes()));
        match file.as_ref().map(|file| self.lock(file)) {
            Ok(Err(TryLockError::WouldBlock)) => return Ok(Holder::Alive),
            Ok(Ok(())) if is_ours => return Ok(Holder::Dead(file.ok())),
            _ => drop(file),
        }
        let start = Instant::now();
        while start.elapsed() < 10 * self.beat {
            thread::sleep(POLL.max(self.beat / 5));
            if read(path)? != first {
                return Ok(Holder::Alive);
            }
        }
        Ok(Holder::Dead(None))
    }
}

enum Holder {
    Alive,
    /// With its file, if this job has locked that.
    Dead(Option<File>),
}

/// A claim's line without its count.
pub(super) fn holder(line: &[u8]) -> &[u8] {
    &line[..line.iter().rposition(|&byte| byte == b' ').map_or(0, |space| space + 1)]
}

/// Opens the file anew, which makes NFS ask the server for it.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut line)?;
    Ok(line)
}

struct Held {
    path: PathBuf,
    /// What the file's line starts with while the claim is this one.
    name: String,
    file: File,
    /// Dropping the sender ends the thread.
    counter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Claim for Held {
    fn is_held(&self) -> io::Result<bool> {
        match read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            // On SMB, this job's own lock keeps it from reading the file a second time.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(true),
            line => Ok(holder(&line?) == self.name.as_bytes()),
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some((stop, counter)) = self.counter.take() {
            drop(stop);
            counter.join().ok();
        }
        if self.is_held().unwrap_or(false) {
            fs::remove_file(&self.path).ok();
        }
        // Closing is not enough while a child that was just forked shares the descriptor.
        self.file.unlock().ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host whose locks no other host sees.
    fn host(kernel: &str) -> Claimant {
        let beat = Duration::from_millis(200);
        Claimant { kernel: Some(kernel.into()), locks: false, beat, generation: None }
    }

    #[test]
    fn a_living_job_on_another_host_keeps_its_folder_without_any_lock() {
        let folder = tempfile::tempdir().unwrap();
        let first = host("a").claim(folder.path()).unwrap().unwrap();
        assert!(host("b").claim(folder.path()).unwrap().is_none());
        assert!(host("a").claim(folder.path()).unwrap().is_none());
        assert!(first.is_held().unwrap());
        drop(first);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        assert!(host("b").claim(folder.path()).unwrap().is_some());
    }

    #[test]
    fn a_silent_job_loses_its_folder_and_finds_that_out_when_it_wakes() {
        let folder = tempfile::tempdir().unwrap();
        let stopped = Claimant { beat: Duration::from_secs(3600), ..host("a") };
        let first = stopped.claim(folder.path()).unwrap().unwrap();
        let second = host("b").claim(folder.path()).unwrap().unwrap();
        assert!(!first.is_held().unwrap());
        drop(first);
        assert!(second.is_held().unwrap());
    }
}
