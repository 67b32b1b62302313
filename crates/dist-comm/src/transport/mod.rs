//! The built-in back ends: memory, shared memory and TCP. They differ only in their links.
//!
//! Each group has links of its own, one set for collectives and one for tagged messages, so that
//! groups on different threads share no lock and their traffic cannot cross.

mod link;
pub(crate) mod mailbox;
mod ring;
#[cfg(test)]
mod ring_model;
mod shared;
mod shm;
mod tcp;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use self::mailbox::Mailbox;
use self::shared::SharedMemory;
use self::wire::{Call, Links};
use crate::algorithms::{NETWORK_CHUNK_BYTES, Runner, Scratch, Tuning};
use crate::backend::{
    Collective, Envelope, Memory, Operation, Payload, ProcessGroup, ReadOnlyMemory, Request,
    Topology, Traffic,
};
use crate::collective::signature::{Kind, Signature};
use crate::job::{GroupPath, Job};
use crate::{Backend, Error, Result};

/// The chunk between near ranks: a round's data stays in the second-level cache.
const NEAR_CHUNK_BYTES: usize = 128 << 10;

/// A group's place in its job.
struct Site {
    job: Arc<Job>,
    path: GroupPath,
    topology: Topology,
    /// How many of the group's ranks can share memory with this one, which is one of them.
    near_ranks: usize,
    traffic: Mutex<Traffic>,
}

impl Site {
    fn count(&self, more: Traffic) {
        let mut traffic = self.traffic.lock();
        traffic.steps += more.steps;
        traffic.bytes_sent += more.bytes_sent;
        traffic.bytes_received += more.bytes_received;
    }

    fn all_near(&self) -> bool {
        self.near_ranks == self.topology.size()
    }
}

pub(crate) struct TransportGroup {
    mailbox: Mailbox,
    collectives: Mutex<Collectives>,
    /// The steps, the bytes sent and the bytes received on the collectives' links. Only the holder
    /// of `collectives` writes them, which spares the shortest calls a second lock.
    link_traffic: [AtomicU64; 3],
    tuning: Tuning,
    site: Arc<Site>,
}

struct Collectives {
    links: Links,
    scratch: Scratch,
    shared: SharedMemory,
    splits: u64,
}

impl TransportGroup {
    pub(crate) fn of_job(job: Job) -> Result<Self> {
        let topology = job.topology.clone();
        Self::new(Arc::new(job), GroupPath::new(), topology)
    }

    fn new(job: Arc<Job>, path: GroupPath, topology: Topology) -> Result<Self> {
        let ranks = (0..topology.size()).map(|rank| topology.job_rank(rank));
        let near_ranks = ranks.filter(|&rank| job.is_near(rank)).count();
        let site = Arc::new(Site { job, path, topology, near_ranks, traffic: Mutex::default() });
        let suited = if site.all_near() { NEAR_CHUNK_BYTES } else { NETWORK_CHUNK_BYTES };
        let options = &site.job.options;
        let tuning = Tuning {
            algorithm: options.algorithm,
            chunk_bytes: options.chunk_bytes.unwrap_or(suited),
        };
        let (links, (scratch, shared)) = (Links::new(&site)?, Default::default());
        let collectives = Mutex::new(Collectives { links, scratch, shared, splits: 0 });
        let link_traffic = Default::default();
        Ok(Self { mailbox: Mailbox::new(site.clone()), collectives, link_traffic, tuning, site })
    }

    pub(crate) fn subgroup(&self, members: &[usize]) -> Result<Self> {
        let splits = &mut self.collectives.lock().splits;
        *splits += 1;
        let path = [&self.site.path[..], &[*splits]].concat();
        Self::new(self.site.job.clone(), path, self.site.topology.subset(members)?)
    }

    #[cfg(any(feature = "gloo", feature = "nccl"))]
    pub(crate) fn job(&self) -> &Arc<Job> {
        &self.site.job
    }

    #[inline]
    fn with_runner<R>(
        &self,
        signature: Signature,
        work: impl FnOnce(&mut Runner<'_>, &mut Scratch, &mut SharedMemory) -> Result<R>,
    ) -> Result<R> {
        let site = &*self.site;
        site.job.health.check()?;
        let Collectives { links, scratch, shared, .. } = &mut *self.collectives.lock();
        let mut call = Call { site, links, signature, traffic: Traffic::default() };
        let mut runner = Runner { wire: &mut call, topology: &site.topology, tuning: self.tuning };
        let result = work(&mut runner, scratch, shared);
        let Traffic { steps, bytes_sent, bytes_received } = call.traffic;
        for (total, more) in self.link_traffic.iter().zip([steps, bytes_sent, bytes_received]) {
            total.store(total.load(Relaxed) + more, Relaxed);
        }
        result
    }
}

impl ProcessGroup for TransportGroup {
    fn topology(&self) -> &Topology {
        &self.site.topology
    }

    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.mailbox.start_send(to, data)
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.mailbox.start_recv(from, data)
    }

    fn send_recv(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        self.mailbox.send_recv(send, recv)
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        Ok(Box::new(self.subgroup(members)?))
    }

    fn fail(&self, error: Error) {
        self.site.job.health.fail(error);
    }

    fn collective(&self, mut call: Collective<'_>) -> Result<()> {
        call.check(self.topology())?;
        self.with_runner(call.signature, |runner, scratch, shared| {
            if shared.reduce(&self.site, runner, &mut call)? {
                return Ok(());
            }
            runner.run(call, scratch)
        })
    }

    fn alloc(&self, bytes: usize) -> Result<Option<Memory>> {
        if bytes == 0 || self.site.topology.size() == 1 || !self.site.all_near() {
            return Ok(None);
        }
        let call = Collective::new(dist_core::DType::U8, Operation::Barrier).part_of(Kind::Alloc);
        self.with_runner(call.signature.with_bytes(bytes), |runner, _, shared| {
            shared.allocate(&self.site, runner, bytes)
        })
    }

    fn share(&self, bytes: &[u8]) -> Result<Option<ReadOnlyMemory>> {
        if bytes.is_empty() || self.site.topology.size() == 1 || !self.site.all_near() {
            return Ok(None);
        }
        self.site.job.health.check()?;
        shared::read_only::share(&self.site, bytes)
    }

    fn backend(&self) -> Backend {
        self.site.job.options.backend
    }

    fn traffic(&self) -> Traffic {
        let [steps, sent, received] = self.link_traffic.each_ref().map(|it| it.load(Relaxed));
        let mut traffic = *self.site.traffic.lock();
        traffic.steps += steps;
        traffic.bytes_sent += sent;
        traffic.bytes_received += received;
        traffic
    }
}
