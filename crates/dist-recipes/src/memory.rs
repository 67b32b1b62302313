//! What the operating system says of memory.

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes on the line `key:` of a file in `/proc`.
#[cfg(not(target_os = "macos"))]
fn bytes_in(file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// The memory that this process's container or Slurm job may use, or else the host's, and swap.
pub(crate) fn installed() -> Option<u64> {
    let own = sysinfo::get_current_pid().ok()?;
    let mut system = System::new();
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    // A container under cgroup v1 sees its own cgroup as the root.
    let limits = system.process(own).and_then(Process::cgroup_limits).or(system.cgroup_limits());
    let memory = limits.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| memory + system.total_swap())
}

/// This process's peak resident memory. A page that it shares with other ranks counts in part, so
/// that over all of them it counts once.
#[cfg(not(target_os = "macos"))]
pub(crate) fn peak_resident() -> Option<u64> {
    let mapped = bytes_in("/proc/self/status", "RssShmem").unwrap_or(0);
    let own = bytes_in("/proc/self/smaps_rollup", "Pss_Shmem").unwrap_or(mapped);
    Some(bytes_in("/proc/self/status", "VmHWM")?.saturating_sub(mapped.saturating_sub(own)))
}

/// This process's peak resident memory. A page that it shares with other ranks counts in full.
#[cfg(target_os = "macos")]
pub(crate) fn peak_resident() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};

    // macOS counts this in bytes.
    getrusage(UsageWho::RUSAGE_SELF).ok()?.max_rss().try_into().ok()
}
