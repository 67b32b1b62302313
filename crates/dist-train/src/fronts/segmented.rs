use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{BoxError, DType, Error, LossSum, Parameters, Result, Role, Tensor};
use parking_lot::Mutex;

use super::engine_methods;
use super::mirror::Mirror;
use super::segment::{Segment, SegmentBlock};
use super::task::{Measure, Task, TaskObjective};
use crate::config::Config;
use crate::data::{Batch, Batches};
use crate::engine::{Cpu, Engine, Holding, Step};
use crate::layout::parameter_error;
use crate::mesh::Mesh;
use crate::storage::{STATISTICS, Storage, UPDATED, WEIGHTS};
use crate::totals::{LOSS_SUMS, read_loss};

/// Trains a model that keeps its own storage, and that its author has cut into [`Segment`]s. Beyond
/// what [`DataParallel`](crate::DataParallel) gives, that brings pipeline stages, ZeRO-3,
/// recomputation, and gradients that travel while the backward pass still runs.
///
/// The trained weights that count are held here. [`Segmented::model`] gives the model with all of
/// them, and [`Segmented::change_model`] changes them. A model that its user can
/// [reach between steps](Segment::computes_in_the_model) has the current weights of this rank's
/// stages, and NaN for the others; a change to it is refused.
///
/// As a [`State`] it has the form of a `DataParallel`, so
/// each resumes from the other's checkpoints. dist-candle and dist-burn have examples.
pub struct Segmented<M> {
    engine: Engine<Cpu>,
    blocks: Vec<SegmentBlock>,
    /// Visiting takes `&mut`, and saving has only `&`.
    storage: Mutex<Storage<M, f32>>,
    /// Whether the frozen weights are left to the model, so that the engine has no copy of them.
    model_has_frozen: bool,
    /// If the segments compute in the model's own memory.
    mirror: Option<Mirror>,
}

impl<M> fmt::Debug for Segmented<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Segmented").field(&self.engine).finish()
    }
}

impl<M: Parameters> Segmented<M> {
    /// Collective: checks that every rank has the same model and segments, and starts from rank
    /// 0's weights. Each weight must belong to a segment, and each trained one must be f32.
    pub fn new(mesh: Mesh, model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model, segments))
    }

    fn set_up(mesh: Mesh, model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        let storage = Storage::new(model, &mesh.config)?;
        if let Some(narrow) = storage.entries(UPDATED).find(|entry| entry.dtype != DType::F32) {
            let reason = format_args!(
                "it is {}, but segments train in f32: set the precision instead",
                narrow.dtype
            );
            return Err(parameter_error(&narrow.spec.name, reason));
        }
        let model_has_frozen = segments.iter().all(|segment| segment.can_load_changed());
        let holding = if model_has_frozen { Holding::CopiedIfTrained } else { Holding::Copied };
        let mirror = segments.iter().any(|it| it.computes_in_the_model()).then(Mirror::default);
        let device = Cpu::default();
        let blocks = blocks(&mesh.config, &device, &storage, segments, holding)?;
        let engine = Engine::new(mesh, device, &blocks)?;
        let mut trainer =
            Self { engine, blocks, storage: storage.into(), model_has_frozen, mirror };
        trainer.take_weights().map(|()| trainer)
    }

    /// Collective: makes the weights of rank 0's model the ones that count.
    fn take_weights(&mut self) -> Result<()> {
        let held = self.held_by_engine();
        let Self { engine, storage, .. } = self;
        storage.get_mut().start_equal(engine.world())?;
        storage
            .get_mut()
            .visit(held, |_, entry, values| engine.set_weights(&entry.spec.name, values))?;
        self.load_frozen()?;
        self.note_model(None)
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
        match work(self) {
            Ok(result) => self.update_mirror().map(|()| result),
            Err(error) => self.note_model(None).and(Err(error)),
        }
    }

    fn held_by_engine(&self) -> &'static [Role] {
        if self.model_has_frozen { UPDATED } else { WEIGHTS }
    }

    fn held_by_model(&self) -> &'static [Role] {
        if self.model_has_frozen { &[Role::Frozen, Role::Statistic] } else { STATISTICS }
    }

    /// Gives this rank's segments the frozen weights that the model holds, one segment at a time.
    fn load_frozen(&mut self) -> Result<()> {
        let blocks = self.blocks.iter_mut().enumerate();
        for (_, block) in
            blocks.filter(|&(index, _)| self.model_has_frozen && self.engine.runs(index))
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
            block.segment.load_changed(&Vec::from_iter(copies.iter().map(Option::as_deref)))?;
        }
        Ok(())
    }

    /// Collective: one step on the global `batch`, which every rank passes whole.
    pub fn step(&mut self, batch: &[usize], task: &Task<'_>) -> Result<Step> {
        self.step_on(batch, task)
    }

    /// Collective: [`Segmented::step`] on the next of `batches`.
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
        self.with_passes(|Self { engine, blocks, storage, .. }| {
            let step = engine.on_threads(|engine| engine.step(blocks, objective));
            storage.get_mut().after_step(engine.world(), step)
        })
    }

    /// Collective: the loss of `samples`, in evaluation mode. The ranks share the work.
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
        mut measure: impl FnMut(&[Tensor], &[B::Sample], &mut [f64]) -> Result<()> + Send,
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
            let sums = engine.on_threads(|engine| engine.evaluate(blocks, objective, count))?;
            storage.get_mut().after_evaluation(engine.world()).map(|()| sums)
        })
    }

    /// Waits until the servers have applied this worker's every step, and returns the last if it
    /// had to. Only a run with a [staleness](Config::staleness) needs it, before it is saved.
    pub fn settle(&mut self) -> Result<Option<Step>> {
        match self.engine.config().staleness {
            0 => Ok(None),
            _ => self.with_passes(|Self { engine, blocks, .. }| engine.settle(blocks)),
        }
    }

    /// Collective: the whole model, with the weights of the last step, on every rank.
    pub fn model(&mut self) -> Result<&M> {
        self.refuse_changes()?;
        self.settle()?;
        let mut weights = HashMap::new();
        self.engine.visit_weights(|name, _, values| {
            weights.insert(name.to_owned(), values.to_vec());
            Ok(())
        })?;
        let held = self.held_by_engine();
        let storage = self.storage.get_mut();
        storage.visit(held, |_, entry, values| {
            values.copy_from_slice(&weights[&entry.spec.name]);
            Ok(())
        })?;
        // Under a 16-bit precision, the passes need these values rounded.
        self.engine.forget_copies();
        self.note_model(None)?;
        Ok(&self.storage.get_mut().model)
    }

    /// Collective: lets `change` set weights in [that model](Segmented::model), and goes on from
    /// rank 0's. The optimizer's state stays as it is.
    pub fn change_model(
        &mut self,
        change: impl FnOnce(&mut M) -> Result<(), BoxError>,
    ) -> Result<()> {
        self.model()?;
        let changed = change(&mut self.storage.get_mut().model).map_err(Error::external);
        let result = changed.and_then(|()| self.take_weights());
        self.engine.or_abort(result)
    }

    /// Collective: ends training, and gives [that model](Segmented::model) back.
    pub fn into_model(mut self) -> Result<M> {
        self.model()?;
        Ok(self.storage.into_inner().model)
    }

    engine_methods!(f32);
}

/// A block for each segment. Together they must declare every weight.
fn blocks<M: Parameters>(
    config: &Config,
    device: &Cpu,
    storage: &Storage<M, f32>,
    segments: Vec<Box<dyn Segment>>,
    holding: Holding,
) -> Result<Vec<SegmentBlock>> {
    let known: BTreeMap<_, _> =
        storage.entries(WEIGHTS).map(|entry| (&entry.spec.name, entry)).collect();
    let mut unused: BTreeSet<_> = known.keys().copied().collect();
    let mut blocks = Vec::new();
    for (index, segment) in segments.into_iter().enumerate() {
        let specs = segment.weights().into_iter().map(|name| {
            unused.remove(&name);
            let unknown = || {
                parameter_error(
                    &name,
                    format_args!("segment {index} names it, but the model has no such weight"),
                )
            };
            let entry = known.get(&name).ok_or_else(unknown)?;
            Ok(entry.spec.clone().with_frozen_storage(entry.dtype))
        });
        let specs = specs.collect::<Result<_>>()?;
        let first_outputs = config.recompute.then(HashMap::new);
        blocks.push(SegmentBlock {
            segment,
            device: device.clone(),
            index,
            specs,
            holding,
            precision: config.precision,
            first_outputs,
        });
    }
    unused.first().map_or(Ok(blocks), |name| Err(parameter_error(name, "no segment has it")))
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
