//! Gradients that a replica sums for itself, and then reduces a bucket at a time.
//!
//! A bucket keeps a stack of partial sums, one *level* per subtree that is not yet complete. A
//! micro-batch that completes none is written straight to a new level; any other goes to scratch
//! and is added in while it is still in cache. After the last round, the levels are the subtrees
//! that [`Group::ordered_sum`] takes.

use std::ops::Range;
use std::sync::Arc;

use dist_comm::{Group, GroupBuffer, Pending, ReduceOp, SumPlan};
use dist_core::{Buffer, BufferPool, Real, Result, Subtree, kernels};

use super::compression::Compressed;
use super::{Attempt, Fill, interrupted};
use crate::Mesh;
use crate::layout::Layout;
use crate::stats::Meter;

/// What a reduction takes with it to the background.
pub(super) struct Bucket<T: Real> {
    /// Consecutive uses, laid out in that order.
    pub(super) uses: Range<usize>,
    /// The bottom level, which receives the sum.
    bottom: GroupBuffer<T>,
    upper: Vec<Buffer<T>>,
    pub(super) compressed: Compressed<T>,
}

/// What one round does to the stack.
#[derive(Clone, Copy)]
struct Push {
    depth: usize,
    joins: usize,
}

/// How every bucket is reduced in this step.
#[derive(Clone)]
struct Reduction {
    layout: Arc<Layout>,
    attempt: Attempt,
    plan: SumPlan,
    ordered: bool,
    scattered: bool,
}

pub(crate) struct Buckets<T: Real> {
    pub(super) group: Group,
    pub(super) layout: Arc<Layout>,
    pub(super) pool: BufferPool,
    /// In the order in which the backward pass completes them. `None` while one is being reduced.
    pub(super) buckets: Vec<Option<Bucket<T>>>,
    /// The bucket of each use, and where it lies there.
    places: Vec<(usize, Range<usize>)>,
    pub(super) ordered: bool,
    overlap: bool,
    scattered: bool,
    pushes: Vec<Push>,
    reduction: Option<Reduction>,
    /// Per bucket, the uses that have yet to see their last round.
    unfinished: Vec<usize>,
    started: Vec<Pending<Bucket<T>>>,
}

impl<T: Real> Buckets<T> {
    pub(super) fn new(mesh: &Mesh, layout: &Arc<Layout>, pool: &BufferPool) -> Result<Self> {
        let len = |used: usize| layout.segment_of(used).len;
        let (mut buckets, mut places) = (Vec::new(), vec![(0, 0..0); layout.uses.len()]);
        let mut end = layout.uses.len();
        while end > 0 {
            let (mut start, mut total) = (end - 1, len(end - 1));
            while start > 0 && total + len(start - 1) <= mesh.config.bucket_elements::<T>() {
                start -= 1;
                total += len(start);
            }
            let mut offset = 0;
            for (place, used) in places[start..end].iter_mut().zip(start..) {
                *place = (buckets.len(), offset..offset + len(used));
                offset += len(used);
            }
            let (bottom, compressed) = (mesh.data.alloc(total)?, Compressed::default());
            buckets.push(Some(Bucket { uses: start..end, bottom, upper: Vec::new(), compressed }));
            end = start;
        }
        Ok(Self {
            group: mesh.data.clone(),
            layout: layout.clone(),
            pool: pool.clone(),
            buckets,
            places,
            ordered: !mesh.config.unordered_sum,
            overlap: mesh.config.overlap && mesh.data.size() > 1 && mesh.config.staleness == 0,
            scattered: mesh.config.shards_updates(),
            pushes: Vec::new(),
            reduction: None,
            unfinished: Vec::new(),
            started: Vec::new(),
        })
    }

    pub(super) fn begin(&mut self, attempt: Attempt) -> Result<()> {
        let assignment = attempt.assignment;
        let mut runs: Vec<_> = (0..self.group.size()).map(|rank| assignment.run_of(rank)).collect();
        self.pushes = pushes(runs[self.group.rank()].clone(), assignment.leaves(), self.ordered);
        if !self.ordered {
            // Each replica's sum is one leaf.
            for (leaf, run) in runs.iter_mut().filter(|run| !Range::is_empty(run)).enumerate() {
                *run = leaf..leaf + 1;
            }
        }
        let levels = self.pushes.iter().map(|push| push.depth + 1 - push.joins).max().unwrap_or(0);
        self.unfinished.clear();
        for bucket in &mut self.buckets {
            let bucket = bucket.as_mut().ok_or_else(interrupted)?;
            while bucket.upper.len() + 1 < levels {
                bucket.upper.push(Buffer::zeros(bucket.bottom.len())?);
            }
            self.unfinished.push(bucket.uses.len());
        }
        self.reduction = Some(Reduction {
            layout: self.layout.clone(),
            attempt,
            plan: SumPlan::new(&runs)?,
            ordered: self.ordered,
            scattered: self.scattered,
        });
        Ok(())
    }

    pub(super) fn record(
        &mut self,
        meter: &mut Meter,
        layer: usize,
        round: usize,
        fill: Fill<'_, T>,
    ) -> Result<()> {
        let (uses, Push { depth, joins }) =
            (self.layout.layers[layer].uses.clone(), self.pushes[round]);
        if joins == 0 {
            meter.compute("backward", || fill(&mut self.level(depth, uses.clone())))?;
        } else {
            let scratch = uses.clone().map(|used| self.pool.take(self.places[used].1.len()));
            let mut scratch = scratch.collect::<Result<Vec<Buffer<T>>>>()?;
            let mut terms: Vec<&mut [T]> = scratch.iter_mut().map(|term| &mut term[..]).collect();
            meter.compute("backward", || fill(&mut terms))?;
            meter.compute("accumulate", || {
                for level in (depth - joins..depth).rev() {
                    for (sum, term) in self.level(level, uses.clone()).into_iter().zip(&mut terms) {
                        // Only the lowest level lives on, so the others need not be written.
                        if level == depth - joins {
                            kernels::add(sum, term)
                        } else {
                            kernels::add(term, sum)
                        }
                    }
                }
            });
        }
        if round + 1 == self.pushes.len() {
            uses.for_each(|used| self.unfinished[self.places[used].0] -= 1);
            self.start_finished()?;
        }
        Ok(())
    }

    /// One slice of `level` per use.
    pub(crate) fn level(&mut self, level: usize, uses: Range<usize>) -> Vec<&mut [T]> {
        let mut slices = Vec::with_capacity(uses.len());
        for bucket in self.buckets.iter_mut().rev().flatten() {
            let shared = uses.start.max(bucket.uses.start)..uses.end.min(bucket.uses.end);
            if shared.is_empty() {
                continue;
            }
            let all =
                if level == 0 { &mut bucket.bottom[..] } else { &mut bucket.upper[level - 1][..] };
            let mut rest = &mut all[self.places[shared.start].1.start..];
            slices
                .extend(shared.filter_map(|used| rest.split_off_mut(..self.places[used].1.len())));
        }
        slices
    }

    /// Starts the finished buckets, always in one order, since replicas may finish them in
    /// different ones. Nothing is left to overlap the last, so that waits for [`Buckets::finish`].
    fn start_finished(&mut self) -> Result<()> {
        while self.overlap
            && self.started.len() + 1 < self.buckets.len()
            && self.unfinished[self.started.len()] == 0
        {
            let bucket = self.buckets[self.started.len()].take().ok_or_else(interrupted)?;
            let reduction = self.reduction.clone().ok_or_else(interrupted)?;
            self.started
                .push(self.group.start(bucket, move |group, bucket| reduction.run(group, bucket)));
        }
        Ok(())
    }

    pub(super) fn finish(&mut self, meter: &mut Meter) -> Result<()> {
        let reduction = self.reduction.take().ok_or_else(interrupted)?;
        meter.wait("reduce", || {
            let mut started = self.started.drain(..);
            for bucket in &mut self.buckets {
                match started.next() {
                    Some(pending) => *bucket = Some(pending.wait()?),
                    None => reduction.run(&self.group, bucket.as_mut().ok_or_else(interrupted)?)?,
                }
            }
            Ok(())
        })
    }

    pub(super) fn sum(&mut self, used: usize) -> Result<&mut [T]> {
        let (bucket, place) = self.places[used].clone();
        let bucket = self.buckets[bucket].as_mut().ok_or_else(interrupted)?;
        Ok(&mut bucket.bottom[place][self.layout.segment_of(used).updated.clone()])
    }
}

/// What each of `leaves` does to the stack. Unordered, each joins the one sum so far.
fn pushes(leaves: Range<usize>, total: usize, ordered: bool) -> Vec<Push> {
    let mut stack: Vec<Subtree> = Vec::new();
    let push = |leaf| {
        let (depth, mut top) = (stack.len(), Subtree::leaf(leaf));
        while let Some(parent) =
            stack.last().and_then(|left| if ordered { left.join(top, total) } else { Some(top) })
        {
            stack.pop();
            top = parent;
        }
        stack.push(top);
        Push { depth, joins: depth + 1 - stack.len() }
    };
    leaves.map(push).collect()
}

impl Reduction {
    fn run<T: Real>(&self, group: &Group, bucket: &mut Bucket<T>) -> dist_comm::Result<()> {
        let Bucket { uses, bottom, upper, compressed } = bucket;
        let subtrees = self.plan.subtrees(group.rank()).len();
        let upper = &upper[..subtrees.saturating_sub(1)];
        if subtrees == 0 && !self.ordered {
            bottom.fill(T::zero());
        }
        if compressed.sum(group, bottom, &self.attempt)? {
            return Ok(());
        }
        if self.scattered {
            let mut start = 0;
            for segment in uses.clone().map(|used| self.layout.segment_of(used)) {
                let place = start..start + segment.len;
                let rest: Vec<_> = upper.iter().map(|level| &level[place.clone()]).collect();
                start = place.end;
                group.ordered_reduce_scatter(
                    &self.plan,
                    &mut bottom[place],
                    &rest,
                    &segment.shares,
                )?;
            }
            Ok(())
        } else if self.ordered {
            let rest: Vec<_> = upper.iter().map(|level| &level[..]).collect();
            group.ordered_sum(&self.plan, bottom, &rest)
        } else {
            group.all_reduce(bottom, ReduceOp::Sum)
        }
    }
}
