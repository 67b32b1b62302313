//! This host's ranks during one attempt: starts them, watches them, and clears them away.

use std::io::{self, PipeReader, PipeWriter};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use super::blames::Blames;
use super::events::Event;
use super::family::{self, Family};
use super::output::{can_break, notice, pump};
use super::protocol::End;
use super::{Blame, Job, LaunchError, Output, TOKEN_VARIABLE, fresh_token, is_portable};

/// After a failure, how long the other ranks have to notice it and say so themselves.
const LINGER: Duration = Duration::from_secs(2);
/// After a failure there is nothing to save, so the grace period is at most this.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(3);
/// A process that is stuck in the kernel outlives SIGKILL.
const KILL_LIMIT: Duration = Duration::from_secs(30);
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How long a rank may stay stopped while the others wait for it to regroup. The processes of a host
/// that is continued as a whole do not all wake at once.
const STOP_LIMIT_IN_REGROUP: Duration = Duration::from_secs(1);

pub(super) struct Workers<'a> {
    job: &'a Job,
    workers: Vec<Worker>,
    /// The number that the first of them has now. Their output's prefix follows it.
    first_rank: Arc<AtomicUsize>,
    family: Family,
    blames: Blames,
    token: String,
    pumps: Vec<JoinHandle<()>>,
    /// Dropping the writer tells the pumps that no more output will come.
    ended: (Arc<PipeReader>, PipeWriter),
    phase: Phase,
    /// The ranks have had SIGUSR1 or SIGUSR2.
    warned: bool,
    last_stop_check: Instant,
}

struct Worker {
    local_rank: usize,
    pid: Pid,
    is_running: bool,
    stopped_since: Option<Instant>,
    /// What to report if it ends by our signal.
    ended_by_us: Option<End>,
}

/// The phases only go forwards. Each but the first holds the time at which it began.
#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// Ranks are ending on SIGUSR1 or SIGUSR2, and some may still be saving.
    Warned(Instant),
    Lingering(Instant),
    Signalled {
        at: Instant,
        grace: Duration,
    },
    Killed(Instant),
}

impl<'a> Workers<'a> {
    pub(super) fn new(job: &'a Job, first_rank: usize) -> io::Result<Self> {
        let token = fresh_token()?;
        let (reader, writer) = io::pipe()?;
        Ok(Self {
            job,
            workers: Vec::new(),
            first_rank: Arc::new(first_rank.into()),
            family: Family::new(format!("{}={token}", TOKEN_VARIABLE)),
            blames: Blames::listen(&token, job.ranks)?,
            token,
            pumps: Vec::new(),
            ended: (Arc::new(reader), writer),
            phase: Phase::Running,
            warned: false,
            last_stop_check: Instant::now(),
        })
    }

    /// What only these ranks know, and what leads them to their launcher.
    pub(super) fn token(&self) -> &str {
        &self.token
    }

    pub(super) fn renumber(&self, first_rank: usize) {
        self.first_rank.store(first_rank, Relaxed);
    }

    /// Starts a rank, in the place of any that has ended with this local rank.
    pub(super) fn spawn(
        &mut self,
        local_rank: usize,
        mut command: Command,
        events: &Sender<Event>,
    ) -> io::Result<()> {
        for old in self.workers.extract_if(.., |worker| worker.local_rank == local_rank) {
            self.family.kill_session(old.pid);
        }
        command.env(TOKEN_VARIABLE, &self.token);
        let first_rank = self.first_rank.clone();
        let rank = move || first_rank.load(Relaxed) + local_rank;
        if rank() != 0 {
            command.stdin(Stdio::null());
        }
        let prefix = move || format!("[rank {}] ", rank());
        let prefix = (self.job.output == Output::Prefixed).then_some(prefix);
        // A rank that wrote to the launcher's pipe itself would die with the pipe's reader.
        if prefix.is_some() || can_break(io::stdout()) {
            command.stdout(Stdio::piped());
        }
        if prefix.is_some() || can_break(io::stderr()) {
            command.stderr(Stdio::piped());
        }
        let child = self.family.spawn(command)?;
        let pid = Pid::from_child(child);
        if let Some(stdout) = child.stdout.take() {
            let prefix = prefix.clone();
            let ended = Arc::clone(&self.ended.0);
            let copy = move || pump(stdout, io::stdout(), prefix, ended);
            self.pumps.push(thread::Builder::new().spawn(copy)?);
        }
        if let Some(stderr) = child.stderr.take() {
            let ended = Arc::clone(&self.ended.0);
            let copy = move || pump(stderr, io::stderr(), prefix, ended);
            self.pumps.push(thread::Builder::new().spawn(copy)?);
        }
        let events = events.clone();
        thread::Builder::new().spawn(move || {
            let _ = events.send(Event::Exited(pid, wait_without_reaping(pid)));
        })?;
        self.workers.push(Worker {
            local_rank,
            pid,
            is_running: true,
            stopped_since: None,
            ended_by_us: None,
        });
        Ok(())
    }

    /// The local rank of a process that has ended and what to report, if it is of this attempt.
    pub(super) fn exited(&mut self, pid: Pid, end: End) -> Option<(usize, End)> {
        let worker = self.workers.iter_mut().find(|worker| worker.pid == pid)?;
        worker.is_running = false;
        let is_our_doing = matches!(end, End::Killed(libc::SIGTERM | libc::SIGKILL));
        let end = worker.ended_by_us.take().filter(|_| is_our_doing).unwrap_or(end);
        Some((worker.local_rank, end))
    }

    /// Begins to clear the attempt away after a failure.
    pub(super) fn abort(&mut self, now: Instant) {
        if let Phase::Running | Phase::Warned(_) = self.phase {
            self.phase = Phase::Lingering(now);
            self.kill_stopped(now, Duration::ZERO);
        }
    }

    /// Passes on a signal that asks the ranks to end, unless they have had one.
    pub(super) fn interrupt(&mut self, signal: Signal, now: Instant) {
        match self.phase {
            Phase::Running | Phase::Warned(_) => self.ask_to_end(signal, now, self.job.grace),
            Phase::Lingering(_) => self.terminate(now),
            Phase::Signalled { .. } | Phase::Killed(_) => {}
        }
    }

    /// Passes on SIGUSR1 or SIGUSR2.
    pub(super) fn warn(&mut self, signal: Signal) {
        self.warned = true;
        self.family.signal(signal);
    }

    /// Starts the grace period, since a rank on some host has ended on `signal`.
    pub(super) fn end_on_warning(&mut self, signal: Signal, now: Instant) {
        if let Phase::Running = self.phase {
            if !self.warned {
                self.warn(signal);
            }
            self.phase = Phase::Warned(now);
        }
    }

    pub(super) fn signal(&self, signal: Signal) {
        self.family.signal(signal);
    }

    pub(super) fn kill(&mut self, now: Instant) {
        if !matches!(self.phase, Phase::Killed(_)) {
            self.mark_cleared();
            self.phase = Phase::Killed(now);
        }
        self.family.signal(Signal::KILL);
    }

    pub(super) fn is_ending(&self) -> bool {
        !matches!(self.phase, Phase::Running)
    }

    /// Lets time pass, and says whether the attempt is over on this host. It is not while a rank
    /// `may_be_replaced`.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        may_be_replaced: bool,
        is_regrouping: bool,
    ) -> bool {
        let ranks_ended = !may_be_replaced && self.workers.iter().all(|worker| !worker.is_running);
        if ranks_ended && self.family.is_gone() {
            return true;
        }
        match self.phase {
            // A wrapping shell dies of the signal, while the program under it saves.
            Phase::Running if ranks_ended && self.warned => self.phase = Phase::Warned(now),
            // What a rank left running may still be writing its output.
            Phase::Running if ranks_ended => self.phase = Phase::Lingering(now),
            Phase::Running if now - self.last_stop_check >= STOP_CHECK_INTERVAL => {
                let most = if is_regrouping { STOP_LIMIT_IN_REGROUP } else { Duration::MAX };
                self.kill_stopped(now, self.job.heartbeat_limit.min(most));
            }
            Phase::Lingering(since) if now - since >= LINGER => self.terminate(now),
            Phase::Warned(since) => self.kill_if_overdue(now, since, self.job.grace),
            Phase::Signalled { at, grace } => self.kill_if_overdue(now, at, grace),
            Phase::Killed(since) if now - since >= KILL_LIMIT => {
                notice(format_args!("a process is still there {KILL_LIMIT:?} after SIGKILL"));
                return true;
            }
            // Again, for any that were being forked.
            Phase::Killed(_) => self.kill(now),
            _ => {}
        }
        false
    }

    /// The local ranks that could not be killed, and the ranks' blames. Returns once all output has
    /// been passed on.
    pub(super) fn close(mut self) -> (Vec<usize>, Vec<Blame>) {
        drop((self.family, self.ended));
        self.pumps.into_iter().for_each(|pump| drop(pump.join()));
        let unkillable = self.workers.iter().filter(|worker| worker.is_running);
        (unkillable.map(|worker| worker.local_rank).collect(), self.blames.collect())
    }

    fn kill_if_overdue(&mut self, now: Instant, since: Instant, grace: Duration) {
        if now - since >= grace {
            notice(format_args!("killing the processes that did not end within {grace:?}"));
            self.kill(now);
        }
    }

    fn terminate(&mut self, now: Instant) {
        self.mark_cleared();
        self.ask_to_end(Signal::TERM, now, self.job.grace.min(GRACE_AFTER_FAILURE));
    }

    fn ask_to_end(&mut self, signal: Signal, now: Instant, grace: Duration) {
        self.family.signal(signal);
        // A stopped process acts on no signal until it is continued.
        self.family.signal(Signal::CONT);
        self.phase = Phase::Signalled { at: now, grace };
    }

    fn mark_cleared(&mut self) {
        for worker in &mut self.workers {
            worker.ended_by_us.get_or_insert(End::Cleared);
        }
    }

    /// Peers notice a stopped rank by its heartbeats, but a lone rank has none, and neither has a
    /// job whose ranks are all stopped.
    fn kill_stopped(&mut self, now: Instant, limit: Duration) {
        self.last_stop_check = now;
        for worker in self.workers.iter_mut().filter(|worker| worker.is_running) {
            let is_stopped = family::is_stopped(worker.pid.as_raw_pid());
            worker.stopped_since = is_stopped.then(|| worker.stopped_since.unwrap_or(now));
            if worker.stopped_since.is_some_and(|since| now - since >= limit) {
                worker.ended_by_us = Some(End::Stopped);
                self.family.kill_session(worker.pid);
            }
        }
    }
}

fn wait_without_reaping(pid: Pid) -> End {
    let mut options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    // macOS reports a stop whether it is asked to or not. Asking lets the tests on Linux see one.
    options.set(WaitIdOptions::STOPPED, is_portable());
    loop {
        let status = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
        match status.and_then(|status| status.ok_or(rustix::io::Errno::CHILD)) {
            Ok(status) => match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => return End::Exited(code as u8),
                (None, Some(signal)) => return End::Killed(signal),
                (None, None) => thread::sleep(STOP_CHECK_INTERVAL),
            },
            Err(error) => {
                return End::Unknown(LaunchError::cannot("learn how a rank ended", error));
            }
        }
    }
}
