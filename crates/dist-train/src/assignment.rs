use std::ops::Range;

use crate::mesh::Mesh;

/// Which micro-batches of a global batch each replica computes. A replica works in *rounds* of
/// one micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    samples: usize,
    micro_batch: usize,
    workers: usize,
    replica: usize,
    /// Micro-batches are dealt out in turn, and every replica joins every round, with a micro-batch
    /// or without. Otherwise each replica has one run of them.
    dealt: bool,
}

impl Assignment {
    pub(crate) fn new(mesh: &Mesh, samples: usize) -> Self {
        Self {
            samples,
            micro_batch: mesh.config.micro_batch,
            workers: mesh.workers(),
            replica: mesh.data.rank(),
            dealt: mesh.config.zero >= 2,
        }
    }

    /// The micro-batches of the global batch, which are the leaves of the summation tree.
    pub(crate) fn leaves(&self) -> usize {
        self.samples.div_ceil(self.micro_batch)
    }

    /// The run of a rank of the data group, when they are not dealt. A server's is empty.
    pub(crate) fn run_of(&self, replica: usize) -> Range<usize> {
        let edge =
            |replica: usize| (self.leaves() * replica.min(self.workers)).div_ceil(self.workers);
        edge(replica)..edge(replica + 1)
    }

    /// The micro-batches of one round, by replica, when they are dealt.
    pub(crate) fn dealt_in(&self, round: usize) -> Range<usize> {
        round * self.workers..self.leaves().min((round + 1) * self.workers)
    }

    pub(crate) fn rounds(&self) -> usize {
        if self.dealt {
            self.leaves().div_ceil(self.workers)
        } else {
            self.run_of(self.replica).len()
        }
    }

    /// The micro-batches of the rank of the data group that has the fewest. A server has none.
    pub(crate) fn fewest_rounds(&self, has_servers: bool) -> usize {
        if has_servers { 0 } else { self.leaves() / self.workers }
    }

    /// The positions in the global batch of this replica's samples in a round, if it has any.
    pub(crate) fn positions(&self, round: usize) -> Option<Range<usize>> {
        let leaf = match self.dealt {
            true => self.dealt_in(round).nth(self.replica),
            false => self.run_of(self.replica).nth(round),
        };
        let first = leaf? * self.micro_batch;
        Some(first..self.samples.min(first.saturating_add(self.micro_batch)))
    }
}
