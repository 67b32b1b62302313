//! Lets one process fetch while the others wait.

use std::fs::{self, File, TryLockError};
use std::time::{Duration, Instant};

use super::cache::{Cache, create};
use super::failure::{Outcome, refuse};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Takes the lock called `name`, which lasts until the file is dropped or the process dies.
///
/// A download may take hours, so the `timeout` starts anew whenever the model's blobs grow.
pub(super) fn lock(cache: &Cache, name: &str, timeout: Duration) -> Outcome<File> {
    let path = cache.locks.join(format!("{name}.lock"));
    let file = create(&path, |path| {
        // Another user's lock file may not be writable, and a local disk locks it all the same.
        let writable = File::options().create(true).append(true).open(path);
        writable.or_else(|error| File::open(path).map_err(|_| error))
    })?;
    let path = path.display();
    let mut bytes_seen = 0;
    let mut last_change = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => {
                return refuse(format!("cannot lock {path}: {error}; set HF_HUB_CACHE elsewhere"));
            }
        }
        let bytes = bytes_in_blobs(cache);
        if bytes != bytes_seen {
            bytes_seen = bytes;
            last_change = Instant::now();
        } else if last_change.elapsed() > timeout {
            return refuse(format!(
                "another process holds {path}, and fetched nothing in {timeout:?}"
            ));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn bytes_in_blobs(cache: &Cache) -> u64 {
    let entries = fs::read_dir(&cache.blobs).into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len());
    sizes.fold(0, u64::wrapping_add)
}
