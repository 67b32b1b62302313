//! What Linux says of memory. Elsewhere, nothing is known.

/// The bytes on the line `key:` of a file in `/proc`.
fn bytes_in(file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// The host's memory and swap.
pub(crate) fn installed() -> Option<u64> {
    Some(bytes_in("/proc/meminfo", "MemTotal")? + bytes_in("/proc/meminfo", "SwapTotal")?)
}

/// This process's peak resident memory. A page that it shares with other ranks counts in part, so
/// that over all of them it counts once.
pub(crate) fn peak_resident() -> Option<u64> {
    let mapped = bytes_in("/proc/self/status", "RssShmem").unwrap_or(0);
    let own = bytes_in("/proc/self/smaps_rollup", "Pss_Shmem").unwrap_or(mapped);
    Some(bytes_in("/proc/self/status", "VmHWM")?.saturating_sub(mapped.saturating_sub(own)))
}
