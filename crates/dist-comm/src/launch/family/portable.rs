//! What any system says of processes, at more cost than `/proc`.

use sysinfo::{
    Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind,
};

use super::Member;

/// The living processes that are in one of `sessions`, or have `mark` in their environment.
pub(super) fn members(sessions: &[i32], mark: &str) -> Vec<Member> {
    let system = look_at(ProcessesToUpdate::All, UpdateKind::Always);
    let member = |found: &Process| {
        let pid = found.pid().as_u32() as i32;
        // SAFETY: the calls only take and return numbers. rustix's panic at the kernel's own 0.
        let (group, session) = unsafe { (libc::getpgid(pid), libc::getsid(pid)) };
        let is_alive = group > 0 && found.status() != ProcessStatus::Zombie;
        let is_ours = sessions.contains(&session) || found.environ().iter().any(|it| it == mark);
        (is_alive && is_ours).then_some(Member { group, session })
    };
    system.processes().values().filter_map(member).collect()
}

/// Whether `pid` has been stopped by a signal. Its descendants do not count, since finding them
/// several times a second would mean reading every process as often.
pub(super) fn is_stopped(pid: i32) -> bool {
    let pid = Pid::from_u32(pid as u32);
    let system = look_at(ProcessesToUpdate::Some(&[pid]), UpdateKind::Never);
    system.process(pid).is_some_and(|found| found.status() == ProcessStatus::Stop)
}

fn look_at(processes: ProcessesToUpdate<'_>, environment: UpdateKind) -> System {
    let mut system = System::new();
    let details = ProcessRefreshKind::nothing().without_tasks().with_environ(environment);
    system.refresh_processes_specifics(processes, false, details);
    system
}
