//! Moves the messages of one group, on whichever thread has time.
//!
//! A caller that waits does the work itself. While none does, a background thread does. Of the
//! threads with nothing to do, one polls the links and the others wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::PollFlags;

use super::frame::Channel;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::transfer::{Buffer, Label, Transfers};
use crate::backend::{Envelope, Traffic};
use crate::job::{Endpoint, Lane, Stall};
use crate::net::TICK;
use crate::transport::Site;
use crate::transport::link::{Interest, Link};
use crate::{Error, Result};

/// The most that a rank holds of messages with no receive, over all its peers and from one.
const WINDOW_BYTES_PER_RANK: usize = 12 << 20;
const WINDOW_BYTES: std::ops::RangeInclusive<usize> = 512 << 10..=4 << 20;
/// How often a receive looks for the peer's first connection.
const DIAL_TICK: Duration = Duration::from_millis(1);
/// Lets another thread of either rank post the receive that ends what looks like a deadlock.
const DEADLOCK_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Engine {
    pub(super) site: Arc<Site>,
    pub(super) state: Mutex<State>,
    /// Something has moved, or the poller has stopped.
    changed: Condvar,
    /// There may be work for the background thread.
    pub(super) unattended: Condvar,
    /// Wakes the thread that polls, which watches `bell`.
    ringer: Endpoint,
    bell: Arc<Endpoint>,
    window: usize,
}

/// Peers are numbered as in the whole job.
#[derive(Default)]
pub(super) struct State {
    pub(super) transfers: Transfers,
    pub(super) outboxes: BTreeMap<usize, Outbox>,
    inboxes: BTreeMap<usize, Inbox>,
    waiters: usize,
    polling: bool,
    pub(super) closing: bool,
}

type Guard<'a> = MutexGuard<'a, State>;

impl State {
    fn links(&mut self) -> impl Iterator<Item = (Interest, &mut Link)> {
        let outgoing = self.outboxes.values_mut().map(|it| (it.interest(), &mut it.channel.link));
        let incoming = self.inboxes.values_mut();
        outgoing
            .chain(incoming.filter_map(|it| Some((it.interest(), &mut it.channel.as_mut()?.link))))
    }

    fn awaits_a_dial(&self) -> bool {
        self.inboxes.values().any(|inbox| inbox.channel.is_none() && inbox.expects_data())
    }

    fn has_work(&mut self) -> bool {
        self.awaits_a_dial() || self.links().any(|(interest, _)| interest.read || interest.write)
    }
}

impl Engine {
    pub(super) fn new(site: Arc<Site>) -> Result<Self> {
        let [ringer, bell] = Endpoint::pair(site.job.is_of_threads())
            .map_err(|error| Error::system("preparing for messages", error))?;
        let window = WINDOW_BYTES_PER_RANK / site.topology.size();
        let window = window.clamp(*WINDOW_BYTES.start(), *WINDOW_BYTES.end());
        let (state, changed, unattended) = Default::default();
        Ok(Self { site, state, changed, unattended, ringer, bell: Arc::new(bell), window })
    }

    /// Returns the number of the transfer. A `blocking` send has no receive beside it.
    pub(super) fn post_send(
        &self,
        state: &mut Guard<'_>,
        to: Envelope,
        buffer: Buffer,
        blocking: bool,
    ) -> Result<u64> {
        let (job, peer) = (&self.site.job, self.site.topology.job_rank(to.peer));
        if job.health.has_left(peer) {
            return Err(job.health.lose(peer, "it left"));
        }
        let State { transfers, outboxes, .. } = &mut **state;
        let outbox = match outboxes.get_mut(&peer) {
            Some(outbox) => outbox,
            None => {
                let link = Link::dial(&self.site, to.peer, self.lane())?;
                outboxes.entry(peer).or_insert(Outbox::new(link, self.window))
            }
        };
        let (id, label) = transfers.add(true, Envelope { peer, ..to }, buffer);
        outbox.post(id, label, blocking, transfers);
        self.site.count(Traffic { steps: 1, bytes_sent: label.len as u64, bytes_received: 0 });
        self.tell_sleepers(state);
        Ok(id)
    }

    /// `steps` is 0 for a receive that goes with a send.
    pub(super) fn post_recv(
        &self,
        state: &mut Guard<'_>,
        from: Envelope,
        buffer: Buffer,
        steps: u64,
    ) -> u64 {
        let peer = self.site.topology.job_rank(from.peer);
        let State { transfers, inboxes, .. } = &mut **state;
        let (id, label) = transfers.add(false, Envelope { peer, ..from }, buffer);
        let inbox = inboxes.entry(peer).or_insert_with(|| Inbox::new(self.window));
        inbox.post(id, from.tag, transfers, &self.site.job);
        self.site.count(Traffic { steps, bytes_sent: 0, bytes_received: label.len as u64 });
        self.tell_sleepers(state);
        id
    }

    /// Hands what is left to the background thread.
    pub(super) fn step_away(&self, state: &mut Guard<'_>) {
        if state.waiters == 0 && state.has_work() {
            self.unattended.notify_one();
        }
    }

    /// Moves what can be moved now, and says whether that was anything.
    pub(super) fn progress(&self, state: &mut Guard<'_>) -> bool {
        let job = &*self.site.job;
        if job.health.check().is_err() {
            return false;
        }
        let State { transfers, outboxes, inboxes, closing, .. } = &mut **state;
        let mut moved = false;
        for (&peer, outbox) in &mut *outboxes {
            moved |= outbox.progress(transfers);
            // Two ranks that each wait to send must each read what the other has sent.
            let listening = outbox.blocked.is_some() || *closing && outbox.interest().write;
            inboxes.entry(peer).or_insert_with(|| Inbox::new(self.window)).listening = listening;
        }
        for (&peer, inbox) in inboxes {
            if inbox.channel.is_none() && (inbox.listening || inbox.expects_data()) {
                let contact = job.directory.take(peer, self.lane(), Duration::ZERO);
                let link = contact.map(|it| Link::new(&self.site, &self.lane(), it, false));
                inbox.channel = link.map(Channel::new);
            }
            moved |= inbox.progress(transfers, job);
        }
        if moved {
            self.tell_sleepers(state);
        }
        moved
    }

    /// Waits until the transfer `id` is done.
    pub(super) fn wait(&self, state: &mut Guard<'_>, id: u64) -> Result<()> {
        let (job, mut stuck_since) = (&*self.site.job, None);
        let mut stall = Stall::new(job);
        state.waiters += 1;
        let result = loop {
            let label = match state.transfers.get(id) {
                Ok(transfer) if !transfer.done => transfer.label,
                _ => break Ok(()),
            };
            if self.progress(state) {
                stall = Stall::new(job);
                MutexGuard::bump(state);
            } else if MutexGuard::unlocked(state, || stall.spin()) {
                continue;
            } else if state.transfers.get(id).is_ok_and(|transfer| !transfer.done) {
                let checked = stall
                    .check(label.envelope.peer, &label)
                    .and_then(|()| self.check_peer(state, id, label))
                    .and_then(|()| self.check_deadlock(state, id, label, &mut stuck_since));
                if checked.is_err() {
                    break checked;
                }
                if self.sleep(state, id) {
                    stall = Stall::new(job);
                }
            }
        };
        state.waiters -= 1;
        result
    }

    /// Fails the job if the unfinished transfer's peer can no longer do its part.
    pub(super) fn check_peer(&self, state: &mut Guard<'_>, id: u64, label: Label) -> Result<()> {
        let (health, peer) = (&self.site.job.health, label.envelope.peer);
        // A peer may dial, send and leave, so look for its connection after hearing that it left.
        let left = health.has_left(peer);
        if left {
            self.progress(state);
        }
        let done = state.transfers.get(id).is_ok_and(|transfer| transfer.done);
        let channel = match label.sends {
            true => state.outboxes.get(&peer).map(|outbox| &outbox.channel),
            false => state.inboxes.get(&peer).and_then(|inbox| inbox.channel.as_ref()),
        };
        match channel.map(|channel| &channel.broken) {
            Some(Some(error)) if !done => Err(health.lose_link(peer, error, label)),
            None if left && !done => Err(health.lose(peer, format_args!("it left during {label}"))),
            _ => Ok(()),
        }
    }

    fn check_deadlock(
        &self,
        state: &mut Guard<'_>,
        id: u64,
        label: Label,
        since: &mut Option<Instant>,
    ) -> Result<()> {
        let (job, peer) = (&self.site.job, label.envelope.peer);
        let State { outboxes, inboxes, .. } = &mut **state;
        let blocked = outboxes.get(&peer).filter(|outbox| outbox.blocked == Some(id));
        let facing = blocked.is_some_and(|outbox| {
            inboxes.get_mut(&peer).is_some_and(Inbox::report_stuck) && outbox.stuck == Some(id)
        });
        if !facing {
            *since = None;
        } else if since.get_or_insert_with(Instant::now).elapsed() > DEADLOCK_GRACE {
            let ranks = [peer.min(job.rank()), peer.max(job.rank())];
            return Err(job.health.fail(Error::Deadlock { ranks }));
        }
        Ok(())
    }

    /// The background thread's life.
    pub(super) fn attend(&self) {
        let state = &mut self.state.lock();
        while !state.closing {
            if state.waiters > 0 || self.site.job.health.check().is_err() || !state.has_work() {
                self.unattended.wait(state);
            } else if self.progress(state) {
                MutexGuard::bump(state);
            } else {
                self.sleep(state, 0);
            }
        }
    }

    /// Sleeps for up to a tick, unless the transfer `id` is done or a last attempt moves
    /// something, and says whether anything moved.
    pub(super) fn sleep(&self, state: &mut Guard<'_>, id: u64) -> bool {
        if state.transfers.get(id).is_ok_and(|transfer| transfer.done) {
            return true;
        }
        if state.polling {
            self.changed.wait_for(state, TICK);
            return false;
        }
        let arm =
            |(interest, link): (Interest, &mut Link)| (link.endpoint.clone(), link.arm(interest));
        let armed = state.links().map(arm).filter(|(_, events)| !events.is_empty());
        let armed: Vec<_> = armed.chain([(self.bell.clone(), PollFlags::IN)]).collect();
        let limit = if state.awaits_a_dial() { DIAL_TICK } else { TICK };
        let mut ready = Vec::new();
        let moved = self.progress(state);
        if !moved {
            state.polling = true;
            ready = MutexGuard::unlocked(state, || Endpoint::wait(&armed, limit));
            state.polling = false;
            if ready.last() == Some(&true) {
                self.bell.clear_wake_ups();
            }
            self.changed.notify_all();
        }
        let ready = armed.iter().zip(ready).filter(|(_, is_ready)| *is_ready);
        let ready: Vec<_> = ready.map(|((endpoint, _), _)| Arc::as_ptr(endpoint)).collect();
        for (_, link) in state.links() {
            link.disarm(ready.contains(&Arc::as_ptr(&link.endpoint)));
        }
        moved
    }

    pub(super) fn tell_sleepers(&self, state: &State) {
        if state.polling {
            self.ringer.wake();
        }
        self.changed.notify_all();
    }

    fn lane(&self) -> Lane {
        Lane::Messages(self.site.path.clone())
    }
}
