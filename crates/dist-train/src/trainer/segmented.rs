use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use dist_core::state::{Restore, Snapshot, State};
use dist_core::{DType, Layer, LossSum, Parameters, Profiler, Result};
use parking_lot::Mutex;

use super::segment::{Calls, Segment, SegmentLayer};
use super::{Task, Trainer};
use crate::adopted::{Adopted, STATISTICS, WEIGHTS, parameter_error};
use crate::{Mesh, Stats, Step};

/// Trains a model that keeps its own storage, and that its author has cut into [`Segment`]s. Beyond
/// what [`DataParallel`](crate::DataParallel) gives, that brings pipeline stages, ZeRO-2 and -3, and
/// gradients that travel while the backward pass still runs.
///
/// The weights that count are held here, and the model's are a working copy that only
/// [`Segmented::model`] brings up to date. As a [`State`] it has the form of a `DataParallel`, so
/// each resumes from the other's checkpoints. dist-candle and dist-burn have examples.
pub struct Segmented<M> {
    trainer: Trainer,
    /// Visiting takes `&mut`, and saving has only `&`.
    adopted: Mutex<Adopted<M, f32>>,
    calls: Calls,
}

impl<M> fmt::Debug for Segmented<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segmented").field("steps", &self.trainer.steps()).finish_non_exhaustive()
    }
}

impl<M: Parameters> Segmented<M> {
    /// Collective: checks that every rank has the same model and segments, and starts from rank
    /// 0's weights. Each weight must be f32, and belong to a segment.
    pub fn new(mesh: Mesh, model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        let world = mesh.world.clone();
        Mesh::or_abort(&world, Self::set_up(mesh, model, segments))
    }

    fn set_up(mesh: Mesh, mut model: M, segments: Vec<Box<dyn Segment>>) -> Result<Self> {
        mesh.config.allows_own_storage()?;
        model.visit(&mut |parameter| match parameter.storage {
            DType::F32 => Ok(()),
            other => Err(parameter_error(
                parameter.name,
                format_args!(
                    "it is {other}, but segments compute in f32: set the precision instead"
                ),
            )),
        })?;
        let (mut adopted, calls) = (Adopted::new(model, &mesh.config)?, Calls::default());
        let mut trainer = Trainer::new(mesh, layers(&adopted, segments, &calls)?)?;
        let (engine, store) = (&trainer.replica.engine, &mut trainer.replica.store);
        let weights = adopted.start_equal(&engine.mesh)?;
        store.overwrite(|number, range, master| {
            for part in engine.layout.parts(&engine.layout.segments[number], range) {
                master[part.of_range].copy_from_slice(&weights[part.index][part.of_parameter]);
            }
            Ok(())
        })?;
        Ok(Self { trainer, adopted: adopted.into(), calls })
    }

    /// Collective: one step on the global `batch`, which every rank passes whole.
    pub fn step(&mut self, batch: &[usize], task: &Task<'_>) -> Result<Step> {
        self.calls.fetch_add(1, Relaxed);
        let (step, world) = (self.trainer.step(&task.0, batch, &task.0)?, &self.trainer.world);
        Mesh::or_abort(world, self.adopted.get_mut().settle_statistics(world, step.applied))?;
        Ok(step)
    }

    /// Collective: the loss of `samples`, in evaluation mode. The ranks share the work.
    pub fn evaluate(&mut self, samples: &[usize], task: &Task<'_>) -> Result<LossSum> {
        self.calls.fetch_add(1, Relaxed);
        self.trainer.evaluate(&task.0, samples, &task.0)
    }

    /// Collective: the whole model, with the weights of the last step, on every rank.
    pub fn model(&mut self) -> Result<&M> {
        let (mut weights, adopted) = (Vec::new(), self.adopted.get_mut());
        self.trainer.visit_weights(|_, _, values| {
            weights.push(values.to_vec());
            Ok(())
        })?;
        adopted.visit(WEIGHTS, |number, _, values| {
            values.copy_from_slice(&std::mem::take(&mut weights[number]));
            Ok(())
        })?;
        Ok(&adopted.model)
    }

    /// Collective: ends training, and gives [that model](Segmented::model) back.
    pub fn into_model(mut self) -> Result<M> {
        self.model()?;
        Ok(self.adopted.into_inner().model)
    }

    /// Steps so far, the skipped ones and those before a resume included.
    pub fn steps(&self) -> u64 {
        self.trainer.steps()
    }

    /// The steps that were applied.
    pub fn updates(&self) -> u64 {
        self.trainer.updates()
    }

    /// What this rank's steps have cost. What a framework's graph holds is not among the activations.
    pub fn stats(&self) -> Stats {
        self.trainer.stats()
    }

    /// The timers of a step's parts. They start switched off.
    pub fn profiler(&self) -> &Profiler {
        self.trainer.profiler()
    }
}

/// A layer for each segment. Together they declare every weight, so they number them as the model does.
fn layers<M: Parameters>(
    adopted: &Adopted<M, f32>,
    segments: Vec<Box<dyn Segment>>,
    calls: &Calls,
) -> Result<Vec<Box<dyn Layer>>> {
    let known: BTreeMap<_, _> = adopted.specs(WEIGHTS).map(|spec| (&spec.name, spec)).collect();
    let mut unused: BTreeSet<_> = known.keys().copied().collect();
    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, segment) in segments.into_iter().enumerate() {
        let specs = segment.weights().into_iter().map(|name| {
            unused.remove(&name);
            let unknown = format!("segment {index} names it, but the model has no such weight");
            known
                .get(&name)
                .map(|&spec| spec.clone())
                .ok_or_else(|| parameter_error(&name, unknown))
        });
        let (specs, segment) = (specs.collect::<Result<_>>()?, Mutex::new((segment, None)));
        layers.push(Box::new(SegmentLayer { index, specs, calls: calls.clone(), segment }));
    }
    unused.first().map_or(Ok(layers), |name| Err(parameter_error(name, "no segment has it")))
}

impl<M: Parameters> State for Segmented<M> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.trainer.save(to)?;
        self.adopted.lock().save(STATISTICS, to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.trainer.load(from)?;
        self.adopted.get_mut().load(STATISTICS, from)
    }
}
