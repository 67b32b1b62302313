use std::collections::{BTreeSet, HashMap};
use std::fmt;

use dist_core::device::{Elements, Value};
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{BoxError, DType, Error, LossSum, Parameters, Result, Role};
use parking_lot::Mutex;

use super::engine_methods;
use super::holding::{ModelKeeps, blocks};
use super::mirror::Mirror;
use super::repeats::Repeats;
use super::segment::{Segment, WeightCopy};
use super::segment_block::SegmentBlock;
use super::task::{Measure, Task, TaskObjective};
use crate::data::{Batch, Batches};
use crate::device::ModelDevice;
use crate::engine::{Engine, Step};
use crate::layout::parameter_error;
use crate::mesh::Mesh;
use crate::storage::{ALL, STATISTICS, Storage, UPDATED, WEIGHTS};
use crate::totals::{LOSS_SUMS, read_loss};

/// Trains a model that keeps its own storage, and that its author has cut into [`Segment`]s. Beyond
/// what [`DataParallel`](crate::DataParallel) gives, that brings pipeline stages, ZeRO-3,
/// recomputation, and gradients that travel while the backward pass still runs.
///
/// The trained weights that count are held here. [`Segmented::model`] gives the model with all of
/// them, and [`Segmented::change_model`] changes them. Between those calls, a model that can
/// [release its weights](dist_core::Releasable) has none, so a rank holds only its own part. One
/// that its user can [reach between steps](WeightCopy::InModel) has the current weights of this
/// rank's stages, and NaN for the others; a change to it is refused.
///
/// As a [`State`] it has the form of a `DataParallel`, so
/// each resumes from the other's checkpoints. dist-candle and dist-burn have examples.
pub struct Segmented<M> {
    engine: Engine<ModelDevice>,
    blocks: Vec<SegmentBlock>,
    /// Visiting takes `&mut`, and saving has only `&`.
    storage: Mutex<Storage<M, f32>>,
    keeps: ModelKeeps,
    /// If the segments compute in the model's own memory.
    mirror: Option<Mirror>,
}

impl<M> fmt::Debug for Segmented<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Segmented").field(&self.engine).finish()
    }
}

impl<M: Parameters> Segmented<M> {
    /// Collective: creates a trainer for `model`, which runs as `segments` in order. It checks that
    /// every rank has the same model and segments, and starts from rank 0's weights. It fails
    /// unless each weight belongs to a segment, and each trained one is f32.
    pub fn new(mesh: Mesh, model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model, segments))
    }

    fn set_up(mesh: Mesh, model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        let mut storage = Storage::in_parts(model, &mesh.config)?;
        if let Some(narrow) = storage.entries(UPDATED).find(|entry| entry.dtype != DType::F32) {
            let reason = format_args!(
                "it is {}, but segments train in f32: set the precision instead",
                narrow.dtype
            );
            return Err(parameter_error(&narrow.spec.name, reason));
        }
        let segments = Vec::from_iter(segments.into_iter().map(Segment::into_device_segment));
        let has = |copy: WeightCopy| segments.iter().any(|segment| segment.weight_copy() == copy);
        let keeps = match storage.model.releasable() {
            Some(_) => ModelKeeps::Returned,
            None if has(WeightCopy::Whole) => ModelKeeps::Copies,
            None => ModelKeeps::Frozen,
        };
        let mirror = has(WeightCopy::InModel).then(Mirror::default);
        let blocks = blocks(&mesh.config, &storage, segments, keeps)?;
        let engine = Engine::new(mesh, storage.device.clone(), &blocks)?;
        let mut trainer = Self { engine, blocks, storage: storage.into(), keeps, mirror };
        trainer.take_weights().map(|()| trainer)
    }

    /// Collective: makes the weights of rank 0's model the ones that count.
    fn take_weights(&mut self) -> Result<()> {
        let held = self.held_by_engine();
        let world = self.engine.world().clone();
        let Self { engine, storage, .. } = self;
        let storage = storage.get_mut();
        if self.keeps == ModelKeeps::Returned {
            self.keeps = ModelKeeps::Nothing;
            storage.take_weights(&world, |name, values| engine.set_weights(name, values))?;
            return storage.start_equal(&world, STATISTICS);
        }
        storage.start_equal(&world, ALL)?;
        storage.visit(held, |_, entry, values| engine.set_weights(&entry.spec.name, values))?;
        self.load_frozen()?;
        self.note_model(None)
    }

    /// Has a model that was given its weights back let them go again.
    fn release_model(&mut self) -> Result<()> {
        if self.keeps != ModelKeeps::Returned {
            return Ok(());
        }
        self.keeps = ModelKeeps::Nothing;
        self.storage.get_mut().releasable()?.release()
    }

    /// Notes the model as it is, with only the `current` weights if not all of them are.
    fn note_model(&mut self, current: Option<&BTreeSet<&str>>) -> Result<()> {
        if let Some(mirror) = &mut self.mirror {
            *mirror = Mirror::of(self.storage.get_mut(), current)?;
        }
        Ok(())
    }

    /// Gives a model that its user can reach the weights of this rank's stages. That is work which
    /// the next step is then spared. Under ZeRO-3 it is collective.
    fn update_mirror(&mut self) -> Result<()> {
        let Some(mirror) = &mut self.mirror else { return Ok(()) };
        let result = self.engine.load_copies(&mut self.blocks).and_then(|()| {
            let own = self.blocks.iter().filter(|block| self.engine.runs(block.index));
            let current = own.flat_map(|block| &block.specs).map(|it| it.name.as_str()).collect();
            *mirror = Mirror::of(self.storage.get_mut(), Some(&current))?;
            Ok(())
        });
        self.engine.or_abort(result)
    }

    fn refuse_changes(&self) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        self.engine.or_abort(mirror.refuse_changes(&mut self.storage.lock()))
    }

    /// Runs the passes in `work`. They load weights into the model, even if they then fail.
    fn with_passes<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        self.refuse_changes()?;
        let released = self.release_model();
        self.engine.or_abort(released)?;
        self.blocks.iter_mut().flat_map(|block| &mut block.repeats).for_each(Repeats::forget);
        match work(self) {
            Ok(result) => self.update_mirror().map(|()| result),
            Err(error) => self.note_model(None).and(Err(error)),
        }
    }

    fn held_by_engine(&self) -> &'static [Role] {
        if self.keeps == ModelKeeps::Frozen { UPDATED } else { WEIGHTS }
    }

    fn held_by_model(&self) -> &'static [Role] {
        if self.keeps == ModelKeeps::Frozen { &[Role::Frozen, Role::Statistic] } else { STATISTICS }
    }

    /// Gives this rank's segments the frozen weights that the model holds, one segment at a time.
    fn load_frozen(&mut self) -> Result<()> {
        let blocks = self.blocks.iter_mut().enumerate();
        for (_, block) in
            blocks.filter(|&(index, _)| self.keeps == ModelKeeps::Frozen && self.engine.runs(index))
        {
            // A segment may share the model's memory, so it cannot take them during a visit.
            let mut copies = vec![None; block.specs.len()];
            self.storage.get_mut().visit(&[Role::Frozen], |_, entry, values| {
                if let Some(number) =
                    block.specs.iter().position(|spec| spec.name == entry.spec.name)
                {
                    copies[number] = Some(values.to_vec());
                }
                Ok(())
            })?;
            let frozen = copies.iter().map(|copy| copy.as_deref().map(Elements::Host));
            block.segment.load_elements(frozen.collect())?;
        }
        Ok(())
    }

    /// Collective: takes one optimizer step on the global `batch` of sample numbers, which every
    /// rank passes whole. `task` gives the inputs and the loss. An empty batch is an error.
    pub fn step(&mut self, batch: &[usize], task: &Task<'_>) -> Result<Step> {
        self.step_on(batch, task)
    }

    /// Collective: takes one optimizer step on the next batch of `batches`, as [`Segmented::step`]
    /// does on a list of sample numbers.
    pub fn step_from<B: Batches>(
        &mut self,
        batches: &mut B,
        task: &Task<'_, B::Sample>,
    ) -> Result<Step> {
        self.engine.or_abort(batches.prepare(self.steps()))?;
        self.step_on(batches, task)
    }

    fn step_on<B: Batch + ?Sized>(
        &mut self,
        batch: &B,
        task: &Task<'_, B::Sample>,
    ) -> Result<Step> {
        let precision = self.engine.config().precision;
        let objective = &mut TaskObjective { task, batch, measure: None, precision };
        let downloaded = self.storage.get_mut().device.downloaded_bytes();
        let step = self.with_passes(|Self { engine, blocks, storage, .. }| {
            let step = on_threads(engine, blocks, |engine, blocks| engine.step(blocks, objective));
            storage.get_mut().after_step(engine.world(), step)
        });
        self.engine.count_downloads(self.storage.get_mut().device.downloaded_bytes() - downloaded);
        step
    }

    /// Collective: returns the loss of all `samples`, in evaluation mode. The ranks share the work.
    pub fn evaluate(&mut self, samples: &[usize], task: &Task<'_>) -> Result<LossSum> {
        self.evaluate_on(samples, task, LOSS_SUMS, None).map(read_loss)
    }

    /// Collective: the totals over `samples` of `count` sums of your own, such as the cells of a
    /// confusion matrix, [the same on any layout](Engine::evaluate). `task` gives the inputs.
    ///
    /// `measure` takes a micro-batch's outputs and its samples, and adds their terms to the sums.
    /// dist-candle and dist-burn make it out of a closure on their own tensors.
    pub fn evaluate_sums<B: Batch + ?Sized>(
        &mut self,
        samples: &B,
        task: &Task<'_, B::Sample>,
        count: usize,
        mut measure: impl FnMut(Vec<Value>, &[B::Sample], &mut [f64]) -> Result<()> + Send,
    ) -> Result<Vec<f64>> {
        self.evaluate_on(samples, task, count, Some(&mut measure))
    }

    fn evaluate_on<'a, B: Batch + ?Sized>(
        &mut self,
        batch: &'a B,
        task: &'a Task<'a, B::Sample>,
        count: usize,
        measure: Option<Measure<'a, B::Sample>>,
    ) -> Result<Vec<f64>> {
        let precision = self.engine.config().precision;
        let objective = &mut TaskObjective { task, batch, measure, precision };
        self.with_passes(|Self { engine, blocks, storage, .. }| {
            let sums = on_threads(engine, blocks, |engine, blocks| {
                engine.evaluate(blocks, objective, count)
            })?;
            storage.get_mut().after_evaluation(engine.world()).map(|()| sums)
        })
    }

    /// Waits until the parameter servers have applied all of this worker's steps. It returns the
    /// last of them, or `None` if none was outstanding. Only a run with a
    /// [staleness](crate::Config::staleness) needs it, before it is saved.
    pub fn settle(&mut self) -> Result<Option<Step>> {
        match self.engine.config().staleness {
            0 => Ok(None),
            _ => self.with_passes(|Self { engine, blocks, .. }| engine.settle(blocks)),
        }
    }

    /// Collective: shows every rank the name, shape and values of each weight, with only one in
    /// memory at a time. It is the way to export a model that no rank could hold.
    pub fn visit_weights(
        &mut self,
        mut visitor: impl FnMut(&str, &[usize], &[f32]) -> Result<()>,
    ) -> Result<()> {
        self.refuse_changes()?;
        self.settle()?;
        self.engine.visit_weights(&mut visitor)?;
        let frozen: &[_] = if self.keeps == ModelKeeps::Frozen { &[Role::Frozen] } else { &[] };
        let storage = self.storage.get_mut();
        let result =
            storage.visit(frozen, |_, it, values| visitor(&it.spec.name, &it.spec.shape, values));
        self.engine.or_abort(result)
    }

    /// Collective: gathers the weights of the last step on every rank, and returns the whole model.
    /// For a model that no rank can hold, use [`Segmented::visit_weights`].
    pub fn model(&mut self) -> Result<&M> {
        self.refuse_changes()?;
        self.settle()?;
        let held = self.held_by_engine();
        let storage = self.storage.get_mut();
        if let ModelKeeps::Nothing | ModelKeeps::Returned = self.keeps {
            self.keeps = ModelKeeps::Returned;
            self.engine.visit_weights(|name, _, values| storage.releasable()?.put(name, values))?;
        } else {
            let mut weights = HashMap::new();
            self.engine.visit_weights(|name, _, values| {
                weights.insert(name.to_owned(), values.to_vec());
                Ok(())
            })?;
            storage.visit(held, |_, entry, values| {
                values.copy_from_slice(&weights[&entry.spec.name]);
                Ok(())
            })?;
        }
        // Under a 16-bit precision, the passes need these values rounded.
        self.engine.forget_copies();
        self.note_model(None)?;
        Ok(&self.storage.get_mut().model)
    }

    /// Collective: gathers [the whole model](Segmented::model) on every rank, lets `change` set its
    /// weights, and goes on training from rank 0's. The optimizer's state stays as it is.
    pub fn change_model(
        &mut self,
        change: impl FnOnce(&mut M) -> Result<(), BoxError>,
    ) -> Result<()> {
        self.model()?;
        let changed = change(&mut self.storage.get_mut().model).map_err(Error::external);
        let result = changed.and_then(|()| self.take_weights());
        self.engine.or_abort(result)
    }

    /// Collective: ends training, and gives every rank [the whole model](Segmented::model) with the
    /// weights of the last step.
    pub fn into_model(mut self) -> Result<M> {
        self.model()?;
        Ok(self.storage.into_inner().model)
    }

    engine_methods!(f32);
}

/// Runs `work` on the engine's compute threads, unless the model is on an accelerator, where
/// another thread may mean another stream.
fn on_threads<R: Send>(
    engine: &mut Engine<ModelDevice>,
    blocks: &mut [SegmentBlock],
    work: impl FnOnce(&mut Engine<ModelDevice>, &mut [SegmentBlock]) -> R + Send,
) -> R {
    match blocks.iter().any(|block| block.is_on_accelerator) {
        true => work(engine, blocks),
        false => engine.on_threads(|engine| work(engine, blocks)),
    }
}

impl<M: Parameters> State for Segmented<M> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.refuse_changes()?;
        self.engine.save(to)?;
        self.storage.lock().save(self.held_by_model(), to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.engine.settle(&mut self.blocks)?;
        self.engine.load(from)?;
        self.release_model()?;
        let roles = self.held_by_model();
        self.storage.get_mut().load(roles, from)?;
        self.load_frozen()?;
        match self.engine.config().zero {
            // The weights would have to be gathered, and loading is not collective.
            3 => self.note_model(Some(&BTreeSet::new())),
            _ => self.update_mirror(),
        }
    }
}
