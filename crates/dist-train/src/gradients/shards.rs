//! Gradients under ZeRO-2 and -3. Each layer's gradient goes to its owners after every round, and
//! they keep the tree's partial sums for their shares alone.

use std::ops::Range;
use std::sync::Arc;

use dist_comm::{Group, Pending};
use dist_core::{Buffer, BufferPool, Real, Result, Subtree, kernels};

use super::{Fill, interrupted};
use crate::Mesh;
use crate::assignment::Assignment;
use crate::layout::Layout;
use crate::stats::Meter;

/// One layer's gradient for one round, on its way.
struct Exchange<T> {
    uses: Range<usize>,
    /// The round's micro-batches, out of `total`. The first ranks of the group hold one each.
    leaves: Range<usize>,
    total: usize,
    /// Per use, this rank's whole gradient, if it has one.
    sent: Vec<Buffer<T>>,
    /// Per use, this rank's share of each leaf.
    received: Vec<Buffer<T>>,
}

pub(crate) struct Shards<T> {
    group: Group,
    layout: Arc<Layout>,
    pool: BufferPool,
    ordered: bool,
    overlap: bool,
    /// Per use, the sums of the subtrees so far, from left to right.
    stacks: Vec<Vec<(Subtree, Buffer<T>)>>,
    travelling: Option<Pending<Exchange<T>>>,
}

impl<T: Real> Shards<T> {
    pub(super) fn new(mesh: &Mesh, layout: &Arc<Layout>, pool: &BufferPool) -> Self {
        Self {
            group: mesh.data.clone(),
            layout: layout.clone(),
            pool: pool.clone(),
            ordered: !mesh.config.unordered_sum,
            overlap: mesh.config.overlap,
            stacks: layout.uses.iter().map(|_| Vec::new()).collect(),
            travelling: None,
        }
    }

    pub(super) fn begin(&mut self) {
        self.stacks.iter_mut().for_each(Vec::clear);
    }

    pub(super) fn record(
        &mut self,
        meter: &mut Meter,
        assignment: &Assignment,
        layer: usize,
        round: usize,
        fill: Option<Fill<'_, T>>,
    ) -> Result<()> {
        let (uses, leaves) = (self.layout.layers[layer].uses.clone(), assignment.dealt_in(round));
        let mut sent = Vec::new();
        if let Some(fill) = fill {
            sent = uses
                .clone()
                .map(|used| self.pool.take(self.layout.segment_of(used).len))
                .collect::<Result<_>>()?;
            let mut slices: Vec<&mut [T]> =
                sent.iter_mut().map(|gradient| &mut gradient[..]).collect();
            meter.compute("backward", || fill(&mut slices))?;
        }
        // One exchange at a time bounds the memory, and has had this layer's pass to finish in.
        self.absorb(meter)?;
        let received = uses
            .clone()
            .map(|used| self.pool.take(leaves.len() * self.layout.segment_of(used).own.len()));
        let received = received.collect::<Result<_>>()?;
        let (exchange, layout) = (
            Exchange { uses, leaves, total: assignment.leaves(), sent, received },
            self.layout.clone(),
        );
        self.travelling =
            Some(self.group.start(exchange, move |group, exchange| exchange.run(group, &layout)));
        if self.overlap { Ok(()) } else { self.absorb(meter) }
    }

    /// Waits for the exchange under way, and adds what it brought.
    pub(super) fn absorb(&mut self, meter: &mut Meter) -> Result<()> {
        let Some(pending) = self.travelling.take() else { return Ok(()) };
        let Exchange { uses, leaves, total, mut received, .. } =
            meter.wait("reduce", || pending.wait())?;
        meter.compute("accumulate", || {
            uses.zip(&mut received)
                .try_for_each(|(used, shares)| self.push(used, leaves.clone(), total, shares))
        })
    }

    /// Adds `leaves`, whose shares lie one after another in `shares`, to a use's stack.
    fn push(
        &mut self,
        used: usize,
        leaves: Range<usize>,
        total: usize,
        shares: &mut [T],
    ) -> Result<()> {
        let (len, stack) = (shares.len() / leaves.len(), &mut self.stacks[used]);
        for mut top in Subtree::cover(leaves.clone(), total) {
            let Range { start, end } = top.leaves();
            let sum = add_pairwise(
                &mut shares[(start - leaves.start) * len..(end - leaves.start) * len],
                len,
            );
            let mut kept: Option<Buffer<T>> = None;
            while let Some((left, mut buffer)) =
                stack.pop_if(|(left, _)| !self.ordered || left.join(top, total).is_some())
            {
                kernels::add(&mut buffer, kept.as_deref().unwrap_or(sum));
                (top, kept) = (left.join(top, total).unwrap_or(top), Some(buffer));
            }
            let buffer = match kept {
                Some(buffer) => buffer,
                None => {
                    let mut buffer = self.pool.take(len)?;
                    buffer.copy_from_slice(sum);
                    buffer
                }
            };
            stack.push((top, buffer));
        }
        Ok(())
    }

    pub(super) fn sum(&mut self, used: usize) -> Result<&mut [T]> {
        match &mut self.stacks[used][..] {
            [(_, sum)] => Ok(sum),
            _ => Err(interrupted()),
        }
    }
}

/// Adds the leaves of one subtree, `len` elements each, in place, and returns their sum.
fn add_pairwise<T: Real>(leaves: &mut [T], len: usize) -> &[T] {
    let mut width = len;
    while width < leaves.len() {
        for pair in leaves.chunks_mut(2 * width).filter(|pair| pair.len() > width) {
            let (left, right) = pair.split_at_mut(width);
            kernels::add(&mut left[..len], &right[..len]);
        }
        width *= 2;
    }
    &leaves[..len]
}

impl<T: Real> Exchange<T> {
    fn run(&mut self, group: &Group, layout: &Layout) -> dist_comm::Result<()> {
        let nothing = vec![0; group.size()];
        for (index, (used, received)) in self.uses.clone().zip(&mut self.received).enumerate() {
            let segment = layout.segment_of(used);
            let mut expected = nothing.clone();
            expected[..self.leaves.len()].fill(segment.own.len());
            let (sent, shares) =
                self.sent.get(index).map_or((&[][..], &nothing), |sent| (sent, &segment.shares));
            group.all_to_all_uneven(sent, shares, received, &expected)?;
        }
        Ok(())
    }
}
