//! The steps of a collective, on links that carry nothing else.
//!
//! A message is the call's signature and then its data. The signature implies every length, so
//! data goes straight to its place, and nothing is buffered beyond the links themselves.

use std::io;

use super::Site;
use super::link::{Interest, Link};
use crate::algorithms::{Sink, Wire};
use crate::backend::Traffic;
use crate::collective::signature::Signature;
use crate::job::{Endpoint, Lane, Stall};
use crate::net::TICK;
use crate::{Error, Result};

const HEAD: usize = Signature::BYTES;

/// A group's links for collectives, by rank, made at first use.
pub(super) struct Links(Vec<Option<Box<Link>>>);

impl Links {
    pub(super) fn new(site: &Site) -> Result<Self> {
        let (rank, size) = (site.topology.rank(), site.topology.size());
        let mut links = Self((0..size).map(|_| None).collect());
        // Every call starts between neighbours, so a rank that leaves is always missed.
        if size > 1 {
            links.connect(
                site,
                [(rank + 1) % size, (rank + size - 1) % size],
                &"making a group",
            )?;
        }
        Ok(links)
    }

    /// The lower rank of a pair dials. That never waits for the other's thread, so it goes first.
    #[cold]
    fn connect(
        &mut self,
        site: &Site,
        peers: [usize; 2],
        operation: &dyn std::fmt::Display,
    ) -> Result<()> {
        for peer in [peers[0].max(peers[1]), peers[0].min(peers[1])] {
            if self.0[peer].is_some() {
                continue;
            }
            let lane = Lane::Collectives(site.path.clone());
            self.0[peer] = Some(Box::new(if site.topology.rank() < peer {
                Link::dial(site, peer, lane)?
            } else {
                let contact =
                    site.job.accept(site.topology.job_rank(peer), lane.clone(), operation)?;
                Link::new(site, &lane, contact, false)
            }));
        }
        Ok(())
    }

    #[inline]
    fn get(&mut self, peer: usize) -> &mut Link {
        self.0[peer].as_mut().expect("a step connects to its peers first")
    }
}

/// One call.
pub(super) struct Call<'a> {
    pub(super) site: &'a Site,
    pub(super) links: &'a mut Links,
    pub(super) signature: Signature,
    pub(super) traffic: Traffic,
}

/// The two halves of a step, and how many bytes of each, its head included, are done.
struct Step<'a, 'b> {
    send: Option<(usize, &'a [u8])>,
    sent: usize,
    recv: Option<(usize, Sink<'b>)>,
    received: usize,
    head: [u8; HEAD],
}

impl Wire for Call<'_> {
    fn step(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, Sink<'_>)>,
    ) -> Result<()> {
        let (to, from) = (send.map(|(to, _)| to), recv.as_ref().map(|(from, _)| *from));
        let Some(either) = to.or(from) else { return Ok(()) };
        let peers = [either, from.unwrap_or(either)];
        if peers.iter().any(|&peer| self.links.0[peer].is_none()) {
            self.links.connect(self.site, peers, &self.signature)?;
        }
        self.traffic.steps += 1;
        self.traffic.bytes_sent += send.map_or(0, |(_, data)| data.len() as u64);
        self.traffic.bytes_received += recv.as_ref().map_or(0, |(_, sink)| sink.data.len() as u64);

        let step = &mut Step { send, sent: 0, recv, received: 0, head: [0; HEAD] };
        while step.send.is_some() || step.recv.is_some() {
            let mut stall = Stall::new(&self.site.job);
            while !self.advance(step)? && (stall.spin() || !self.sleep(step, &mut stall)?) {}
        }
        Ok(())
    }
}

impl Call<'_> {
    /// Moves what can be moved now, and says whether that was anything.
    #[inline(always)]
    fn advance(&mut self, step: &mut Step<'_, '_>) -> Result<bool> {
        let before = step.sent + step.received;
        if let Some((to, data)) = step.send {
            let written = self.links.get(to).write_from(step.sent, self.signature.as_bytes(), data);
            step.sent += written.map_err(|error| self.broken(to, &error))?;
            if step.sent == HEAD + data.len() {
                step.send = None;
            }
        }
        if let Some((from, sink)) = &mut step.recv {
            if step.received < HEAD {
                let read = self.links.get(*from).read(&mut step.head[step.received..], None);
                step.received += read.map_err(|error| self.broken(*from, &error))?;
                if step.received == HEAD && Signature::from_bytes(&step.head) != self.signature {
                    return Err(self.mismatch(*from, Signature::from_bytes(&step.head)));
                }
            }
            if (HEAD..HEAD + sink.data.len()).contains(&step.received) {
                let read =
                    self.links.get(*from).read(&mut sink.data[step.received - HEAD..], sink.fold);
                step.received += read.map_err(|error| self.broken(*from, &error))?;
            }
            if step.received == HEAD + sink.data.len() {
                step.recv = None;
            }
        }
        Ok(step.sent + step.received != before)
    }

    /// Sleeps until a link is ready or a tick has passed, unless a last attempt moves something.
    #[inline(never)]
    fn sleep(&mut self, step: &mut Step<'_, '_>, stall: &mut Stall<'_>) -> Result<bool> {
        let (to, from) = (step.send.map(|(to, _)| to), step.recv.as_ref().map(|(from, _)| *from));
        let peers = [from, to.filter(|_| to != from)].into_iter().flatten();
        let armed: Vec<_> = (peers.clone())
            .map(|peer| {
                let link = self.links.get(peer);
                let events =
                    link.arm(Interest { read: from == Some(peer), write: to == Some(peer) });
                (link.endpoint.clone(), events)
            })
            .collect();
        let mut ready = Vec::new();
        let moved = self.advance(step)?;
        if let Some(awaited) = from.or(to).filter(|_| !moved) {
            stall.check(self.site.topology.job_rank(awaited), &self.signature)?;
            ready = Endpoint::wait(&armed, TICK);
        }
        for (index, peer) in peers.enumerate() {
            self.links.get(peer).disarm(ready.get(index) == Some(&true));
        }
        Ok(moved)
    }

    #[cold]
    fn broken(&self, peer: usize, error: &io::Error) -> Error {
        self.site.job.health.lose_link(self.site.topology.job_rank(peer), error, self.signature)
    }

    #[cold]
    fn mismatch(&self, peer: usize, theirs: Signature) -> Error {
        let (mine, peer) =
            ((self.site.job.rank(), self.signature), self.site.topology.job_rank(peer));
        self.site.job.health.fail(Error::mismatch(mine, (peer, theirs)))
    }
}
