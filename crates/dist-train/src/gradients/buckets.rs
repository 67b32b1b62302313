//! Gradients that a replica sums for itself, and then reduces a bucket at a time.
//!
//! A bucket keeps the partial sums of a [`TreeSum`], one *level* per subtree that is not yet
//! complete. A micro-batch that completes none is written straight to a new level; any other goes
//! to scratch and is added in while it is still in cache. After the last round, the levels are the
//! subtrees that [`Transport::sum`] takes.

use std::ops::Range;
use std::sync::Arc;

use dist_comm::{Group, SumPlan};
use dist_core::{Element, Error, Result, Subtree, TreeSum};

use super::compression::Compressed;
use super::{Attempt, Fill, Places, interrupted};
use crate::background::Background;
use crate::device::{DeviceBuffer, Transport, View, ViewMut};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::stats::Meter;

/// What a reduction takes with it to the background.
pub(super) struct Bucket<D: Transport> {
    /// Consecutive uses, laid out in that order.
    pub(super) uses: Range<usize>,
    /// The first receives the sum.
    levels: Vec<D::Buffer>,
    pub(super) compressed: Compressed<D::Real>,
}

/// What one round does to the levels.
#[derive(Clone, Copy)]
struct Push {
    /// The levels in use before it.
    depth: usize,
    /// How many of the top ones it is added to.
    additions: usize,
}

/// How every bucket is reduced in this step.
#[derive(Clone)]
struct Reduction<D> {
    device: D,
    layout: Arc<Layout>,
    attempt: Attempt,
    plan: SumPlan,
    is_ordered: bool,
    is_scattered: bool,
}

pub(crate) struct Buckets<D: Transport> {
    pub(super) device: D,
    pub(super) group: Group,
    pub(super) layout: Arc<Layout>,
    /// In the order in which the backward pass completes them. `None` while one is being reduced.
    pub(super) buckets: Vec<Option<Bucket<D>>>,
    /// The bucket of each use, and where it lies there.
    places: Vec<(usize, Range<usize>)>,
    pub(super) is_ordered: bool,
    overlaps: bool,
    /// Whether a rank needs only its own shard of each sum.
    is_scattered: bool,
    pushes: Vec<Push>,
    reduction: Option<Reduction<D>>,
    /// Per bucket, the uses that have yet to see their last round.
    unfinished: Vec<usize>,
    started: Vec<Background<Bucket<D>>>,
}

impl<D: Transport> Buckets<D> {
    pub(super) fn new(mesh: &Mesh, layout: &Arc<Layout>, device: &D) -> Result<Self> {
        let len = |used: usize| layout.flat_of(used).len;
        let mut buckets = Vec::new();
        let mut places = vec![(0, 0..0); layout.uses.len()];
        let mut end = layout.uses.len();
        while end > 0 {
            let mut start = end - 1;
            let mut total = len(start);
            while start > 0 && total + len(start - 1) <= mesh.config.bucket_elements::<D::Real>() {
                start -= 1;
                total += len(start);
            }
            let mut offset = 0;
            for (place, used) in places[start..end].iter_mut().zip(start..) {
                *place = (buckets.len(), offset..offset + len(used));
                offset += len(used);
            }
            let levels = vec![device.sum_buffer(&mesh.data, total)?];
            buckets.push(Some(Bucket {
                uses: start..end,
                levels,
                compressed: Compressed::default(),
            }));
            end = start;
        }
        Ok(Self {
            device: device.clone(),
            group: mesh.data.clone(),
            layout: layout.clone(),
            buckets,
            places,
            is_ordered: !mesh.config.unordered_sum,
            overlaps: mesh.config.overlap && mesh.data.size() > 1 && mesh.config.staleness == 0,
            is_scattered: mesh.config.shards_updates(),
            pushes: Vec::new(),
            reduction: None,
            unfinished: Vec::new(),
            started: Vec::new(),
        })
    }

    pub(super) fn begin(&mut self, attempt: Attempt) -> Result<()> {
        let assignment = attempt.assignment;
        let mut runs: Vec<_> = (0..self.group.size()).map(|rank| assignment.run_of(rank)).collect();
        let mut sum =
            if self.is_ordered { TreeSum::new(assignment.leaves()) } else { TreeSum::unordered() };
        let push = |leaf| {
            let depth = sum.partial_sums().len();
            Push { depth, additions: sum.count_additions(Subtree::leaf(leaf)) }
        };
        self.pushes = runs[self.group.rank()].clone().map(push).collect();
        if !self.is_ordered {
            // Each replica's sum is one leaf.
            for (leaf, run) in runs.iter_mut().filter(|run| !Range::is_empty(run)).enumerate() {
                *run = leaf..leaf + 1;
            }
        }
        let levels =
            self.pushes.iter().map(|push| push.depth + 1 - push.additions).max().unwrap_or(0);
        self.unfinished.clear();
        for bucket in &mut self.buckets {
            let bucket = bucket.as_mut().ok_or_else(interrupted)?;
            while bucket.levels.len() < levels {
                bucket.levels.push(self.device.zeros(D::Real::DTYPE, bucket.levels[0].len())?);
            }
            self.unfinished.push(bucket.uses.len());
        }
        self.reduction = Some(Reduction {
            device: self.device.clone(),
            layout: self.layout.clone(),
            attempt,
            plan: SumPlan::new(&runs)?,
            is_ordered: self.is_ordered,
            is_scattered: self.is_scattered,
        });
        Ok(())
    }

    pub(super) fn record(
        &mut self,
        meter: &mut Meter,
        block: usize,
        round: usize,
        fill: Fill<'_, D::Buffer>,
    ) -> Result<()> {
        let uses = self.layout.blocks[block].uses.clone();
        let Push { depth, additions } = self.pushes[round];
        if additions == 0 {
            meter.compute("backward", || fill(self.places_at(depth, uses.clone())))?;
        } else {
            let scratch =
                |used: usize| self.device.scratch(D::Real::DTYPE, self.places[used].1.len());
            let mut terms = uses.clone().map(scratch).collect::<Result<Vec<_>>>()?;
            meter.compute("backward", || fill(Places::one_per_use(&mut terms)))?;
            meter.compute("accumulate", || {
                let mut terms = uses.clone().zip(&mut terms);
                terms.try_for_each(|(used, term)| {
                    self.accumulate(used, term, depth - additions..depth)
                })
            })?;
        }
        if round + 1 == self.pushes.len() {
            uses.for_each(|used| self.unfinished[self.places[used].0] -= 1);
            self.start_finished()?;
        }
        Ok(())
    }

    fn places_at(&mut self, level: usize, uses: Range<usize>) -> Places<'_, D::Buffer> {
        let mut places = Places { buffers: Vec::new(), uses: Vec::new() };
        for bucket in self.buckets.iter_mut().rev().flatten() {
            let shared = uses.start.max(bucket.uses.start)..uses.end.min(bucket.uses.end);
            if !shared.is_empty() {
                let buffer = places.buffers.len();
                places.uses.extend(shared.map(|used| (buffer, self.places[used].1.start)));
                places.buffers.push(&mut bucket.levels[level]);
            }
        }
        places
    }

    /// Adds `term` to a use's `levels`, from the top down, and leaves the sum in the lowest.
    fn accumulate(
        &mut self,
        used: usize,
        term: &mut D::Buffer,
        levels: Range<usize>,
    ) -> Result<()> {
        let (bucket, place) = &self.places[used];
        let bucket = self.buckets[*bucket].as_mut().ok_or_else(interrupted)?;
        // Only the lowest level lives on, so the others need not be written.
        for level in bucket.levels[levels.start + 1..levels.end].iter().rev() {
            self.device.add(term.view_mut(), level.view().slice(place.clone()))?;
        }
        self.device.add(bucket.levels[levels.start].view_mut().slice(place.clone()), term.view())
    }

    /// Starts the finished buckets, always in one order, since replicas may finish them in
    /// different ones. Nothing is left to overlap the last, so that waits for [`Buckets::finish`].
    fn start_finished(&mut self) -> Result<()> {
        while self.overlaps
            && self.started.len() + 1 < self.buckets.len()
            && self.unfinished[self.started.len()] == 0
        {
            let bucket = self.buckets[self.started.len()].take().ok_or_else(interrupted)?;
            let reduction = self.reduction.clone().ok_or_else(interrupted)?;
            let reduce =
                move |_: &D, group: &Group, bucket: &mut Bucket<D>| reduction.run(group, bucket);
            self.started.push(Background::start(&self.device, &self.group, bucket, reduce));
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, meter: &mut Meter) -> Result<()> {
        let reduction = self.reduction.take().ok_or_else(interrupted)?;
        meter.wait("reduce", || {
            let started = self.started.len();
            self.take_back()?;
            self.buckets[started..].iter_mut().try_for_each(|bucket| {
                reduction.run(&self.group, bucket.as_mut().ok_or_else(interrupted)?)
            })
        })
    }

    /// Waits for the reductions that have been started. The buckets come back even if those failed.
    pub(super) fn take_back(&mut self) -> Result<()> {
        let mut result = Ok(());
        for (place, started) in self.buckets.iter_mut().zip(self.started.drain(..)) {
            let (bucket, outcome) = started.wait_for_buffers()?;
            *place = Some(bucket);
            result = result.and(outcome);
        }
        result
    }

    /// A use's bucket, and the part of it that has the sum for the weights that this rank updates.
    fn place_of_sum(&self, used: usize) -> (usize, Range<usize>) {
        let (bucket, place) = &self.places[used];
        let updated = &self.layout.flat_of(used).updated;
        (*bucket, place.start + updated.start..place.start + updated.end)
    }

    pub(super) fn sum(&self, used: usize) -> Result<View<'_, D::Buffer>> {
        let (bucket, range) = self.place_of_sum(used);
        Ok(self.buckets[bucket].as_ref().ok_or_else(interrupted)?.levels[0].view().slice(range))
    }

    pub(super) fn sum_mut(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        let updated = self.layout.flat_of(used).updated.clone();
        Ok(self.whole(used)?.slice(updated))
    }

    pub(super) fn whole(&mut self, used: usize) -> Result<ViewMut<'_, D::Buffer>> {
        let (bucket, place) = self.places[used].clone();
        Ok(self.buckets[bucket].as_mut().ok_or_else(interrupted)?.levels[0].view_mut().slice(place))
    }

    pub(super) fn add(&mut self, total: usize, term: usize) -> Result<()> {
        let (total_bucket, total_range) = self.place_of_sum(total);
        let (term_bucket, term_range) = self.place_of_sum(term);
        if total_bucket == term_bucket {
            let device = self.device.clone();
            return device.add_within(self.sum_mut(total)?, term_range);
        }
        let both =
            self.buckets.get_disjoint_mut([total_bucket, term_bucket]).map_err(Error::external)?;
        let [Some(total), Some(term)] = both else { return Err(interrupted()) };
        self.device.add(
            total.levels[0].view_mut().slice(total_range),
            term.levels[0].view().slice(term_range),
        )
    }
}

impl<D: Transport> Reduction<D> {
    fn run(&self, group: &Group, bucket: &mut Bucket<D>) -> Result<()> {
        let Self { device, plan, .. } = self;
        let subtrees = plan.subtrees(group.rank()).len();
        let [first, rest @ ..] = &mut bucket.levels[..subtrees.max(1)] else {
            return Err(interrupted());
        };
        if subtrees == 0 && !self.is_ordered {
            device.clear(first.view_mut())?;
        }
        if bucket.compressed.sum(device, group, first.view_mut(), &self.attempt)? {
            return Ok(());
        }
        let rest_at = |place: &Range<usize>| {
            Vec::from_iter(rest.iter().map(|level| level.view().slice(place.clone())))
        };
        if self.is_scattered {
            let mut place = 0..0;
            bucket.uses.clone().map(|used| self.layout.flat_of(used)).try_for_each(|flat| {
                place = place.end..place.end + flat.len;
                device.sum(
                    group,
                    plan,
                    first.view_mut().slice(place.clone()),
                    &rest_at(&place),
                    Some(&flat.shards),
                )
            })
        } else if self.is_ordered {
            let rest = rest_at(&(0..first.len()));
            device.sum(group, plan, first.view_mut(), &rest, None)
        } else {
            device.sum_in_any_order(group, first.view_mut())
        }
    }
}
