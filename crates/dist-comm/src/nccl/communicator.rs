//! One group's communicator, and the turns that keep a rank's communicators from deadlock.
//!
//! NCCL's kernels wait for their peers, so two communicators on one GPU deadlock unless all ranks
//! run their calls in one order. Groups on different threads have no such order, so one is made:
//! a collective is launched only while each of its ranks holds the turn on its GPU, and each launch
//! waits on the stream for the one before it. Turns are asked for only once every rank has entered
//! the call, so a holder never waits for anybody's own code.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaSlice, CudaStream};
use parking_lot::{Mutex, MutexGuard};

use super::api::{Handle, Transfer, UniqueId};
use super::gpu::{CLOSING_LIMIT, Call, Gpu, Launch, cuda_error};
use crate::backend::signature::Signature;
use crate::backend::{Collective, Operation};
use crate::library::{Host, Library};
use crate::net::TICK;
use crate::service::Service;
use crate::{Backend, Error, ReduceOp, Result};

/// `CU_STREAM_PER_THREAD`, which is candle's stream.
const PER_THREAD_STREAM: CUstream = std::ptr::without_provenance_mut(2);

/// The right to launch on a rank's GPU, with the memory through which slices are staged.
pub(super) type Turn<'a> = MutexGuard<'a, Option<CudaSlice<u8>>>;

/// What a rank's groups share.
struct Shared {
    gpu: Arc<Gpu>,
    turn: Mutex<Option<CudaSlice<u8>>>,
    _watchdog: Service,
}

pub(crate) struct Nccl {
    shared: Arc<Shared>,
    handle: Handle,
    /// The group's other ranks, as the job numbers them.
    peers: Arc<[usize]>,
}

impl Shared {
    fn open(host: &Host) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(host.job().clone())?);
        let watched = gpu.clone();
        let _watchdog = Service::start("dist-nccl", move |stop| watched.watch(stop))?;
        Ok(Self { gpu, turn: Mutex::new(None), _watchdog })
    }

    /// Whoever holds it has a deadline.
    fn own_turn(&self) -> Result<Turn<'_>> {
        loop {
            self.gpu.job.health.check()?;
            if let Some(turn) = self.turn.try_lock_for(TICK) {
                return Ok(turn);
            }
        }
    }

    fn take_turn(&self, host: &Host, signature: Signature) -> Result<Turn<'_>> {
        let (topology, turn) = (host.topology(), self.turn.try_lock());
        let mut all_have_it = [u8::from(turn.is_some())];
        host.on_links(
            signature,
            Operation::AllReduce { data: &mut all_have_it, op: ReduceOp::Min },
        )?;
        if let Some(turn) = turn.filter(|_| all_have_it == [1]) {
            return Ok(turn);
        }
        // One by one, in an order that all groups share, so that no two wait for each other.
        let job_ranks = || (0..topology.size()).map(|rank| topology.job_rank(rank));
        let earlier = job_ranks().filter(|&rank| rank < host.job().rank()).count();
        (0..earlier).try_for_each(|_| host.match_call(signature))?;
        let turn = self.own_turn()?;
        (earlier..topology.size()).try_for_each(|_| host.match_call(signature))?;
        Ok(turn)
    }
}

impl Library for Nccl {
    const BACKEND: Backend = Backend::Nccl;

    fn connect(host: &Host, parent: Option<&Self>) -> Result<Self> {
        let shared = match parent {
            Some(parent) => parent.shared.clone(),
            None => Arc::new(Shared::open(host)?),
        };
        let (gpu, signature) = (&shared.gpu, Host::connecting());
        let (rank, size) = (host.topology().rank(), host.topology().size());
        gpu.context().bind_to_thread().map_err(cuda_error)?;
        let mut id = if rank == 0 { gpu.api.unique_id()? } else { UniqueId([0; _]) };
        host.on_links(signature, Operation::Broadcast { data: &mut id.0, root: 0 })?;

        let _turn = shared.take_turn(host, signature)?;
        let handle = gpu.adopt(|api| api.start(id, rank, size))?;
        let others = (0..size).filter(|&other| other != rank);
        let peers = others.map(|other| host.topology().job_rank(other)).collect();
        let nccl = Self { shared: shared.clone(), handle, peers };
        nccl.settle(Call::Collective(signature), &nccl.peers).map_err(|error| gpu.fail(error))?;
        Ok(nccl)
    }

    fn run(&self, host: &Host, call: Collective<'_>) -> Result<()> {
        super::staged::run(self, host, call)
    }
}

impl Nccl {
    pub(super) fn gpu(&self) -> &Gpu {
        &self.shared.gpu
    }

    pub(super) fn peers(&self) -> &Arc<[usize]> {
        &self.peers
    }

    /// Collective: the turn on every rank's GPU, for a call that all have entered.
    pub(super) fn take_turn(&self, host: &Host, signature: Signature) -> Result<Turn<'_>> {
        self.shared.take_turn(host, signature)
    }

    /// The turn on this rank's GPU alone.
    pub(super) fn own_turn(&self) -> Result<Turn<'_>> {
        self.shared.own_turn()
    }

    /// Puts `transfers` on `stream`, after every earlier launch of this rank.
    ///
    /// # Safety
    /// Their buffers are on this GPU, are as long as they say, and are neither freed nor otherwise
    /// used until `stream` has run what it has been given by the time that this returns.
    pub(super) unsafe fn launch(
        &self,
        _turn: &Turn<'_>,
        (call, peers): (Call, &Arc<[usize]>),
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<()> {
        if transfers.iter().all(Transfer::is_empty) {
            return Ok(());
        }
        let (gpu, handle) = (self.gpu(), self.handle);
        // NCCL launches from a thread of its own, where that name means another stream.
        let is_bridged = stream.cu_stream() == PER_THREAD_STREAM;
        let carrier = if is_bridged { &gpu.stream } else { stream };
        let last = gpu.launches.lock().back().cloned();
        let launch = || {
            let reached = stream.record_event(None).map_err(cuda_error)?;
            if is_bridged {
                carrier.wait(&reached).map_err(cuda_error)?;
            }
            last.as_ref().map_or(Ok(()), |last| carrier.wait(&last.done)).map_err(cuda_error)?;
            // SAFETY: `with` gives the communicator, and the caller vouches for the buffers.
            gpu.with(handle, |api| unsafe { api.enqueue(handle, transfers, carrier.cu_stream()) })?;
            self.settle(call, peers)?;
            let done = carrier.record_event(None).map_err(cuda_error)?;
            if is_bridged {
                stream.wait(&done).map_err(cuda_error)?;
            }
            let launch = Launch { call, peers: peers.clone(), handle, reached, done };
            gpu.launches.lock().push_back(Arc::new(launch));
            Ok(())
        };
        launch().map_err(|error| {
            let error = gpu.fail(error);
            // NCCL's thread must not launch after the caller has its buffers back.
            gpu.abort();
            error
        })
    }

    /// Waits for the host's part of a call, in which NCCL connects ranks at their first use.
    fn settle(&self, call: Call, peers: &[usize]) -> Result<()> {
        let (gpu, limit) = (self.gpu(), self.gpu().job.options.timeout);
        if gpu.poll(limit, || gpu.is_settled(self.handle))? {
            return Ok(());
        }
        let operation = format!("{call}, while NCCL connected,");
        Err(Error::Timeout { operation, ranks: peers.to_vec(), limit })
    }

    /// Whether all that this rank sent has left it within `limit`.
    fn flush(&self, limit: Duration) -> Result<bool> {
        let (gpu, handle) = (self.gpu(), self.handle);
        gpu.context().bind_to_thread().map_err(cuda_error)?;
        gpu.synchronize()?;
        // SAFETY: `with` is what the call asks for.
        gpu.with(handle, |api| unsafe { api.finalize(handle) })?;
        gpu.poll(limit, || gpu.is_settled(handle))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let is_finalized = self.flush(CLOSING_LIMIT) == Ok(true);
        match self.gpu().job.health.check() {
            Ok(()) => self.gpu().close(self.handle, is_finalized),
            Err(_) => self.gpu().abort(),
        }
    }
}
