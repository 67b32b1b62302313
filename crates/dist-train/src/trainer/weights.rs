//! The master weights of a rank's layers, their 16-bit copies, and ZeRO-3's gathers.

use std::ops::Range;
use std::sync::Arc;

use dist_amp::{Weights, WorkingCopy};
use dist_comm::{Group, Pending, ReduceOp};
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Buffer, BufferPool, Error, Number, RandomKey, Real, Result, bf16, f16};

use crate::Mesh;
use crate::engine::Engine;
use crate::layout::{Layout, Part};
use crate::stats::Meter;

struct Held<T> {
    /// The range of the segment: all of it, or under ZeRO-3 this rank's share.
    range: Range<usize>,
    master: Buffer<T>,
    working: WorkingCopy,
}

/// A whole segment, in the working precision.
enum Gathered<T> {
    Full(Buffer<T>),
    BF16(Buffer<bf16>),
    F16(Buffer<f16>),
}

/// A layer's segments, each with its number.
type LayerWeights<T> = Vec<(usize, Gathered<T>)>;

pub(super) struct Store<T> {
    group: Group,
    layout: Arc<Layout>,
    pool: BufferPool,
    held: Vec<Held<T>>,
    sharded: bool,
    overlap: bool,
    /// Under ZeRO-3, the layer at work, and the next on its way.
    current: LayerWeights<T>,
    ahead: Option<(usize, Pending<LayerWeights<T>>)>,
}

impl<T: Real> Store<T> {
    /// Collective: draws the first weights.
    pub(super) fn new(Engine { mesh, layout, pool, .. }: &Engine<T>) -> Result<Self> {
        let (sharded, key) =
            (mesh.config.zero == 3, RandomKey::new(mesh.config.seed).named("weights"));
        let mut held = Vec::new();
        for segment in &layout.segments {
            let range = if sharded { segment.own.clone() } else { 0..segment.len };
            let mut master = Buffer::zeros(range.len())?;
            // Each rank draws its share and gets the rest, so replicas start equal even if their
            // hosts' maths libraries round differently.
            let own = &mut master[segment.own.start - range.start..];
            for part in layout.parts(segment, &segment.own) {
                part.parameter.initialize(key, part.of_parameter, &mut own[part.of_range]);
            }
            if !sharded {
                mesh.data.all_gather_in_place(&mut master, &segment.shares)?;
            }
            held.push(Held {
                working: WorkingCopy::new(mesh.config.precision, &master)?,
                range,
                master,
            });
        }
        Ok(Self {
            group: mesh.data.clone(),
            layout: layout.clone(),
            pool: pool.clone(),
            held,
            sharded,
            overlap: mesh.config.overlap,
            current: Vec::new(),
            ahead: None,
        })
    }

    /// Makes `layer`'s weights ready for [`Store::of`], and starts on those of `next`. Under ZeRO-3
    /// it is collective.
    pub(super) fn fetch(&mut self, meter: &Meter, layer: usize, next: Option<usize>) -> Result<()> {
        if !self.sharded {
            return Ok(());
        }
        self.current.clear();
        let pending = match self.ahead.take() {
            Some((coming, pending)) if coming == layer => pending,
            _ => self.start_gather(layer)?,
        };
        self.current = meter.wait("gather", || pending.wait())?;
        if let Some(next) = next.filter(|_| self.overlap) {
            self.ahead = Some((next, self.start_gather(next)?));
        }
        Ok(())
    }

    fn start_gather(&self, layer: usize) -> Result<Pending<LayerWeights<T>>> {
        let mut gathered: LayerWeights<T> = Vec::new();
        for number in self.layout.layers[layer].slots.iter().map(|slot| slot.segment) {
            if gathered.iter().any(|(known, _)| *known == number) {
                continue;
            }
            let (Held { range, master, working }, len) =
                (&self.held[number], self.layout.segments[number].len);
            let whole = match working.weights(master) {
                Weights::Full(own) => Gathered::Full(around(&self.pool, own, range, len)?),
                Weights::BF16(own) => Gathered::BF16(around(&self.pool, own, range, len)?),
                Weights::F16(own) => Gathered::F16(around(&self.pool, own, range, len)?),
                _ => return Err(Error::invalid("zero 3", "this precision cannot be gathered")),
            };
            gathered.push((number, whole));
        }
        let layout = self.layout.clone();
        Ok(self.group.start(gathered, move |group, gathered| {
            gathered.iter_mut().try_for_each(|(number, whole)| {
                let shares = &layout.segments[*number].shares;
                match whole {
                    Gathered::Full(values) => group.all_gather_in_place(values, shares),
                    Gathered::BF16(values) => group.all_gather_in_place(values, shares),
                    Gathered::F16(values) => group.all_gather_in_place(values, shares),
                }
            })
        }))
    }

    /// One slice per parameter of the layer last fetched.
    pub(super) fn of(&self, layer: usize) -> Vec<Weights<'_, T>> {
        let segment = |number: usize| match self.current.iter().find(|(known, _)| *known == number)
        {
            Some((_, Gathered::Full(values))) => Weights::Full(values),
            Some((_, Gathered::BF16(values))) => Weights::BF16(values),
            Some((_, Gathered::F16(values))) => Weights::F16(values),
            None => self.held[number].working.weights(&self.held[number].master),
        };
        self.layout.layers[layer]
            .slots
            .iter()
            .map(|slot| segment(slot.segment).slice(slot.range.clone()))
            .collect()
    }

    /// Collective: applies the update that `engine` has decided on.
    pub(super) fn update(&mut self, engine: &mut Engine<T>) -> Result<()> {
        let segments = self.layout.segments.iter().zip(&mut self.held).enumerate();
        let mut trained: Vec<_> =
            segments.filter(|(_, (segment, _))| !segment.uses.is_empty()).collect();
        for (number, (segment, held)) in &mut trained {
            let updated = &mut held.master[segment.updated.start - held.range.start..];
            for part in self.layout.parts(segment, &segment.updated) {
                engine.update(*number, &part, &mut updated[part.of_range.clone()])?;
            }
        }
        for (_, (segment, Held { master, working, .. })) in trained {
            if engine.mesh.config.shards_updates() && !self.sharded {
                engine
                    .meter
                    .wait("gather", || self.group.all_gather_in_place(master, &segment.shares))?;
            }
            engine.meter.compute("optimizer", || working.refresh(master))?;
        }
        Ok(())
    }

    /// Each held part of each parameter, with its values.
    fn parts(&self) -> impl Iterator<Item = (Part<'_>, &[T])> {
        self.layout.segments.iter().zip(&self.held).flat_map(|(segment, held)| {
            self.layout.parts(segment, &held.range).map(|part| {
                let values = &held.master[part.of_range.clone()];
                (part, values)
            })
        })
    }

    /// Collective: the whole of one parameter, on every rank.
    pub(super) fn assemble(&self, mesh: &Mesh, index: usize) -> Result<Buffer<T>> {
        let parameter = &self.layout.parameters[index];
        let mut whole = Buffer::<T>::zeros(dist_core::element_count(&parameter.spec.shape)?)?;
        let segments =
            self.layout.segments.iter().zip(&self.held).filter(|_| self.layout.counts(parameter));
        for (segment, held) in segments {
            let own = &held.master[segment.own.start - held.range.start..];
            for part in self.layout.parts(segment, &segment.own).filter(|part| part.index == index)
            {
                for run in parameter.runs(part.of_parameter) {
                    whole[run.logical_start..][..run.held.len()]
                        .copy_from_slice(&own[part.of_range.clone()][run.held]);
                }
            }
        }
        // One rank has each element and the others have zeros, so a sum of the bits loses none.
        mesh.world.all_reduce::<u32>(bytemuck::cast_slice_mut(&mut whole), ReduceOp::Sum)?;
        Ok(whole)
    }

    /// Lets `change` overwrite each held segment's master weights.
    pub(super) fn overwrite(
        &mut self,
        mut change: impl FnMut(usize, &Range<usize>, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        self.held.iter_mut().enumerate().try_for_each(
            |(number, Held { range, master, working })| {
                change(number, range, master)?;
                working.refresh(master)
            },
        )
    }
}

/// A buffer of `len` with `own` at `range`.
fn around<E: Number>(
    pool: &BufferPool,
    own: &[E],
    range: &Range<usize>,
    len: usize,
) -> Result<Buffer<E>> {
    let mut whole = pool.take(len)?;
    whole[range.clone()].copy_from_slice(own);
    Ok(whole)
}

impl<T: Real> State for Store<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.parts()
            .try_for_each(|(part, values)| part.parameter.save(to, part.of_parameter, values))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let layout = self.layout.clone();
        self.overwrite(|number, range, master| {
            let mut parts = layout.parts(&layout.segments[number], range);
            parts.try_for_each(|part| {
                part.parameter.load(from, part.of_parameter, &mut master[part.of_range])
            })
        })
    }
}
