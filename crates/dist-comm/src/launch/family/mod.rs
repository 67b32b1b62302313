//! Finds and signals every process that descends from this host's ranks.
//!
//! Each rank leads a session of its own, so the terminal's Ctrl-C reaches the launcher alone, and
//! its descendants are in that session. One that left it is found by a mark in its environment.

mod portable;
mod procfs;

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal};

use super::is_portable;

/// No code of ours runs when the launcher gets SIGKILL, and the parent-death signal reaches
/// only children, and only on Linux. So this script waits, detached, for the launcher's socket to
/// close. Its argument says where to look for the mark.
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
        if [ "$1" = ps ]; then
            command -p ps axeww -o pid= -o command= | while read -r pid words; do
                case " $words " in *" $mark "*) kill -s KILL "$pid" ;; esac
            done
            continue
        fi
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
}

/// A living process of the family.
struct Member {
    group: i32,
    session: i32,
}

impl Family {
    pub(super) fn new(mark: String) -> Self {
        let keeper = start_keeper(&mark).ok();
        Self { mark, leaders: Vec::new(), keeper }
    }

    /// Starts a rank. On Linux it dies with the calling thread.
    pub(super) fn spawn(&mut self, mut command: Command) -> io::Result<&mut Child> {
        let launcher = process::getpid();
        #[cfg(target_os = "linux")]
        let has_death_signal = !is_portable();
        let detach = move || {
            process::setsid()?;
            #[cfg(target_os = "linux")]
            if has_death_signal {
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
            }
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

    fn living(&self) -> impl Iterator<Item = Member> {
        let sessions: Vec<_> = self.leaders.iter().map(|leader| leader.id() as i32).collect();
        let members = if is_portable() { portable::members } else { procfs::members };
        let own_group = super::process_group().unwrap_or(0);
        members(&sessions, &self.mark).into_iter().filter(move |found| found.group != own_group)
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

fn signal_group(group: i32, signal: Signal) {
    // Group 1 would mean every process. An error means that the group has just ended.
    if let Some(group) = Pid::from_raw(group.max(0)).filter(|group| !group.is_init()) {
        let _ = process::kill_process_group(group, signal);
    }
}

/// Whether the rank `pid` has been stopped by a signal.
pub(super) fn is_stopped(pid: i32) -> bool {
    if is_portable() { portable::is_stopped(pid) } else { procfs::is_stopped(pid) }
}

fn start_keeper(mark: &str) -> io::Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(Duration::from_secs(1)))?;
    ours.set_write_timeout(Some(Duration::from_secs(1)))?;
    // A clean environment keeps it from being swept up by a launcher further out.
    Command::new("/bin/sh")
        .args(["-c", KEEPER, "distkit-keeper", if is_portable() { "ps" } else { "proc" }])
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
