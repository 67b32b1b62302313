//! Adds the micro-batches' gradients along one tree, within a rank and across the replicas.

mod buckets;
mod compression;
mod shards;
mod ties;

use std::sync::Arc;

use dist_core::{Error, Result};

pub(crate) use self::buckets::Buckets;
use self::shards::Shards;
pub(crate) use self::ties::add_tied_uses;
use crate::assignment::Assignment;
use crate::device::{Transport, View, ViewMut};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::stats::Meter;

/// Memory for one micro-batch's gradient of one block.
pub(crate) struct Places<'a, B> {
    pub(crate) buffers: Vec<&'a mut B>,
    /// For each use of the block, which of the buffers has it, and from which element on.
    pub(crate) uses: Vec<(usize, usize)>,
}

impl<'a, B> Places<'a, B> {
    fn one_per_use(buffers: &'a mut [B]) -> Self {
        let uses = (0..buffers.len()).map(|buffer| (buffer, 0)).collect();
        Self { buffers: buffers.iter_mut().collect(), uses }
    }
}

/// Runs a block's backward pass, which overwrites the places.
pub(crate) type Fill<'a, B> = &'a mut dyn FnMut(Places<'_, B>) -> Result<()>;

/// The step that gradients are being summed for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attempt {
    pub(crate) assignment: Assignment,
    pub(crate) step: u64,
    pub(crate) loss_scale: f64,
}

/// The sums of the gradients of this rank's blocks.
pub(crate) enum Sums<D: Transport> {
    /// Each replica sums its own micro-batches first.
    Buckets(Buckets<D>),
    /// Each micro-batch's gradient goes straight to its owners: ZeRO-2 and -3.
    Shards(Shards<D>),
}

impl<D: Transport> Sums<D> {
    /// Collective.
    pub(crate) fn new(mesh: &Mesh, layout: &Arc<Layout>, device: &D) -> Result<Self> {
        Ok(match mesh.config.zero {
            2.. => Self::Shards(Shards::new(mesh, layout, device)),
            _ => Self::Buckets(Buckets::new(mesh, layout, device)?),
        })
    }

    pub(crate) fn begin(&mut self, attempt: Attempt) -> Result<()> {
        match self {
            Self::Buckets(buckets) => buckets.begin(attempt),
            Self::Shards(shards) => {
                shards.begin(attempt.assignment.leaves());
                Ok(())
            }
        }
    }

    /// Takes a block's gradient for a round. A block's rounds come in order, and every replica
    /// that joins a round without a micro-batch passes no `fill`.
    pub(crate) fn record(
        &mut self,
        meter: &mut Meter,
        assignment: &Assignment,
        block: usize,
        round: usize,
        fill: Option<Fill<'_, D::Buffer>>,
    ) -> Result<()> {
        match (self, fill) {
            (Self::Buckets(buckets), Some(fill)) => buckets.record(meter, block, round, fill),
            (Self::Buckets(_), None) => Ok(()),
            (Self::Shards(shards), fill) => {
                shards.record(meter, block, assignment.dealt_in(round), fill)
            }
        }
    }

    /// Waits until every use has its sum over the global batch.
    pub(crate) fn finish(&mut self, meter: &mut Meter) -> Result<()> {
        match self {
            Self::Buckets(buckets) => buckets.finish(meter),
            Self::Shards(shards) => shards.finish(meter),
        }
    }

    /// After [`Sums::finish`]: a use's sum, over the range of its flat that this rank updates.
    pub(crate) fn sum(&self, used: usize) -> Result<View<'_, D::Buffer>> {
        match self {
            Self::Buckets(buckets) => buckets.sum(used),
            Self::Shards(shards) => shards.sum(used),
        }
    }

    fn sum_mut(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        match self {
            Self::Buckets(buckets) => buckets.sum_mut(used),
            Self::Shards(shards) => shards.sum_mut(used),
        }
    }

    /// Adds the sum of the use `term` to that of `total`, another use of the same flat.
    fn add(&mut self, total: usize, term: usize) -> Result<()> {
        match self {
            Self::Buckets(buckets) => buckets.add(total, term),
            Self::Shards(shards) => shards.add(total, term),
        }
    }

    /// Room for a use's whole flat, until the next step. It may be the memory of the use's sum, so
    /// each element may be written only once its gradient has been applied.
    pub(crate) fn spare(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        match self {
            Self::Buckets(buckets) => buckets.whole(used),
            Self::Shards(shards) => shards.spare(used),
        }
    }

    pub(crate) fn buckets(&mut self) -> Option<&mut Buckets<D>> {
        match self {
            Self::Buckets(buckets) => Some(buckets),
            Self::Shards(_) => None,
        }
    }
}

pub(crate) fn interrupted() -> Error {
    Error::invalid("training", "an earlier step failed half-way")
}
