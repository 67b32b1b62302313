//! A stream of bytes each way between two ranks, which never blocks.

use std::io;
use std::sync::Arc;

use rustix::event::PollFlags;

use super::Site;
use super::ring::LINE;
use super::shm::{self, Capacities, Rings};
use super::tcp::Stream;
use crate::algorithms::Fold;
use crate::job::{Contact, Endpoint, Lane};
use crate::{Error, Result};

/// What a rank's rings, or its read buffers, add up to on one lane: more peers get less each.
const BYTES_PER_RANK: usize = 2 << 20;
const MIN_BYTES: usize = 8 << 10;
/// Collectives keep their staging within the second-level cache.
const MAX_COLLECTIVE_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub(super) struct Link {
    pub(super) endpoint: Arc<Endpoint>,
    carrier: Carrier,
}

enum Carrier {
    Rings(Rings),
    Stream(Stream),
}

/// What a sleeper waits to be able to do.
#[derive(Clone, Copy, Default)]
pub(super) struct Interest {
    pub(super) read: bool,
    pub(super) write: bool,
}

impl Link {
    /// Near ranks with no shared memory to be had fall back on their Unix socket.
    pub(super) fn dial(site: &Site, peer: usize, lane: Lane) -> Result<Self> {
        let (rank, capacities) = (site.topology.job_rank(peer), capacities(site, &lane));
        let len = shm::region_len(capacities);
        let shared = site.job.share(rank, len).filter(|shared| shared.reserve(0..len).is_ok());
        if shared.is_none() && site.job.is_of_threads() {
            let reason = format_args!("out of memory: cannot allocate {len} bytes");
            let error = Error::system(format_args!("connecting to rank {rank}"), reason);
            return Err(site.job.fail_locally(error));
        }
        let contact = site.job.dial(rank, lane.clone(), shared.as_ref())?;
        Ok(Self::new(site, &lane, contact, true))
    }

    pub(super) fn new(site: &Site, lane: &Lane, contact: Contact, dialled: bool) -> Self {
        let carrier = match contact.shared {
            Some(shared) => {
                Carrier::Rings(Rings::new(&shared.region, capacities(site, lane), dialled))
            }
            None if matches!(lane, Lane::Messages(_)) => Carrier::Stream(Stream::new(MIN_BYTES)),
            None => {
                Carrier::Stream(Stream::new(budget(site.topology.size(), MAX_COLLECTIVE_BYTES)))
            }
        };
        Self { endpoint: Arc::new(contact.endpoint), carrier }
    }

    /// Writes the start of `head` followed by `body`, and returns how much. `head` is short.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        match &mut self.carrier {
            Carrier::Rings(rings) => rings.write(&self.endpoint, head, body),
            Carrier::Stream(_) => Stream::write(self.endpoint.connection()?, head, body),
        }
    }

    /// Continues a message of which `done` bytes are written, and returns how many more are.
    #[inline]
    pub(super) fn write_from(
        &mut self,
        done: usize,
        head: &[u8],
        body: &[u8],
    ) -> io::Result<usize> {
        self.write(&head[done.min(head.len())..], &body[done.saturating_sub(head.len())..])
    }

    /// Fills the start of `into`, or folds whole elements into it, and returns how much.
    #[inline]
    pub(super) fn read(&mut self, into: &mut [u8], fold: Option<Fold>) -> io::Result<usize> {
        match &mut self.carrier {
            Carrier::Rings(rings) => rings.read(&self.endpoint, into, fold),
            Carrier::Stream(stream) => stream.read(self.endpoint.connection()?, into, fold),
        }
    }

    /// Asks to be woken, and returns the events to watch the endpoint for. The caller must try once
    /// more before it sleeps.
    pub(super) fn arm(&self, interest: Interest) -> PollFlags {
        let when = |wanted, events| if wanted { events } else { PollFlags::empty() };
        match &self.carrier {
            Carrier::Rings(rings) => {
                rings.set_asleep(interest.read, interest.write);
                when(interest.read || interest.write, PollFlags::IN)
            }
            Carrier::Stream(_) => {
                when(interest.read, PollFlags::IN) | when(interest.write, PollFlags::OUT)
            }
        }
    }

    /// Undoes [`Link::arm`], given whether the endpoint was found ready.
    pub(super) fn disarm(&mut self, was_ready: bool) {
        if let Carrier::Rings(rings) = &mut self.carrier {
            rings.set_asleep(false, false);
            if was_ready {
                rings.clear_wake_ups(&self.endpoint);
            }
        }
    }
}

/// Both ends work this out alike: they are on one host.
fn capacities(site: &Site, lane: &Lane) -> Capacities {
    match lane {
        Lane::Messages(_) => [budget(site.near_ranks, MAX_MESSAGE_BYTES), LINE],
        _ => [budget(site.near_ranks, MAX_COLLECTIVE_BYTES); 2],
    }
}

fn budget(ranks: usize, most: usize) -> usize {
    (BYTES_PER_RANK / ranks.next_power_of_two()).clamp(MIN_BYTES, most)
}
