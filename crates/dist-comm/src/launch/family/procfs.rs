//! What Linux's `/proc` says of processes.

use std::fs;

use super::Member;

struct Process {
    pid: i32,
    state: char,
    group: i32,
    session: i32,
    threads: usize,
    started: u64,
}

/// The living processes that are in one of `sessions`, or have `mark` in their environment.
pub(super) fn members(sessions: &[i32], mark: &str) -> Vec<Member> {
    let launcher = Process::read(std::process::id() as i32);
    let launcher_started = launcher.map_or(0, |launcher| launcher.started);
    let is_marked = |found: &Process| {
        let environment = fs::read(format!("/proc/{}/environ", found.pid)).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
    };
    let entries = fs::read_dir("/proc").into_iter().filter(|_| proc_is_ours());
    entries
        .flatten()
        .flatten()
        .filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?))
        // The main thread of a dying process turns zombie before the others have ended.
        .filter(|found| found.state != 'Z' || found.threads > 1)
        .filter(|found| {
            sessions.contains(&found.session)
                || (found.started >= launcher_started && is_marked(found))
        })
        .map(|found| Member { group: found.group, session: found.session })
        .collect()
}

/// A container that has process ids of its own may still see its host's `/proc`, whose numbers mean
/// other processes.
fn proc_is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|id| id.as_os_str() == &*std::process::id().to_string())
}

/// Whether `pid` or a descendant has been stopped by a signal. A debugger's stop does not count.
pub(super) fn is_stopped(pid: i32) -> bool {
    if !proc_is_ours() {
        return false;
    }
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    Process::read(pid).is_some_and(|found| found.state == 'T')
        || children.unwrap_or_default().split_whitespace().flat_map(str::parse).any(is_stopped)
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The second field, the name, is in parentheses and may hold any byte.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3);
        Some(Self {
            pid,
            state: field(3)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            threads: field(20)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
        })
    }
}
