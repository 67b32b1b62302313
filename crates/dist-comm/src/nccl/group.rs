//! Which communicator a group uses.
//!
//! A communicator takes GPU memory, and room in `/dev/shm`. So a subgroup gets one only at its first
//! collective, and groups of the same ranks in the same order share one, which is safe because the
//! [turns](super::turns) give their calls one order.

use std::sync::{Arc, OnceLock};

use super::communicator::Communicator;
use super::gpu::Gpu;
use super::turns::{Shared, Turn};
use crate::backend::Collective;
use crate::library::{Host, Library};
use crate::{Backend, Result};

pub(crate) struct Nccl {
    own: OnceLock<Arc<Communicator>>,
    /// The whole job's. It carries every group's messages, since two ranks alone cannot make one.
    pub(super) world: Arc<Communicator>,
}

impl Library for Nccl {
    const BACKEND: Backend = Backend::Nccl;

    fn connect(host: &Host, parent: Option<&Self>) -> Result<Self> {
        if let Some(parent) = parent {
            return Ok(Self { own: OnceLock::new(), world: parent.world.clone() });
        }
        let shared = Arc::new(Shared::open(host)?);
        let mut turn = shared.take_turn(host, Host::connecting())?;
        let world = Communicator::share_or_make(&shared, host, &mut turn)?;
        Ok(Self { own: world.clone().into(), world })
    }

    fn run(&self, host: &Host, call: Collective<'_>) -> Result<()> {
        super::staged::run(self, host, call)
    }
}

impl Nccl {
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.world.shared
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.shared().gpu
    }

    /// Collective: the communicator for this group's collectives.
    pub(super) fn communicator(&self, host: &Host, turn: &mut Turn<'_>) -> Result<&Communicator> {
        if let Some(own) = self.own.get() {
            return Ok(own);
        }
        let own = Communicator::share_or_make(self.shared(), host, turn)?;
        Ok(self.own.get_or_init(|| own))
    }
}
