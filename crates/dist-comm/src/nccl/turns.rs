//! The turns that keep a rank's calls of NCCL from deadlock.
//!
//! NCCL's kernels wait for their peers, so they deadlock unless all ranks run their calls in one
//! order. Groups on different threads have no such order, so one is made: a call is launched only
//! while each of its ranks holds the turn on its GPU, and each launch waits on the stream for the
//! one before it. Turns are asked for only once every rank has entered the call, so a holder never
//! waits for anybody's own code.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaSlice;
use parking_lot::{Mutex, MutexGuard};

use super::communicator::Communicator;
use super::gpu::Gpu;
use crate::backend::Operation;
use crate::collective::signature::Signature;
use crate::library::Host;
use crate::net::TICK;
use crate::service::Service;
use crate::{ReduceOp, Result};

/// The right to launch on a rank's GPU.
pub(super) type Turn<'a> = MutexGuard<'a, Resources>;

/// What only the holder of the turn may use.
#[derive(Default)]
pub(super) struct Resources {
    /// The memory through which slices are staged.
    pub(super) staging: Option<CudaSlice<u8>>,
    /// The latest communicator of each list of the job's ranks.
    pub(super) communicators: HashMap<Vec<usize>, Weak<Communicator>>,
}

/// What a rank's groups share.
pub(super) struct Shared {
    pub(super) gpu: Arc<Gpu>,
    turn: Mutex<Resources>,
    _watchdog: Service,
}

/// Collective: whether every rank passed `true`.
pub(super) fn all_agree(host: &Host, signature: Signature, mine: bool) -> Result<bool> {
    let mut least = [u8::from(mine)];
    host.on_links(signature, Operation::AllReduce { data: &mut least, op: ReduceOp::Min })?;
    Ok(least == [1])
}

impl Shared {
    pub(super) fn open(host: &Host) -> Result<Self> {
        let gpu = Arc::new(Gpu::open(host.job().clone())?);
        let watched = gpu.clone();
        let _watchdog = Service::start("dist-nccl", move |stop| watched.watch(stop))?;
        Ok(Self { gpu, turn: Mutex::default(), _watchdog })
    }

    /// Collective: the turn on every rank's GPU, for a call that all have entered.
    pub(super) fn take_turn(&self, host: &Host, signature: Signature) -> Result<Turn<'_>> {
        self.take_turn_with(&host.other_job_ranks(), |mine| all_agree(host, signature, mine))
    }

    /// The turn on the GPUs of this rank and of the job's ranks `peers`, which are all asking for
    /// it. `all_agree` is a collective of just those ranks.
    pub(super) fn take_turn_with(
        &self,
        peers: &[usize],
        all_agree: impl Fn(bool) -> Result<bool>,
    ) -> Result<Turn<'_>> {
        let turn = self.turn.try_lock();
        let all_have_it = all_agree(turn.is_some())?;
        if let Some(turn) = turn.filter(|_| all_have_it) {
            return Ok(turn);
        }
        // One by one, in an order that all groups share, so that no two wait for each other.
        let earlier = peers.iter().filter(|&&peer| peer < self.gpu.job.rank()).count();
        let barrier = |_| all_agree(true).map(drop);
        (0..earlier).try_for_each(barrier)?;
        let turn = self.own_turn()?;
        (earlier..=peers.len()).try_for_each(barrier)?;
        Ok(turn)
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
}
