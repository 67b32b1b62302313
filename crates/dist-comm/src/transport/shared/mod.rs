//! Reductions among ranks that can all see one region of memory.
//!
//! Each rank reads its share of every term where it lies, and writes the result over every rank's
//! first term. The terms lie either in group buffers, which are then never copied, or in each
//! rank's staging. The links carry only the barriers. The bytes that cross between ranks are
//! counted, and are a ring's.

mod allocation;
mod buffers;
mod detach;
mod in_place;
pub(super) mod read_only;
mod share;
mod staged;

use std::ops::Range;

use self::buffers::Buffers;
use self::staged::Staging;
use super::Site;
use crate::algorithms::{Order, Reduction, Runner};
use crate::backend::{Collective, Memory, Operation, Shares, Traffic};
use crate::{Algorithm, ReduceOp, Result};

/// Up to this W × n, the terms go through the links in less time than a second barrier takes.
const LINKED_BYTES: usize = 8 << 10;

/// One group's shared memory.
#[derive(Default)]
pub(super) struct SharedMemory {
    buffers: Buffers,
    staging: Staging,
    stack: Vec<u128>,
}

/// One rank's part in a reduction.
struct Task<'a> {
    site: &'a Site,
    data: &'a mut [u8],
    rest: &'a [&'a [u8]],
    order: Order<'a>,
    reduction: Reduction,
    /// Given for a reduce-scatter, in which a rank keeps its share to itself.
    shares: Option<&'a Shares>,
}

impl SharedMemory {
    pub(super) fn allocate(
        &mut self,
        site: &Site,
        runner: &mut Runner<'_>,
        bytes: usize,
    ) -> Result<Option<Memory>> {
        self.buffers.allocate(site, runner, bytes)
    }

    /// Runs `call` if it is a reduction that gains from shared memory, and says whether it did.
    /// Every rank decides alike.
    #[inline]
    pub(super) fn reduce(
        &mut self,
        site: &Site,
        runner: &mut Runner<'_>,
        call: &mut Collective<'_>,
    ) -> Result<bool> {
        let size = site.topology.size();
        let (data, rest, order, op, shares) = match &mut call.operation {
            Operation::AllReduce { data, op } if runner.tuning.algorithm == Algorithm::Auto => {
                (&mut **data, &[][..], Order::Ranks(size), *op, None)
            }
            Operation::OrderedSum { plan, data, rest, shares } => {
                (&mut **data, *rest, Order::Plan(plan), ReduceOp::Sum, *shares)
            }
            _ => return Ok(false),
        };
        if data.len().saturating_mul(size) <= LINKED_BYTES || size == 1 || !site.all_near() {
            return Ok(false);
        }
        let task = &mut Task {
            site,
            data,
            rest,
            order,
            reduction: Reduction::new(call.dtype, op)?,
            shares,
        };
        Ok(self.buffers.ever_shared()
            && in_place::reduce(task, runner, &self.buffers, &mut self.stack)?
            || shares.is_none() && self.staging.reduce(task, runner, &mut self.stack)?)
    }
}

impl Task<'_> {
    fn most_terms(&self) -> usize {
        (0..self.site.topology.size())
            .map(|rank| self.order.terms_of(rank).len())
            .fold(1, usize::max)
    }

    /// Counts what crosses when this rank owns `share` of `len` bytes.
    fn count(&self, share: &Range<usize>, len: usize) {
        let (rank, size) = (self.site.topology.rank(), self.site.topology.size());
        let (my_terms, spread) =
            (self.order.terms_of(rank).len(), usize::from(self.shares.is_none()));
        let (own, others) = (share.len(), len - share.len());
        self.site.count(Traffic {
            steps: 0,
            bytes_sent: (my_terms * others + spread * (size - 1) * own) as u64,
            bytes_received: ((self.order.terms() - my_terms) * own + spread * others) as u64,
        });
    }
}
