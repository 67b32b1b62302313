//! Adds the micro-batches' gradients along one tree, within a rank and across the replicas.

mod buckets;
mod compression;
mod shards;
mod ties;

use std::sync::Arc;

use dist_core::{BufferPool, Real, Result, kernels};

pub(crate) use self::buckets::Buckets;
use self::shards::Shards;
pub(crate) use self::ties::add_tied_uses;
use crate::Mesh;
use crate::assignment::Assignment;
use crate::layout::Layout;
use crate::stats::Meter;

/// Overwrites one slice per use of a layer with one micro-batch's gradient.
pub(crate) type Fill<'a, T> = &'a mut dyn FnMut(&mut [&mut [T]]) -> Result<()>;

/// The step that gradients are being summed for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attempt {
    pub(crate) assignment: Assignment,
    pub(crate) step: u64,
    pub(crate) loss_scale: f64,
}

pub(crate) enum Gradients<T: Real> {
    /// Each replica sums its own micro-batches first.
    Buckets(Buckets<T>),
    /// Each micro-batch's gradient goes straight to its owners: ZeRO-2 and -3.
    Shards(Shards<T>),
}

impl<T: Real> Gradients<T> {
    /// Collective.
    pub(crate) fn new(mesh: &Mesh, layout: &Arc<Layout>, pool: &BufferPool) -> Result<Self> {
        Ok(match mesh.config.zero {
            2.. => Self::Shards(Shards::new(mesh, layout, pool)),
            _ => Self::Buckets(Buckets::new(mesh, layout, pool)?),
        })
    }

    pub(crate) fn begin(&mut self, attempt: Attempt) -> Result<()> {
        match self {
            Self::Buckets(buckets) => buckets.begin(attempt),
            Self::Shards(shards) => {
                shards.begin();
                Ok(())
            }
        }
    }

    /// Takes a layer's gradient for a round. A layer's rounds come in order, and every replica
    /// that joins a round without a micro-batch passes `None`.
    pub(crate) fn record(
        &mut self,
        meter: &mut Meter,
        attempt: &Attempt,
        (layer, round): (usize, usize),
        fill: Option<Fill<'_, T>>,
    ) -> Result<()> {
        match (self, fill) {
            (Self::Buckets(buckets), Some(fill)) => buckets.record(meter, layer, round, fill),
            (Self::Buckets(_), None) => Ok(()),
            (Self::Shards(shards), fill) => {
                shards.record(meter, &attempt.assignment, layer, round, fill)
            }
        }
    }

    /// Waits until every use has its sum over the global batch.
    pub(crate) fn finish(&mut self, meter: &mut Meter) -> Result<()> {
        match self {
            Self::Buckets(buckets) => buckets.finish(meter),
            Self::Shards(shards) => shards.absorb(meter),
        }
    }

    /// After [`Gradients::finish`]: a use's sum, over the range of its segment that this rank updates.
    pub(crate) fn sum(&mut self, used: usize) -> Result<&mut [T]> {
        match self {
            Self::Buckets(buckets) => buckets.sum(used),
            Self::Shards(shards) => shards.sum(used),
        }
    }

    /// Adds the sum of the use `term` to that of `total`, another use of the same segment.
    fn add(&mut self, total: usize, term: usize) -> Result<()> {
        // Both sums may lie in one buffer, so a block at a time goes by way of the cache.
        let mut block = [T::zero(); 4096];
        let len = self.sum(term)?.len();
        for start in (0..len).step_by(block.len()) {
            let range = start..len.min(start + block.len());
            let block = &mut block[..range.len()];
            block.copy_from_slice(&self.sum(term)?[range.clone()]);
            kernels::add(&mut self.sum(total)?[range], block);
        }
        Ok(())
    }

    pub(crate) fn buckets(&mut self) -> Option<&mut Buckets<T>> {
        match self {
            Self::Buckets(buckets) => Some(buckets),
            Self::Shards(_) => None,
        }
    }
}

pub(crate) fn interrupted() -> dist_core::Error {
    dist_core::Error::invalid("training", "an earlier step failed half-way")
}
