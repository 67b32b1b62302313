//! [`ProcessGroup`] over a communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ::mpi::topology::Communicator;
use dist_core::{Buffer, DType};
use parking_lot::{Mutex, MutexGuard};

use super::mailbox::{Address, INLINE_BYTES, Mailbox, Slot};
use super::raw::Comm;
use super::runtime;
use super::session::{Awaited, Owner, Session};
use crate::backend::{
    COLLECTIVE_TAG, Collective, Envelope, Operation, Payload, ProcessGroup, Request, Topology,
    Traffic, match_call,
};
use crate::collective::signature::{Kind, Signature};
use crate::digest::digest;
use crate::{Backend, Error, Options, Result};

/// Up to this size a send is copied, and does not wait for its receive.
const EAGER_BYTES: usize = 256 << 10;
/// MPI counts in 32 bits.
const MAX_PIECE_BYTES: usize = 1 << 30;
/// A multiple of every element's size.
const PIECE_UNIT: usize = 8;

pub(super) struct MpiGroup {
    /// For MPI's collectives. Messages go through the session.
    pub(super) comm: Comm,
    pub(super) topology: Topology,
    /// The same on all members, and different in any other group that two of them share.
    pub(super) id: u64,
    splits: AtomicU64,
    /// Held for the length of a collective: MPI allows one at a time on a communicator.
    turn: Mutex<()>,
    traffic: Mutex<Traffic>,
    owner: Arc<Owner>,
}

impl MpiGroup {
    /// Collective and blocking.
    pub(super) fn new(communicator: &impl Communicator, options: &Options) -> Result<Self> {
        let piece_bytes = options.chunk_bytes.unwrap_or(MAX_PIECE_BYTES);
        let piece_bytes = piece_bytes.clamp(1, MAX_PIECE_BYTES).next_multiple_of(PIECE_UNIT);
        let comm = Comm::copy_of(communicator)?;
        let host = match options.ranks_per_host {
            Some(ranks) => (comm.rank / ranks.max(1)) as u64,
            None => {
                let name = ::mpi::environment::processor_name().unwrap_or_default();
                digest(name.bytes().map(usize::from))
            }
        };
        let all = comm.gather_words([host, piece_bytes as u64, options.algorithm as u64])?;
        if let Some(other) = all.iter().position(|words| words[1..] != all[0][1..]) {
            let reason = format_args!("ranks 0 and {other} differ in the algorithm or chunk size");
            return Err(Error::invalid("making a group", reason));
        }
        let topology = Topology::new(comm.rank, all.iter().map(|words| words[0]), None)?;
        let owner = Owner::open(Comm::copy_of(communicator)?, options, piece_bytes)?;
        Ok(Self::over(comm, topology, 0, Arc::new(owner)))
    }

    fn over(comm: Comm, topology: Topology, id: u64, owner: Arc<Owner>) -> Self {
        let turn = Mutex::default();
        Self { comm, topology, id, splits: 0.into(), turn, traffic: Mutex::default(), owner }
    }

    pub(super) fn session(&self) -> &Session {
        &self.owner.session
    }

    pub(super) fn count(&self, sent: usize, received: usize) {
        let mut traffic = self.traffic.lock();
        traffic.steps += 1;
        traffic.bytes_sent += sent as u64;
        traffic.bytes_received += received as u64;
    }

    fn job_rank(&self) -> usize {
        self.topology.job_rank(self.topology.rank())
    }

    /// A collective that has begun goes on after a failure, for as long as its messages come.
    fn mailbox_for(&self, envelope: Envelope) -> Result<(MutexGuard<'_, Mailbox>, Address)> {
        let Envelope { peer, tag, .. } = envelope;
        self.topology.check_rank("a message", peer)?;
        let session = self.session();
        let mailbox =
            if tag == COLLECTIVE_TAG { session.mailbox() } else { session.sound_mailbox() };
        Ok((mailbox?, Address { group: self.id, peer: self.topology.job_rank(peer), tag }))
    }

    /// MPI may hold on to a buffer after a failure, so it never gets a borrowed one.
    fn staging(&self, bytes: usize) -> Result<Buffer<u8>> {
        self.session().pool.take(bytes).map_err(|error| Error::system("staging a message", error))
    }

    fn copy_of(&self, data: &[u8]) -> Result<Box<dyn Payload>> {
        let mut copy = self.staging(data.len())?;
        copy.copy_from_slice(data);
        Ok(Box::new(copy))
    }

    fn send_eagerly(&self, to: Envelope, data: &[u8]) -> Result<Address> {
        let copy = (data.len() > INLINE_BYTES).then(|| self.copy_of(data)).transpose()?;
        let (mut mailbox, address) = self.mailbox_for(to)?;
        match copy {
            None => mailbox.send_inline(address, to.dtype, data)?,
            Some(copy) => _ = mailbox.send_body(address, to.dtype, copy, None)?,
        }
        Ok(address)
    }

    fn send_owned(&self, to: Envelope, data: Box<dyn Payload>, is_lone: bool) -> Result<Awaited> {
        let (mut mailbox, address) = self.mailbox_for(to)?;
        let slot = Slot::default();
        let body_tag = mailbox.send_body(address, to.dtype, data, Some(slot.clone()))?;
        Ok(Awaited { slot, address, operation: "send", blocking_send: is_lone.then_some(body_tag) })
    }

    fn receive(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Awaited> {
        let (mut mailbox, address) = self.mailbox_for(from)?;
        let slot = mailbox.receive(address, from.dtype, data)?;
        Ok(Awaited { slot, address, operation: "recv", blocking_send: None })
    }

    fn request(&self, awaited: Awaited) -> Box<dyn Request> {
        Box::new(MpiRequest { session: self.owner.session.clone(), awaited })
    }

    /// Runs a collective, alone in this group and before MPI is finalized. A timeout in it names the
    /// ranks that have not entered it, and not the neighbour that this rank happened to wait for.
    fn enter<R>(&self, call: Signature, run: impl FnOnce() -> Result<R>) -> Result<R> {
        let _turn = self.turn.lock();
        let _permit = runtime::permit()?;
        *self.session().sound_mailbox()?.entered.entry((self.id, self.job_rank())).or_default() +=
            1;
        match run() {
            Err(Error::Timeout { ranks: neighbour, limit, .. }) => {
                let members = (0..self.topology.size()).map(|rank| self.topology.job_rank(rank));
                let laggards = self.session().laggards(self.id, &members.collect::<Vec<_>>())?;
                let ranks = if laggards.is_empty() { neighbour } else { laggards };
                Err(Error::Timeout { operation: call.to_string(), ranks, limit })
            }
            result => result,
        }
    }
}

impl ProcessGroup for MpiGroup {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn start_send(&self, to: Envelope, mut data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        let bytes = (*data).as_mut();
        self.count(bytes.len(), 0);
        if bytes.len() > EAGER_BYTES {
            return Ok(self.request(self.send_owned(to, data, false)?));
        }
        let address = self.send_eagerly(to, bytes)?;
        let slot = Arc::new(Mutex::new(Some(data)));
        Ok(self.request(Awaited { slot, address, operation: "send", blocking_send: None }))
    }

    fn start_recv(&self, from: Envelope, mut data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.count(0, (*data).as_mut().len());
        Ok(self.request(self.receive(from, data)?))
    }

    fn send_recv(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        let received_bytes = recv.as_ref().map_or(0, |(_, data)| data.len());
        self.count(send.map_or(0, |(_, data)| data.len()), received_bytes);
        let sending = match send {
            Some((to, data)) if data.len() > EAGER_BYTES => {
                let is_lone = recv.is_none() && to.tag != COLLECTIVE_TAG;
                Some(self.send_owned(to, self.copy_of(data)?, is_lone)?)
            }
            Some((to, data)) => self.send_eagerly(to, data).map(|_| None)?,
            None => None,
        };
        if let Some((from, data)) = recv {
            let receiving = self.receive(from, Box::new(self.staging(data.len())?))?;
            data.copy_from_slice((*self.session().wait(&receiving)?).as_mut());
        }
        sending.map_or(Ok(()), |sending| self.session().wait(&sending).map(drop))
    }

    fn collective(&self, call: Collective<'_>) -> Result<()> {
        call.check(self.topology())?;
        self.enter(call.signature, || self.run(call))
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        let topology = self.topology.subset(members)?;
        let call = Collective::new(DType::U8, Operation::Barrier).part_of(Kind::Split);
        let (comm, earlier_splits) = self.enter(call.signature, || {
            match_call(self, &call)?;
            let split = || self.comm.split(members[0], topology.rank());
            let comm = self.session().watch(self.id, call.signature, split)?;
            Ok((comm, self.splits.fetch_add(1, Relaxed)))
        })?;
        let id = digest([self.id, earlier_splits].map(|word| word as usize));
        Ok(Box::new(Self::over(comm, topology, id, self.owner.clone())))
    }

    fn fail(&self, error: Error) {
        if let Ok(mut mailbox) = self.session().mailbox() {
            mailbox.fail(error);
        }
    }

    fn backend(&self) -> Backend {
        Backend::Mpi
    }

    fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }
}

struct MpiRequest {
    session: Arc<Session>,
    awaited: Awaited,
}

impl Request for MpiRequest {
    fn is_done(&mut self) -> bool {
        let (slot, peer) = (&self.awaited.slot, self.awaited.address.peer);
        self.session.polled().map_or(true, |mailbox| {
            let is_in_vain = mailbox.gone.contains(&peer) && !mailbox.is_arriving(slot);
            slot.lock().is_some() || mailbox.failure.is_some() || is_in_vain
        })
    }

    fn wait(self: Box<Self>) -> Result<Box<dyn Payload>> {
        self.session.wait(&self.awaited)
    }
}
