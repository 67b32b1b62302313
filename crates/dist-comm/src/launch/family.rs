//! Finds and signals every process that descends from this host's ranks.
//!
//! Each rank leads a session of its own, so the terminal's Ctrl-C reaches the launcher alone, and
//! its descendants are in that session. One that left it is found by a mark in its environment.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal};

/// No code of ours runs when the launcher gets SIGKILL, and the kernel's parent-death signal
/// reaches only children. So this script waits, detached, for the launcher's socket to close.
const KEEPER: &str = r#"
trap '' HUP INT QUIT TERM
exec 3<&0
{
    read -r mark <&3 && [ -n "$mark" ] || exit
    while read -r line <&3; do
        [ "$line" = released ] && exit
        kill_list="$kill_list -$line"
    done
    [ -n "$kill_list" ] && kill -s KILL -- $kill_list
    for pass in 1 2 3; do
        for file in $(printf '%s\n' /proc/[0-9]*/environ | xargs grep -lszxF -e "$mark"); do
            file=${file#/proc/}
            kill -s KILL "${file%/environ}"
        done
    done
} &
"#;

pub(super) struct Family {
    /// `NAME=value`, in the environment of every rank and of nothing else.
    mark: String,
    /// Not reaped until the family is dropped, so that no stranger can get their ids.
    leaders: Vec<Child>,
    /// Absent on a system with no shell.
    keeper: Option<UnixStream>,
    launcher_started: u64,
}

/// What `/proc` says of a process.
struct Process {
    pid: i32,
    state: char,
    group: i32,
    session: i32,
    threads: usize,
    started: u64,
}

impl Family {
    pub(super) fn new(mark: String) -> Self {
        let keeper = start_keeper(&mark).ok();
        let launcher = Process::read(process::getpid().as_raw_pid());
        let launcher_started = launcher.map_or(0, |launcher| launcher.started);
        Self { mark, leaders: Vec::new(), keeper, launcher_started }
    }

    /// Starts a rank, which dies with the calling thread.
    pub(super) fn spawn(&mut self, mut command: Command) -> io::Result<&mut Child> {
        let launcher = process::getpid();
        let detach = move || {
            process::setsid()?;
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            let launcher_lives = process::getppid() == Some(launcher);
            if launcher_lives { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
        };
        // SAFETY: between fork and exec, `detach` makes three system calls and allocates nothing.
        let child = unsafe { command.pre_exec(detach) }.spawn()?;
        self.tell_keeper(&child.id().to_string());
        Ok(self.leaders.push_mut(child))
    }

    /// Sends `signal` once to every process.
    pub(super) fn signal(&self, signal: Signal) {
        let leaders = self.leaders.iter().map(|leader| leader.id() as i32);
        let groups: BTreeSet<_> = self.living().map(|found| found.group).chain(leaders).collect();
        groups.into_iter().for_each(|group| signal_group(group, signal));
    }

    /// Kills the session of one rank.
    pub(super) fn kill_session(&self, leader: Pid) {
        let members = self.living().filter(|found| found.session == leader.as_raw_pid());
        members.for_each(|member| signal_group(member.group, Signal::KILL));
    }

    pub(super) fn is_gone(&self) -> bool {
        self.living().next().is_none()
    }

    fn living(&self) -> impl Iterator<Item = Process> {
        let entries = fs::read_dir("/proc").into_iter().filter(|_| proc_is_ours());
        let entries = entries.flatten().flatten();
        let processes =
            entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?));
        let own_group = super::process_group().unwrap_or(0);
        processes.filter(move |found| {
            // The main thread of a dying process turns zombie before the others have ended.
            let is_alive = found.state != 'Z' || found.threads > 1;
            is_alive && found.group != own_group && self.includes(found)
        })
    }

    fn includes(&self, found: &Process) -> bool {
        let is_marked = || {
            let environment = fs::read(format!("/proc/{}/environ", found.pid)).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry == self.mark.as_bytes())
        };
        self.leaders.iter().any(|leader| leader.id() as i32 == found.session)
            || (found.started >= self.launcher_started && is_marked())
    }

    fn tell_keeper(&mut self, line: &str) {
        self.keeper.take_if(|keeper| keeper.write_all(format!("{line}\n").as_bytes()).is_err());
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.tell_keeper("released");
        if let Some(keeper) = &mut self.keeper {
            // Returns when the keeper has exited.
            let _ = keeper.read(&mut [0]);
        }
        for leader in &mut self.leaders {
            let _ = leader.try_wait();
        }
    }
}

/// A container that has process ids of its own may still see its host's `/proc`, whose numbers mean
/// other processes.
fn proc_is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|id| id.as_os_str() == &*std::process::id().to_string())
}

fn signal_group(group: i32, signal: Signal) {
    // Group 1 would mean every process. An error means that the group has just ended.
    if let Some(group) = Pid::from_raw(group.max(0)).filter(|group| !group.is_init()) {
        let _ = process::kill_process_group(group, signal);
    }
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

fn start_keeper(mark: &str) -> io::Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(Duration::from_secs(1)))?;
    ours.set_write_timeout(Some(Duration::from_secs(1)))?;
    // A clean environment keeps it from being swept up by a launcher further out.
    Command::new("/bin/sh")
        .args(["-c", KEEPER])
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .current_dir("/")
        .process_group(0)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()?;
    ours.write_all(format!("{mark}\n").as_bytes())?;
    Ok(ours)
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
