//! What all the groups of one job share: the mailbox, the waits on it, and the thread that keeps
//! messages moving, sends heartbeats and watches over blocking calls.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use dist_core::BufferPool;
use parking_lot::{Mutex, MutexGuard};

use super::mailbox::{Address, Mailbox, Note, Slot};
use super::raw::Comm;
use super::runtime::{self, UNFINISHED};
use crate::backend::{COLLECTIVE_TAG, Payload};
use crate::collective::signature::Signature;
use crate::{Error, Options, Result};

/// A wait yields for this long, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);
const BUSY_TICK: Duration = Duration::from_micros(500);
const IDLE_TICK: Duration = Duration::from_millis(10);
/// How long messages that are on their way get to overtake bad news.
const LINGER: Duration = Duration::from_millis(300);
/// After a failure, how long a blocking call may go on and how long a rank waits for goodbyes.
const AFTER_FAILURE: Duration = Duration::from_secs(5);
const POOLED_BYTES: usize = 8 << 20;

/// Closes the session when the last group lets go of it.
pub(super) struct Owner {
    pub(super) session: Arc<Session>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

pub(super) struct Session {
    mailbox: Mutex<Mailbox>,
    /// The blocking MPI calls under way: the group, the call, and when it began.
    blocking: Mutex<Vec<(u64, Signature, Instant)>>,
    pub(super) pool: BufferPool,
    pub(super) options: Options,
    /// The most bytes in one MPI call.
    pub(super) piece_bytes: usize,
    rank: usize,
    size: usize,
}

/// What a wait is for.
#[derive(Clone)]
pub(super) struct Awaited {
    pub(super) slot: Slot,
    pub(super) address: Address,
    pub(super) operation: &'static str,
    /// For a lone blocking send, the tag of its body.
    pub(super) blocking_send: Option<c_int>,
}

impl Owner {
    pub(super) fn open(comm: Comm, options: &Options, piece_bytes: usize) -> Result<Self> {
        let session = Arc::new(Session {
            rank: comm.rank,
            size: comm.size,
            mailbox: Mutex::new(Mailbox::new(comm, piece_bytes)?),
            blocking: Mutex::default(),
            pool: BufferPool::new(POOLED_BYTES),
            options: options.clone(),
            piece_bytes,
        });
        runtime::register(&session);
        UNFINISHED.fetch_add(1, SeqCst);
        let ((stop, stopped), shared) = (bounded(0), session.clone());
        let thread =
            thread::Builder::new().name("dist-mpi".into()).spawn(move || shared.tend(&stopped));
        let thread = thread.map_err(|error| Error::system("starting the thread for MPI", error))?;
        Ok(Self { session, thread: Some((stop, thread)) })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let session = &self.session;
        let all_left = session.say_goodbye().and_then(|()| session.await_goodbyes()) == Ok(true);
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            _ = thread.join();
        }
        let dropped = Error::invalid("mpi", "the group has been dropped");
        if session.close(dropped).is_ok() && all_left {
            UNFINISHED.fetch_sub(1, SeqCst);
        }
    }
}

impl Session {
    /// MPI may be called for as long as this is held.
    pub(super) fn mailbox(&self) -> Result<MutexGuard<'_, Mailbox>> {
        let mailbox = self.mailbox.lock();
        mailbox.closed.clone().map_or(Ok(mailbox), Err)
    }

    /// After this the session never calls MPI, and whoever tries gets `reason`.
    pub(super) fn close(&self, reason: Error) -> Result<()> {
        self.mailbox()?.close(reason)
    }

    /// The mailbox, unless the job has failed.
    pub(super) fn sound_mailbox(&self) -> Result<MutexGuard<'_, Mailbox>> {
        let mailbox = self.mailbox()?;
        mailbox.failure.clone().map_or(Ok(mailbox), |(error, _)| Err(error))
    }

    /// The mailbox, brought up to date.
    pub(super) fn polled(&self) -> Result<MutexGuard<'_, Mailbox>> {
        let mut mailbox = self.mailbox()?;
        if let Err(error) = mailbox.poll() {
            mailbox.fail(error);
        }
        Ok(mailbox)
    }

    pub(super) fn wait(&self, awaited: &Awaited) -> Result<Box<dyn Payload>> {
        let Address { peer, tag, .. } = awaited.address;
        let (start, mut doomed_since, mut has_told) = (Instant::now(), None, false);
        loop {
            let mailbox = self.polled();
            if let Some(data) = awaited.slot.lock().take() {
                return Ok(data);
            }
            let mut mailbox = mailbox?;
            // A rank that gave up matching a call too soon could strand others in MPI's collective.
            if let Some((error, _)) = mailbox.failure.as_ref().filter(|_| tag != COLLECTIVE_TAG) {
                return Err(error.clone());
            }
            let waited = start.elapsed();
            if let Some(body_tag) = awaited.blocking_send.filter(|_| !has_told && waited >= LINGER)
            {
                mailbox.send_note(peer, &Note::Blocked { body_tag })?;
                has_told = true;
            }
            // The peer's own wait shows that it has not matched our send either.
            let doom = if has_told && mailbox.holds_up(peer) {
                Some(Error::Deadlock { ranks: [self.rank.min(peer), self.rank.max(peer)] })
            } else if mailbox.gone.contains(&peer) && !mailbox.is_arriving(&awaited.slot) {
                let reason = format!("it left while rank {} waited for it", self.rank);
                Some(Error::Lost { rank: peer, reason })
            } else {
                mailbox.failure.clone().map(|(error, _)| error)
            };
            doomed_since = doom.as_ref().map(|_| doomed_since.unwrap_or(waited));
            if let Some((error, _)) =
                doom.zip(doomed_since.filter(|&since| waited - since >= LINGER))
            {
                return Err(mailbox.fail(error));
            }
            if waited >= self.options.timeout {
                let (operation, limit) = (awaited.operation.into(), self.options.timeout);
                return Err(Error::Timeout { operation, ranks: vec![peer], limit });
            }
            drop(mailbox);
            pause(waited);
        }
    }

    /// Those of `members` that have not entered this rank's latest collective in `group`.
    pub(super) fn laggards(&self, group: u64, members: &[usize]) -> Result<Vec<usize>> {
        let others = || members.iter().copied().filter(|&member| member != self.rank);
        others().try_for_each(|to| self.mailbox()?.send_note(to, &Note::RollCall { group }))?;
        let start = Instant::now();
        loop {
            let mailbox = self.sound_mailbox()?;
            let entered = |rank| mailbox.entered.get(&(group, rank));
            if others().all(|rank| entered(rank).is_some()) || start.elapsed() >= AFTER_FAILURE {
                return Ok(others().filter(|&rank| entered(rank) < entered(self.rank)).collect());
            }
            drop(mailbox);
            thread::sleep(IDLE_TICK);
        }
    }

    /// Runs a blocking MPI call that every rank is known to be making.
    pub(super) fn watch<R>(&self, group: u64, call: Signature, blocking: impl FnOnce() -> R) -> R {
        self.blocking.lock().push((group, call, Instant::now()));
        let result = blocking();
        self.blocking.lock().retain(|&(other, ..)| other != group);
        result
    }

    pub(super) fn say_goodbye(&self) -> Result<()> {
        let mut mailbox = self.mailbox()?;
        if !mailbox.gone.insert(self.rank) {
            return Ok(());
        }
        let mut others = (0..self.size).filter(|&to| to != self.rank);
        others.try_for_each(|to| mailbox.send_note(to, &Note::Goodbye))
    }

    /// Waits for the other ranks' goodbyes, so that no message is left on its way. Says whether
    /// they all came.
    pub(super) fn await_goodbyes(&self) -> Result<bool> {
        let start = Instant::now();
        loop {
            let mailbox = self.polled()?;
            if mailbox.gone.len() == self.size && !mailbox.has_notes_to_send() {
                return Ok(true);
            }
            let limit = match &mailbox.failure {
                Some((Error::Unresponsive { .. }, _)) => LINGER,
                Some(_) => AFTER_FAILURE,
                None => self.options.timeout,
            };
            let since = mailbox.failure.as_ref().map_or(start, |&(_, at)| at.max(start));
            if since.elapsed() >= limit {
                // With no failure the others are alive and busy, and will finalize in their time.
                return Ok(mailbox.failure.is_none());
            }
            drop(mailbox);
            thread::sleep(BUSY_TICK);
        }
    }

    /// Each rank sends heartbeats to the next and listens for those of the one before.
    fn tend(&self, stop: &Receiver<()>) {
        let (next, previous) =
            ((self.rank + 1) % self.size, (self.rank + self.size - 1) % self.size);
        let limit = self.options.heartbeat;
        let (mut tick, mut last_tick, mut last_sent) = (BUSY_TICK, Instant::now(), Instant::now());
        while stop.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
            let Ok(mut mailbox) = self.polled() else { return };
            let now = Instant::now();
            // If this process was held up, that says nothing about its neighbour.
            if now - std::mem::replace(&mut last_tick, now) >= limit / 2 || self.size == 1 {
                mailbox.last_heartbeat = now;
            }
            if now - mailbox.last_heartbeat >= limit && !mailbox.gone.contains(&previous) {
                mailbox.fail(Error::Unresponsive { rank: previous, limit });
            }
            if now - last_sent >= limit / 8 && self.size > 1 && !mailbox.gone.contains(&self.rank) {
                last_sent = now;
                if let Err(error) = mailbox.send_note(next, &Note::Heartbeat) {
                    mailbox.fail(error);
                }
            }
            self.end_stalled_calls(&mut mailbox, now);
            tick = if mailbox.is_busy() { BUSY_TICK } else { IDLE_TICK };
        }
    }

    fn end_stalled_calls(&self, mailbox: &mut Mailbox, now: Instant) {
        let Some(&(_, call, began)) = self.blocking.lock().first() else { return };
        let limit = self.options.timeout;
        match &mailbox.failure {
            Some((error, at)) if now - began.max(*at) >= AFTER_FAILURE => runtime::give_up(error),
            None if now - began >= limit => {
                let operation = format!("{call} on rank {}", self.rank);
                mailbox.fail(Error::system(
                    operation,
                    format_args!("MPI did not end it in {limit:?}"),
                ));
            }
            _ => {}
        }
    }
}

fn pause(waited: Duration) {
    if waited < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
}
