//! Tagged messages.
//!
//! A short message is sent at once, within a window of credit that bounds what its receiver must
//! hold. Any other is offered, and sent when its receive asks for it. So a message with no
//! receive never blocks those behind it, and never takes memory of its size.

mod engine;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod inbox;
mod outbox;
mod transfer;

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use self::engine::{Engine, State};
use self::transfer::Buffer;
use super::Site;
use crate::backend::{Envelope, Payload, Request};
use crate::{Error, Result};

/// The longest message that is sent before its receive is posted.
const EAGER_BYTES: usize = 256 << 10;

/// What an eager message takes from the window. Empty ones take memory too.
fn charge(len: usize) -> usize {
    len + 64
}

pub(super) struct Mailbox {
    site: Arc<Site>,
    /// Started by the first message.
    running: Mutex<Option<(Arc<Engine>, JoinHandle<()>)>>,
}

impl Mailbox {
    pub(super) fn new(site: Arc<Site>) -> Self {
        Self { site, running: Mutex::new(None) }
    }

    pub(super) fn start_send(
        &self,
        to: Envelope,
        data: Box<dyn Payload>,
    ) -> Result<Box<dyn Request>> {
        self.start(|engine, state| engine.post_send(state, to, Buffer::Owned(data), false))
    }

    pub(super) fn start_recv(
        &self,
        from: Envelope,
        data: Box<dyn Payload>,
    ) -> Result<Box<dyn Request>> {
        self.start(|engine, state| Ok(engine.post_recv(state, from, Buffer::Owned(data), 1)))
    }

    pub(super) fn send_recv(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        let engine = &*self.engine()?;
        let mut loan = Loan { engine, state: engine.state.lock(), ids: [None; 2] };
        if let Some((to, data)) = send {
            loan.ids[0] = Some(engine.post_send(
                &mut loan.state,
                to,
                Buffer::Source(data),
                recv.is_none(),
            )?);
        }
        if let Some((from, data)) = recv {
            let steps = send.is_none().into();
            loan.ids[1] =
                Some(engine.post_recv(&mut loan.state, from, Buffer::Target(data), steps));
        }
        loan.ids.into_iter().flatten().try_for_each(|id| engine.wait(&mut loan.state, id))
    }

    fn start(
        &self,
        post: impl FnOnce(&Engine, &mut MutexGuard<'_, State>) -> Result<u64>,
    ) -> Result<Box<dyn Request>> {
        let engine = self.engine()?;
        let mut state = engine.state.lock();
        let id = post(&engine, &mut state)?;
        engine.progress(&mut state);
        engine.step_away(&mut state);
        drop(state);
        Ok(Box::new(Ticket { engine, id }))
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        self.site.job.health.check()?;
        let mut running = self.running.lock();
        if let Some((engine, _)) = &*running {
            return Ok(engine.clone());
        }
        let engine = Arc::new(Engine::new(self.site.clone())?);
        let attendant = engine.clone();
        let thread =
            thread::Builder::new().name("dist-messages".into()).spawn(move || attendant.attend());
        let thread =
            thread.map_err(|error| Error::no_thread("starting the thread for messages", error))?;
        *running = Some((engine.clone(), thread));
        Ok(engine)
    }
}

impl Drop for Mailbox {
    /// Sends that have returned, or were never waited for, get until the timeout to go out.
    fn drop(&mut self) {
        let Some((engine, thread)) = self.running.get_mut().take() else { return };
        let (job, start) = (&self.site.job, Instant::now());
        let patient = || job.health.check().is_ok() && start.elapsed() < job.options.timeout;
        let mut state = engine.state.lock();
        state.closing = true;
        engine.tell_sleepers(&state);
        engine.unattended.notify_all();
        while patient()
            && state
                .outboxes
                .iter()
                .any(|(&peer, outbox)| outbox.is_busy() && !job.health.has_left(peer))
        {
            if !engine.progress(&mut state) {
                engine.sleep(&mut state, 0);
            }
        }
        // Closing a TCP socket with replies unread resets it, and would lose what is in flight.
        for (&peer, outbox) in state.outboxes.iter().filter(|&(&peer, _)| !job.is_near(peer)) {
            let Ok(connection) = outbox.channel.link.endpoint.connection() else { continue };
            while patient() && connection.is_delivering() && !job.health.has_left(peer) {
                thread::sleep(Duration::from_millis(1));
            }
        }
        drop(state);
        _ = thread.join();
    }
}

/// Takes a blocking call's slices back from the engine, however the call ends.
struct Loan<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
    ids: [Option<u64>; 2],
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        for id in self.ids.into_iter().flatten() {
            self.state.transfers.remove(id);
        }
        self.engine.step_away(&mut self.state);
    }
}

struct Ticket {
    engine: Arc<Engine>,
    id: u64,
}

impl Request for Ticket {
    fn is_done(&mut self) -> bool {
        let state = &mut self.engine.state.lock();
        self.engine.progress(state);
        match state.transfers.get(self.id).map(|transfer| (transfer.done, transfer.label)) {
            Ok((false, label)) => {
                self.engine.site.job.health.check().is_err()
                    || self.engine.check_peer(state, self.id, label).is_err()
            }
            _ => true,
        }
    }

    fn wait(self: Box<Self>) -> Result<Box<dyn Payload>> {
        let state = &mut self.engine.state.lock();
        let waited = self.engine.wait(state, self.id);
        self.engine.step_away(state);
        match (waited, state.transfers.remove(self.id).map(|transfer| transfer.buffer)) {
            (Ok(()), Some(Buffer::Owned(payload))) => Ok(payload),
            (waited, _) => {
                Err(waited.err().unwrap_or(Error::system("waiting", "the buffer is gone")))
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let transfers = &mut self.engine.state.lock().transfers;
        if let Ok(transfer) = transfers.get(self.id) {
            transfer.abandoned = true;
            if transfer.done {
                transfers.remove(self.id);
            }
        }
    }
}
