//! Everything that wakes a launcher arrives on one channel.

use std::io;
use std::net::SocketAddr;
use std::thread;

use crossbeam_channel::Sender;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGXCPU};
use rustix::process::Pid;
use signal_hook::iterator::{Handle, Signals};

use super::link::Link;
use super::node::LinkId;
use super::protocol::{End, Message};
use super::seats::News;

const ENDING: [i32; 5] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGXCPU];

pub(super) fn asks_to_end(signal: i32) -> bool {
    ENDING.contains(&signal)
}

pub(super) enum Event {
    Signal(i32),
    Exited(Pid, End),
    /// From the rank that has this ticket.
    Rank(usize, News),
    Connected(Link),
    /// A dial has failed.
    Unreachable(SocketAddr, io::Error),
    Received(LinkId, Message),
    /// A link has ended for `reason`. The `kind` of an orderly end is `UnexpectedEof`.
    Closed {
        id: LinkId,
        reason: String,
        kind: io::ErrorKind,
    },
    /// The master's addresses, if it has any now.
    LookedUp(Option<Vec<SocketAddr>>),
}

/// Turns signals into events until it is dropped.
pub(super) struct SignalWatch(Handle);

impl SignalWatch {
    pub(super) fn start(events: Sender<Event>) -> io::Result<Self> {
        // Under `nohup`, a closed terminal must not end the job. The ranks inherit an ignored
        // signal only as long as the launcher leaves it alone.
        let watched = ENDING.into_iter().chain([SIGTSTP, SIGUSR1, SIGUSR2]);
        let mut signals = Signals::new(watched.filter(|&signal| !is_ignored(signal)))?;
        let handle = signals.handle();
        thread::Builder::new().spawn(move || {
            let _ =
                signals.forever().try_for_each(|signal| events.send(Event::Signal(signal)).ok());
        })?;
        Ok(Self(handle))
    }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        self.0.close();
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with a null new action the call only fills it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
