//! What the Gloo and NCCL back ends share. Such a library moves the data of collectives, and the
//! job's own links do the rest: the meeting, call matching, heartbeats and tagged messages.
//!
//! Neither library checks that ranks agree, so a call reaches it only after every rank is known to
//! be making that call. And neither can promise what a message does (any order of tags, a length
//! that is checked, a wait that can be polled), so messages on slices never reach it.

use std::sync::Arc;

use dist_core::DType;
use parking_lot::Mutex;

use crate::algorithms::{
    self, Fold, NETWORK_CHUNK_BYTES, Reduction, Runner, Scratch, Sink, Tuning, Wire,
};
use crate::backend::{
    Collective, Envelope, Operation, Payload, ProcessGroup, Request, Topology, Traffic,
};
use crate::collective::signature::{Kind, Signature};
use crate::job::Job;
use crate::transport::TransportGroup;
use crate::{Algorithm, Backend, Error, ReduceOp, Result};

/// One group's connections in a library.
pub(crate) trait Library: Send + Sync + Sized + 'static {
    const BACKEND: Backend;

    /// Collective. `parent` is the group that this one was split from.
    fn connect(host: &Host, parent: Option<&Self>) -> Result<Self>;

    /// Runs a call that every rank has entered. It has several ranks, and is not a barrier.
    fn run(&self, host: &Host, call: Collective<'_>) -> Result<()>;
}

/// Sends, receives, or does both at once, and waits. No message is empty.
pub(crate) type Exchange<'a> =
    &'a mut dyn FnMut(Option<(usize, &[u8])>, Option<(usize, &mut [u8])>) -> Result<()>;

/// The side of a group that is not the library's.
pub(crate) struct Host {
    pub(crate) links: TransportGroup,
    /// What the library was given.
    traffic: Mutex<Traffic>,
    /// For [`Host::run_in_steps`]: the algorithm's, and a received term.
    scratch: Mutex<(Scratch, Vec<u8>)>,
}

impl Host {
    pub(crate) fn job(&self) -> &Arc<Job> {
        self.links.job()
    }

    pub(crate) fn topology(&self) -> &Topology {
        self.links.topology()
    }

    /// The group's other ranks, as the job numbers them.
    #[cfg(feature = "nccl")]
    pub(crate) fn other_job_ranks(&self) -> Vec<usize> {
        let topology = self.topology();
        let others = (0..topology.size()).filter(|&other| other != topology.rank());
        others.map(|other| topology.job_rank(other)).collect()
    }

    /// Returns when every rank is in this call.
    pub(crate) fn match_call(&self, signature: Signature) -> Result<()> {
        self.on_links(signature, Operation::Barrier)
    }

    /// Runs `operation`, on bytes, as a part of the call that has `signature`.
    pub(crate) fn on_links(&self, signature: Signature, operation: Operation<'_>) -> Result<()> {
        self.links.collective(Collective { dtype: DType::U8, operation, signature })
    }

    /// The call that a library's [`Library::connect`] is a part of.
    pub(crate) fn connecting() -> Signature {
        Signature::of(DType::U8, &Operation::Barrier).renamed(Kind::Connect)
    }

    pub(crate) fn count(&self, sent: usize, received: usize) {
        let mut traffic = self.traffic.lock();
        traffic.steps += 1;
        traffic.bytes_sent += sent as u64;
        traffic.bytes_received += received as u64;
    }

    /// The arithmetic of an all-reduce that may be left to the library's algorithm: none was
    /// chosen by name, and partial results need no wider type.
    pub(crate) fn pairwise(&self, dtype: DType, op: ReduceOp) -> Option<(Reduction, Fold)> {
        let reduction = Reduction::new(dtype, op).ok()?;
        let is_free = self.job().options.algorithm == Algorithm::Auto;
        reduction.pairwise().filter(|_| is_free).map(|fold| (reduction, fold))
    }

    /// Runs `call` with this crate's algorithms and rounding, on the library's send and receive.
    pub(crate) fn run_in_steps(&self, call: Collective<'_>, exchange: Exchange<'_>) -> Result<()> {
        let (options, (scratch, term)) = (&self.job().options, &mut *self.scratch.lock());
        let chunk_bytes = options.chunk_bytes.unwrap_or(NETWORK_CHUNK_BYTES);
        Runner {
            wire: &mut Steps { host: self, exchange, term },
            topology: self.topology(),
            tuning: Tuning { algorithm: options.algorithm, chunk_bytes },
        }
        .run(call, scratch)
    }
}

struct Steps<'a, 'b> {
    host: &'a Host,
    exchange: Exchange<'b>,
    term: &'a mut Vec<u8>,
}

impl Wire for Steps<'_, '_> {
    fn step(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, Sink<'_>)>,
    ) -> Result<()> {
        // Empty messages only match a call, which has been done.
        let send = send.filter(|(_, data)| !data.is_empty());
        let recv = recv.filter(|(_, sink)| !sink.data.is_empty());
        if send.is_none() && recv.is_none() {
            return Ok(());
        }
        let received = recv.as_ref().map_or(0, |(_, sink)| sink.data.len());
        self.host.count(send.map_or(0, |(_, data)| data.len()), received);
        let Some((from, Sink { data, fold: Some(fold) })) = recv else {
            return (self.exchange)(send, recv.map(|(from, sink)| (from, sink.data)));
        };
        let term = algorithms::grown(self.term, received);
        (self.exchange)(send, Some((from, term)))?;
        fold(data, term);
        Ok(())
    }
}

pub(crate) struct LibraryGroup<L> {
    /// First, so that it closes while the job can still tell a rank that left from one that died.
    pub(crate) library: L,
    pub(crate) host: Host,
    /// Held from the matching of a call to its end. The library trusts that the ranks give it the
    /// call that they matched, and several `Group`s can share one back end.
    pub(crate) one_call: Mutex<()>,
}

impl<L: Library> LibraryGroup<L> {
    pub(crate) fn new(links: TransportGroup, parent: Option<&L>) -> Result<Self> {
        let host = Host { links, traffic: Mutex::default(), scratch: Mutex::default() };
        // There is no `Group` yet to tell the other ranks.
        let tell = |error: &Error| _ = host.job().fail_locally(error.clone());
        let library = L::connect(&host, parent).inspect_err(tell)?;
        Ok(Self { library, host, one_call: Mutex::default() })
    }
}

impl<L: Library> ProcessGroup for LibraryGroup<L> {
    fn topology(&self) -> &Topology {
        self.host.topology()
    }

    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.host.links.start_send(to, data)
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.host.links.start_recv(from, data)
    }

    fn send_recv(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        self.host.links.send_recv(send, recv)
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        let _alone = self.one_call.lock();
        Ok(Box::new(Self::new(self.host.links.subgroup(members)?, Some(&self.library))?))
    }

    fn fail(&self, error: Error) {
        self.host.links.fail(error);
    }

    fn collective(&self, call: Collective<'_>) -> Result<()> {
        call.check(self.topology())?;
        let _alone = self.one_call.lock();
        if self.topology().size() == 1 || matches!(call.operation, Operation::Barrier) {
            return self.host.links.collective(call);
        }
        self.host.match_call(call.signature)?;
        self.library.run(&self.host, call)
    }

    fn backend(&self) -> Backend {
        L::BACKEND
    }

    fn traffic(&self) -> Traffic {
        let (own, given) = (self.host.links.traffic(), *self.host.traffic.lock());
        Traffic {
            steps: own.steps + given.steps,
            bytes_sent: own.bytes_sent + given.bytes_sent,
            bytes_received: own.bytes_received + given.bytes_received,
        }
    }
}
