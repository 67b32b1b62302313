//! One communicator: how it is made, how a call is put on a stream, and how it closes.

use std::cell::Cell;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use super::api::{Handle, Transfer, UniqueId};
use super::gpu::{CLOSING_LIMIT, Call, Gpu, Launch, cuda_error};
use super::settings;
use super::turns::{Shared, Turn, all_agree};
use crate::backend::Operation;
use crate::library::Host;
use crate::{Error, Result};

/// `CU_STREAM_PER_THREAD`, which is candle's stream.
const PER_THREAD_STREAM: CUstream = std::ptr::without_provenance_mut(2);
/// How much longer than other aborts one may last while NCCL has a caller's buffers, at most.
const HOLDING_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Communicator {
    pub(super) shared: Arc<Shared>,
    handle: Handle,
    /// Whom a timeout names: its other ranks, as the job numbers them, or else its only one.
    pub(super) peers: Arc<[usize]>,
}

/// One call, to be launched.
pub(super) struct Work<'a> {
    pub(super) call: Call,
    /// The other ranks in it, as the job numbers them.
    pub(super) peers: &'a Arc<[usize]>,
    pub(super) transfers: &'a [Transfer],
    pub(super) memory: Memory,
}

/// Whose buffers a call uses.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Staging,
    Borrowed,
}

impl Communicator {
    /// Collective: an earlier communicator of `host`'s ranks if they all still have it, else a new
    /// one. They add one only while they all hold the turn, so they mean the same one.
    pub(super) fn share_or_make(
        shared: &Arc<Shared>,
        host: &Host,
        turn: &mut Turn<'_>,
    ) -> Result<Arc<Self>> {
        let topology = host.topology();
        let members: Vec<_> = (0..topology.size()).map(|rank| topology.job_rank(rank)).collect();
        turn.communicators.retain(|_, earlier| earlier.strong_count() > 0);
        let earlier = turn.communicators.get(&members).and_then(|earlier| earlier.upgrade());
        let all_have_it = all_agree(host, Host::connecting(), earlier.is_some())?;
        if let Some(earlier) = earlier.filter(|_| all_have_it) {
            return Ok(earlier);
        }
        let made = Arc::new(Self::make(shared, host)?);
        turn.communicators.insert(members, Arc::downgrade(&made));
        Ok(made)
    }

    fn make(shared: &Arc<Shared>, host: &Host) -> Result<Self> {
        let gpu = &shared.gpu;
        let signature = Host::connecting();
        let rank = host.topology().rank();
        gpu.context().bind_to_thread().map_err(cuda_error)?;
        let mut id = if rank == 0 { gpu.api.unique_id()? } else { UniqueId([0; _]) };
        // NCCL reads its files of settings at its first real call, which differs by rank.
        settings::check()?;
        host.on_links(signature, Operation::Broadcast { data: &mut id.0, root: 0 })?;
        let handle = gpu.adopt(|api| api.start(id, rank, host.topology().size()))?;
        let others = host.other_job_ranks();
        let peers = if others.is_empty() { [gpu.job.rank()].into() } else { others.into() };
        let made = Self { shared: shared.clone(), handle, peers };
        let connect = || made.await_host_part(Call::Collective(signature), &made.peers, || ());
        settings::check().and_then(|()| connect()).map_err(|error| gpu.fail(error))?;
        Ok(made)
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.shared.gpu
    }

    /// Puts `work` on `stream`, after every earlier launch of this rank. Even if this fails, NCCL
    /// uses the buffers no later than what `stream` has been given by the time that it returns.
    ///
    /// # Safety
    /// The buffers are on this GPU, are as long as they say, and are neither freed nor otherwise
    /// used until `stream` has run that much.
    pub(super) unsafe fn launch(
        &self,
        turn: &mut Turn<'_>,
        work: &Work<'_>,
        stream: &CudaStream,
    ) -> Result<()> {
        let &Work { call, peers, transfers, memory } = work;
        if transfers.iter().all(Transfer::is_empty) {
            return Ok(());
        }
        let gpu = self.gpu();
        let handle = self.handle;
        // NCCL launches from a thread of its own, where that name means another stream.
        let is_bridged = stream.cu_stream() == PER_THREAD_STREAM;
        let carrier = if is_bridged { &gpu.stream } else { stream };
        // While this is set, that thread has the buffers and no stream knows of it.
        let is_in_nccl = Cell::new(false);
        let launch = || {
            let reached = stream.record_event(None).map_err(cuda_error)?;
            if is_bridged {
                carrier.wait(&reached).map_err(cuda_error)?;
            }
            if let Some(last) = gpu.last_launch() {
                carrier.wait(&last.done).map_err(cuda_error)?;
            }
            gpu.with(handle, |api| {
                is_in_nccl.set(true);
                // SAFETY: `with` gives the communicator, and the caller vouches for the buffers.
                unsafe { api.enqueue(handle, transfers, carrier.cu_stream()) }
            })?;
            self.await_host_part(call, peers, || is_in_nccl.set(false))?;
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
            gpu.abort();
            if is_in_nccl.get() {
                self.outlast_nccl(turn, memory, &error);
            }
            if is_bridged {
                _ = stream.join(carrier);
            }
            error
        })
    }

    /// Only the end of an abort shows that NCCL's thread will launch nothing more. Until then the
    /// buffers must last: our own can be leaked, but a caller frees its own once it has them back.
    fn outlast_nccl(&self, turn: &mut Turn<'_>, memory: Memory, error: &Error) {
        let gpu = self.gpu();
        match memory {
            Memory::Staging if !gpu.await_abort(Duration::ZERO) => {
                std::mem::forget(turn.staging.take());
            }
            Memory::Borrowed if !gpu.await_abort(gpu.job.options.timeout.min(HOLDING_LIMIT)) => {
                let reason = "NCCL does not give back the call's buffers, so this process ends";
                _ = io::stderr().write_all(format!("error: {error}; {reason}\n").as_bytes());
                // SAFETY: `_exit` has no preconditions. It runs no exit handler, which could wait
                // for NCCL too.
                unsafe { libc::_exit(1) }
            }
            _ => {}
        }
    }

    /// Waits for the host's part of a call, in which NCCL connects ranks at their first use.
    /// `ended` is called if that part ends, even if the job has failed meanwhile.
    fn await_host_part(&self, call: Call, peers: &[usize], ended: impl Fn()) -> Result<()> {
        let gpu = self.gpu();
        let limit = gpu.job.options.timeout;
        let has_ended = || {
            let has_ended = gpu.is_done(self.handle)?;
            if has_ended {
                ended();
            }
            Ok(has_ended)
        };
        if gpu.poll(limit, has_ended)? {
            return Ok(());
        }
        let operation = format!("{call}, while NCCL connected,");
        Err(Error::Timeout { operation, ranks: peers.to_vec(), limit })
    }

    /// Whether all that this rank sent has left it within `limit`.
    fn flush(&self, limit: Duration) -> Result<bool> {
        let gpu = self.gpu();
        gpu.context().bind_to_thread().map_err(cuda_error)?;
        gpu.synchronize()?;
        // SAFETY: `with` is what the call asks for.
        gpu.with(self.handle, |api| unsafe { api.finalize(self.handle) })?;
        gpu.poll(limit, || gpu.is_done(self.handle))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let is_finalized = self.flush(CLOSING_LIMIT) == Ok(true);
        match self.gpu().job.health.check() {
            Ok(()) => self.gpu().close(self.handle, is_finalized),
            Err(_) => self.gpu().abort(),
        }
    }
}
