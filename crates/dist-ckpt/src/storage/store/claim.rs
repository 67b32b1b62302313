//! One job's hold on a folder of a store, for as long as the job lives.
//!
//! As on a disk, the holder keeps counting up in a small file, and others watch whether the count
//! moves. Every write to it is conditional: it is created only if it is absent, and replaced only
//! if it is still what the writer has read. So of two jobs that reach for it, one gets it.

use std::cmp::Ordering;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::Instant;

use object_store::path::Path as Key;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::bucket::{Bucket, Client};
use super::runtime::Task;
use crate::storage::claim::{MAX_BYTES, holder, new_holder};
use crate::storage::system::boot_id;
use crate::storage::{Claim, Generation};

/// A holder that misses this many counts is taken for dead.
const MISSED_BEATS: u32 = 5;

/// What the claim's object held when it was read.
struct Seen {
    line: Vec<u8>,
    version: UpdateVersion,
}

/// The claim's object, as one claimant reads and writes it.
#[derive(Clone)]
struct Claimant {
    bucket: Bucket,
    key: Key,
    /// What its line starts with while this claimant holds it.
    name: String,
}

/// `None` if a living job holds it.
pub(super) fn take(
    bucket: Bucket,
    key: Key,
    generation: Option<Generation>,
) -> io::Result<Option<Box<dyn Claim>>> {
    let place = pid_space().map_or("-".into(), |space| format!("{space}{}", std::process::id()));
    let claimant = Claimant { bucket, key, name: new_holder(&place, generation)? };
    // A third try is lost only to another job that starts at the same moment.
    for _ in 0..3 {
        let mode = match claimant.read()? {
            None => PutMode::Create,
            Some(seen) if claimant.must_yield(&seen, generation)? => return Ok(None),
            Some(seen) => PutMode::Update(seen.version),
        };
        // A write whose answer was lost is sent again, and then fails against itself.
        if claimant.write_first(mode)? || claimant.is_holder()? {
            return claimant.hold().map(Some);
        }
    }
    Ok(None)
}

/// Names the kernel and the namespace, within which a process's id means the same to all.
fn pid_space() -> Option<String> {
    let namespace = match cfg!(target_os = "linux") {
        true => std::fs::metadata("/proc/self/ns/pid").ok()?.ino(),
        false => 0,
    };
    Some(format!("{}:{namespace}:", boot_id()?))
}

/// Whether the holder was a process of this host that has ended.
fn has_ended_here(line: &[u8]) -> bool {
    let pid = || {
        let place = str::from_utf8(line).ok()?.split(' ').next()?;
        Pid::from_raw(place.strip_prefix(&pid_space()?)?.parse().ok().filter(|&pid| pid > 0)?)
    };
    pid().is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

async fn read(client: &dyn Client, key: &Key) -> object_store::Result<Seen> {
    let object = client.get(key).await?;
    let version =
        UpdateVersion { e_tag: object.meta.e_tag.clone(), version: object.meta.version.clone() };
    let line =
        if object.meta.size <= MAX_BYTES { object.bytes().await?.into() } else { Vec::new() };
    Ok(Seen { line, version })
}

impl Claimant {
    fn line(&self, count: u64) -> String {
        format!("{}{count:020}\n", self.name)
    }

    fn read(&self) -> io::Result<Option<Seen>> {
        let key = self.key.clone();
        match self.bucket.run(|client| async move { read(&*client, &key).await }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            seen => seen.map(Some),
        }
    }

    /// Returns false if the condition of `mode` does not hold.
    fn write_first(&self, mode: PutMode) -> io::Result<bool> {
        let written = self.bucket.run_repeatable(|client| {
            let key = self.key.clone();
            let line = self.line(0);
            let options = mode.clone().into();
            async move { client.put_opts(&key, line.into(), options).await }
        });
        match written {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            written => written.map(|_| true),
        }
    }

    fn is_holder(&self) -> io::Result<bool> {
        Ok(self.read()?.is_some_and(|seen| holder(&seen.line) == self.name.as_bytes()))
    }

    /// Whether the holder is alive, or is a later generation of this job.
    fn must_yield(&self, first: &Seen, generation: Option<Generation>) -> io::Result<bool> {
        match generation.and_then(|it| it.compare_with_holder(&first.line)) {
            Some(Ordering::Less) => return Ok(true),
            Some(Ordering::Greater) => return Ok(false),
            _ => {}
        }
        // Looks are counted as well as time, so that one long outage is not taken for silence.
        let mut looks = 0;
        let start = Instant::now();
        while looks < 2 * MISSED_BEATS || start.elapsed() < MISSED_BEATS * self.bucket.beat {
            if has_ended_here(&first.line) {
                break;
            }
            thread::sleep(self.bucket.beat / 4);
            match self.read()? {
                Some(seen) if seen.line == first.line => looks += 1,
                other => return Ok(other.is_some()),
            }
        }
        Ok(false)
    }

    fn hold(self) -> io::Result<Box<dyn Claim>> {
        let mut held = Held { claimant: self.clone(), counter: None };
        // Some stores take a condition and ignore it, and would let every job in.
        let never = UpdateVersion { e_tag: Some(format!("\"{:032}\"", 0)), version: None };
        if self.write_first(PutMode::Create)? || self.write_first(PutMode::Update(never))? {
            let label = &self.bucket.label;
            let reason = format!(
                "{label} ignores If-None-Match or If-Match, and so cannot keep a second job out"
            );
            return Err(io::Error::other(reason));
        }
        held.counter = Some(Task::start(self.count())?);
        Ok(Box::new(held))
    }

    /// If failed writes let another job take over, the next save finds that out.
    async fn count(self) -> io::Result<()> {
        let client = self.bucket.client.clone();
        for count in 1.. {
            tokio::time::sleep(self.bucket.beat).await;
            let beat = async {
                let seen = read(&*client, &self.key).await?;
                let is_holder = holder(&seen.line) == self.name.as_bytes();
                if is_holder {
                    let mode = PutMode::Update(seen.version);
                    client.put_opts(&self.key, self.line(count).into(), mode.into()).await?;
                }
                object_store::Result::<bool>::Ok(is_holder)
            };
            // One request that hangs must not use up all the counts that may be missed.
            if let Ok(Ok(false)) = tokio::time::timeout(2 * self.bucket.beat, beat).await {
                break;
            }
        }
        Ok(())
    }
}

struct Held {
    claimant: Claimant,
    counter: Option<Task<()>>,
}

impl Claim for Held {
    fn is_held(&self) -> io::Result<bool> {
        self.claimant.is_holder()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.counter = None;
        self.claimant.bucket = self.claimant.bucket.for_cleanup();
        if self.is_held().unwrap_or(false) {
            self.claimant.bucket.remove(&self.claimant.key).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::tests::store::bucket;

    fn take_from(bucket: &Bucket) -> Option<Box<dyn Claim>> {
        take(bucket.clone(), Key::from("claim"), None).unwrap()
    }

    #[test]
    fn of_jobs_that_start_together_one_gets_the_folder_and_frees_it_at_its_end() {
        let bucket = bucket();
        let claims = thread::scope(|scope| {
            [(); 6].map(|()| scope.spawn(|| take_from(&bucket))).map(|job| job.join().unwrap())
        });
        assert_eq!(claims.iter().flatten().count(), 1);
        drop(claims);
        assert!(bucket.list(&Key::default()).unwrap().is_empty());
    }

    #[test]
    fn a_silent_job_loses_its_folder_and_finds_that_out_when_it_wakes() {
        let bucket = bucket();
        let first =
            take_from(&Bucket { beat: Duration::from_secs(3600), ..bucket.clone() }).unwrap();
        let second = take_from(&Bucket { beat: Duration::from_millis(20), ..bucket }).unwrap();
        assert!(!first.is_held().unwrap());
        drop(first);
        assert!(second.is_held().unwrap());
    }

    #[test]
    fn only_a_process_of_this_host_is_known_to_have_ended() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let here = pid_space().unwrap();
        let has_ended = |space: &str, pid| has_ended_here(format!("{space}{pid} 1 - 0").as_bytes());
        assert!(has_ended(&here, child.id()));
        assert!(!has_ended(&here, std::process::id()));
        assert!(!has_ended("elsewhere:1:", child.id()));
    }
}
