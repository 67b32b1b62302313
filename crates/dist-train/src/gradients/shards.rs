//! Gradients under ZeRO-2 and -3. Each block's gradient goes to its owners after every round, and
//! they keep the tree's partial sums for their shards alone.

use std::ops::Range;
use std::sync::Arc;

use dist_comm::Group;
use dist_core::{Element, Error, Result, Subtree, TreeSum};

use super::{Fill, Places, interrupted};
use crate::background::Background;
use crate::device::{DeviceBuffer, Transport, View, ViewMut};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::stats::Meter;

/// One block's gradient for one round, on its way.
struct Exchange<B> {
    uses: Range<usize>,
    /// The round's micro-batches. The first ranks of the group hold one each.
    leaves: Range<usize>,
    /// Per use, this rank's whole gradient, or an empty buffer if it has no micro-batch.
    sent: Vec<B>,
    /// Per use, this rank's shard of each leaf, one after another.
    received: Vec<B>,
}

/// This rank's shard of the sum of a subtree.
enum PartialSum<B> {
    Kept(B),
    /// It still lies in this range of what an exchange brought, so that most sums need no copy.
    Received(Range<usize>),
}

pub(crate) struct Shards<D: Transport> {
    device: D,
    group: Group,
    layout: Arc<Layout>,
    is_ordered: bool,
    overlaps: bool,
    /// Per use, while its rounds come in.
    trees: Vec<TreeSum<PartialSum<D::Buffer>>>,
    /// Per use, after the last round.
    roots: Vec<D::Buffer>,
    /// Per use, what [`Shards::spare`] has lent.
    spares: Vec<Option<D::Buffer>>,
    in_flight: Option<Background<Exchange<D::Buffer>>>,
}

impl<D: Transport> Shards<D> {
    pub(super) fn new(mesh: &Mesh, layout: &Arc<Layout>, device: &D) -> Self {
        Self {
            device: device.clone(),
            group: mesh.data.clone(),
            layout: layout.clone(),
            is_ordered: !mesh.config.unordered_sum,
            overlaps: mesh.config.overlap,
            trees: Vec::new(),
            roots: Vec::new(),
            spares: Vec::new(),
            in_flight: None,
        }
    }

    pub(super) fn begin(&mut self, leaves: usize) {
        let tree = |_| if self.is_ordered { TreeSum::new(leaves) } else { TreeSum::unordered() };
        self.trees = self.layout.uses.iter().map(tree).collect();
        self.roots.clear();
        self.spares = self.layout.uses.iter().map(|_| None).collect();
    }

    /// `leaves` are the micro-batches that the replicas have in this round.
    pub(super) fn record(
        &mut self,
        meter: &mut Meter,
        block: usize,
        leaves: Range<usize>,
        fill: Option<Fill<'_, D::Buffer>>,
    ) -> Result<()> {
        let uses = self.layout.blocks[block].uses.clone();
        let copies = usize::from(fill.is_some());
        let mut sent = self.scratch(uses.clone(), |used| copies * self.layout.flat_of(used).len)?;
        if let Some(fill) = fill {
            meter.compute("backward", || fill(Places::one_per_use(&mut sent)))?;
        }
        if uses.is_empty() {
            return Ok(());
        }
        // One exchange at a time bounds the memory, and has had this block's pass to finish in.
        self.absorb(meter)?;
        let received =
            self.scratch(uses.clone(), |used| leaves.len() * self.layout.flat_of(used).own.len())?;
        let exchange = Exchange { uses, leaves, sent, received };
        let layout = self.layout.clone();
        let run = move |device: &D, group: &Group, exchange: &mut Exchange<_>| {
            exchange.run(device, group, &layout)
        };
        self.in_flight = Some(Background::start(&self.device, &self.group, exchange, run));
        if self.overlaps { Ok(()) } else { self.absorb(meter) }
    }

    fn scratch(&self, uses: Range<usize>, len: impl Fn(usize) -> usize) -> Result<Vec<D::Buffer>> {
        uses.map(|used| self.device.scratch(D::Real::DTYPE, len(used))).collect()
    }

    /// Waits for the exchange under way, and adds what it brought.
    fn absorb(&mut self, meter: &mut Meter) -> Result<()> {
        let Some(in_flight) = self.in_flight.take() else { return Ok(()) };
        let Exchange { uses, leaves, received, .. } = meter.wait("reduce", || in_flight.wait())?;
        meter.compute("accumulate", || {
            uses.zip(received)
                .try_for_each(|(used, received)| self.push(used, leaves.clone(), received))
        })
    }

    /// Adds `leaves`, whose shards lie one after another in `received`, to a use's tree.
    fn push(&mut self, used: usize, leaves: Range<usize>, mut received: D::Buffer) -> Result<()> {
        let Self { device, trees, .. } = self;
        let len = received.len() / leaves.len();
        for (index, leaf) in leaves.enumerate() {
            let term = PartialSum::Received(index * len..(index + 1) * len);
            trees[used].push(Subtree::leaf(leaf), term, |mut left, right| {
                match (&mut left, right) {
                    (PartialSum::Kept(sum), right) => {
                        device.add(sum.view_mut(), right.view(&received))?
                    }
                    (PartialSum::Received(sum), PartialSum::Received(term)) => {
                        device.add_within(received.view_mut().slice(sum.clone()), term)?;
                    }
                    (PartialSum::Received(_), PartialSum::Kept(_)) => {
                        unreachable!("what is kept came first")
                    }
                }
                Ok(left)
            })?;
        }
        for sum in
            trees[used].partial_sums_mut().filter(|sum| matches!(sum, PartialSum::Received(_)))
        {
            let mut kept = device.scratch(D::Real::DTYPE, len)?;
            device.copy(sum.view(&received), kept.view_mut())?;
            *sum = PartialSum::Kept(kept);
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, meter: &mut Meter) -> Result<()> {
        self.absorb(meter)?;
        let root = |tree: TreeSum<_>| match tree.into_root() {
            Some(PartialSum::Kept(root)) => Ok(root),
            _ => Err(interrupted()),
        };
        self.roots = self.trees.drain(..).map(root).collect::<Result<_>>()?;
        Ok(())
    }

    pub(super) fn sum(&self, used: usize) -> Result<View<'_, D::Buffer>> {
        self.roots.get(used).map(DeviceBuffer::view).ok_or_else(interrupted)
    }

    pub(super) fn sum_mut(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        self.roots.get_mut(used).map(DeviceBuffer::view_mut).ok_or_else(interrupted)
    }

    pub(super) fn add(&mut self, total: usize, term: usize) -> Result<()> {
        let [total, term] = self.roots.get_disjoint_mut([total, term]).map_err(Error::external)?;
        self.device.add(total.view_mut(), term.view())
    }

    pub(super) fn spare(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        let spare = match self.spares[used].take() {
            Some(spare) => spare,
            None => self.device.scratch(D::Real::DTYPE, self.layout.flat_of(used).len)?,
        };
        Ok(self.spares[used].insert(spare).view_mut())
    }
}

impl<B: DeviceBuffer> PartialSum<B> {
    fn view<'a>(&'a self, received: &'a B) -> View<'a, B> {
        match self {
            Self::Kept(sum) => sum.view(),
            Self::Received(range) => received.view().slice(range.clone()),
        }
    }
}

impl<B: DeviceBuffer> Exchange<B> {
    fn run(
        &mut self,
        device: &impl Transport<Buffer = B>,
        group: &Group,
        layout: &Layout,
    ) -> Result<()> {
        let nothing = vec![0; group.size()];
        let has_micro_batch = group.rank() < self.leaves.len();
        for ((used, sent), received) in self.uses.clone().zip(&self.sent).zip(&mut self.received) {
            let flat = layout.flat_of(used);
            let shards = if has_micro_batch { &flat.shards } else { &nothing };
            let mut expected = nothing.clone();
            expected[..self.leaves.len()].fill(flat.own.len());
            device.all_to_all(group, sent.view(), shards, received.view_mut(), &expected)?;
        }
        Ok(())
    }
}
