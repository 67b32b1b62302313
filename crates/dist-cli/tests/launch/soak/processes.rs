//! What a run has alive on this machine.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

/// A variable that holds a run's folder, which every process of the run inherits.
pub(crate) const MARK: &str = "SOAK_RUN";

/// Finds the processes that this test started for one run, those that lost their parent too.
pub(super) struct Processes(String);

impl Processes {
    pub(super) fn of(folder: &Path) -> Self {
        Self(format!("{MARK}={}", folder.display()))
    }

    pub(super) fn all(&self) -> Vec<i32> {
        self.with_variable("")
    }

    pub(super) fn ranks(&self) -> Vec<i32> {
        self.with_variable("LOCAL_RANK=")
    }

    fn with_variable(&self, start: &str) -> Vec<i32> {
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        Vec::from_iter(pids.filter(|pid| {
            let all = std::fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default();
            all.split('\0').any(|it| it == self.0)
                && all.split('\0').any(|it| it.starts_with(start))
        }))
    }

    /// Does nothing if the process has ended, as it may when several are killed.
    pub(super) fn signal(&self, pid: i32, signal: Signal) {
        if self.all().contains(&pid) {
            _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.all().into_iter().for_each(|pid| self.signal(pid, Signal::KILL));
    }
}

/// The named shared memory of the machine, POSIX's and System V's.
pub(super) fn shared_memory() -> BTreeSet<String> {
    let files = std::fs::read_dir("/dev/shm").unwrap().flatten();
    let segments = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let segments = segments.lines().filter_map(|line| line.split_whitespace().nth(1));
    files.map(|file| file.path().display().to_string()).chain(segments.map(String::from)).collect()
}
