//! A list of layers and a loss as a pipeline, with nothing else needed.

mod batch;
mod model;
mod options;
mod passes;

use std::fmt;
use std::iter::repeat_n;
use std::ops::Range;

use dist_amp::MixedLayer;
use dist_comm::{Group, ReduceOp};
use dist_core::{
    BufferPool, Error, Layer, Loss, LossSum, ParameterSpec, RandomKey, Real, Result, Tensor,
    ThreadPool, kernels,
};

use self::batch::Batch;
use self::model::Model;
pub use self::options::PipelineOptions;
use self::passes::{Goal, Results, Run};
use crate::{Schedule, Timings, execute};

/// One rank's part of a model that is cut into stages. It holds the weights and gradients of its
/// own stages, and lends them through [`Pipeline::visit`], to be loaded, saved or updated.
///
/// A batch is a list of inputs and a list of targets, with rows along their first axes. The rank
/// of the first stage needs the inputs and that of the last stage the targets; others may pass
/// empty lists. The rows are cut into the schedule's micro-batches as evenly as they go, and into
/// fewer if there are fewer rows.
///
/// For a given count of micro-batches, every result has the same bits on any schedule, cut and
/// number of ranks. A parameter that several stages declare gets the sum of their gradients on
/// each of their ranks, so its copies stay identical under the same update.
///
/// Every rank must make the calls marked collective together. Their errors abort the group.
pub struct Pipeline<T: Real = f32> {
    group: Group,
    schedule: Schedule,
    cuts: Vec<Range<usize>>,
    model: Model<T>,
    loss: Box<dyn Loss<T>>,
    options: PipelineOptions,
    key: RandomKey,
    loss_scale: f64,
    buffers: BufferPool,
    threads: ThreadPool,
    timings: Timings,
}

impl<T: Real> Pipeline<T> {
    /// Collective: cuts `layers` into the stages of `schedule`, and draws the initial weights of
    /// this rank's stages. Every rank passes all the layers. It fails if the schedule is for
    /// another number of ranks, or if the ranks' models differ.
    pub fn new(
        group: &Group,
        schedule: Schedule,
        layers: Vec<Box<dyn Layer<T>>>,
        loss: impl Loss<T> + 'static,
        options: &PipelineOptions,
    ) -> Result<Self> {
        abort_on_error(group, || {
            schedule.check_group(group)?;
            if schedule.micro_batches() == 0 {
                return Err(Error::invalid("pipeline", "its schedule has no micro-batches"));
            }
            let cuts = options.cuts(&layers, schedule.stages())?;
            MixedLayer::new(&*layers[0], options.precision)?;
            let stages = cuts.iter().enumerate();
            let ranks =
                stages.flat_map(|(stage, cut)| repeat_n(schedule.rank_of(stage), cut.len()));
            let key = RandomKey::new(options.seed);
            let pipeline = Self {
                group: group.clone(),
                model: Model::new(layers, ranks, group.rank(), key.named("weights"))?,
                schedule,
                cuts,
                loss: Box::new(loss),
                options: options.clone(),
                key: key.named("layers"),
                loss_scale: 1.0,
                buffers: BufferPool::default(),
                threads: ThreadPool::new(options.threads)?,
                timings: Timings::default(),
            };
            pipeline.check_agreement()?;
            Ok(pipeline)
        })
    }

    /// Collective: replaces the gradients with those of the batch's mean loss, and gives every rank
    /// that loss. Dropout is drawn from `step`. If nothing in the batch counts, no parameter gets a
    /// gradient.
    pub fn forward_backward(
        &mut self,
        step: u64,
        inputs: &[Tensor],
        targets: &[Tensor],
    ) -> Result<LossSum> {
        self.model.parameters.iter_mut().for_each(|slot| slot.gradient = None);
        abort_on_error(&self.group.clone(), || {
            let results = self.run(Goal::Gradients { step }, inputs, targets)?;
            let (loss, loss_factor) = self.share_loss(&results)?;
            if loss.weight > 0.0 {
                let factor = T::of(1.0 / (loss_factor * loss.weight));
                self.model.finish_gradients(&self.group, &self.buffers, results.sums, factor)?;
            }
            Ok(loss)
        })
    }

    /// Collective: returns the batch's loss on every rank, with dropout off and no activations
    /// kept.
    pub fn evaluate(&mut self, inputs: &[Tensor], targets: &[Tensor]) -> Result<LossSum> {
        abort_on_error(&self.group.clone(), || {
            let results = self.run(Goal::Loss, inputs, targets)?;
            Ok(self.share_loss(&results)?.0)
        })
    }

    /// Collective: runs the model forward with dropout off. The last stage's rank gets the outputs
    /// of each micro-batch, and the other ranks get an empty list.
    pub fn predict(&mut self, inputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        abort_on_error(&self.group.clone(), || Ok(self.run(Goal::Outputs, inputs, &[])?.outputs))
    }

    /// Collective: the Euclidean norm of the whole model's gradient, in which a tied parameter
    /// counts once. After an overflow on any rank, it is not finite on every rank.
    pub fn gradient_norm(&self) -> Result<f64> {
        // One rank fills in each parameter and the others add zero, so no order of addition matters.
        let slots = self.model.parameters.iter();
        let owned = slots.map(|slot| {
            slot.gradient.as_deref().filter(|_| slot.uses[0].rank == self.group.rank())
        });
        let mut squares: Vec<_> = owned.map(|it| it.map_or(0.0, kernels::sum_squares)).collect();
        self.group.all_reduce(&mut squares, ReduceOp::Sum)?;
        Ok(squares.iter().sum::<f64>().sqrt())
    }

    /// Sets the factor on the gradients that flow between layers, which keeps f16 ones from
    /// underflowing. The default is 1, and the last stage's rank decides. The parameters' gradients
    /// come out unscaled. It fails unless `scale` is finite and above 0.
    pub fn set_loss_scale(&mut self, scale: f64) -> Result<()> {
        if !(T::of(scale).is_normal() && scale > 0.0) {
            return Err(Error::mismatch("loss scale", "a finite number above 0", scale));
        }
        self.loss_scale = scale;
        Ok(())
    }

    /// Returns, for each stage, the range of the model's layers that it runs.
    pub fn cuts(&self) -> &[Range<usize>] {
        &self.cuts
    }

    /// Returns how this rank's time in the last batch divided into passes and waiting.
    pub fn timings(&self) -> &Timings {
        &self.timings
    }

    /// The pool that holds this rank's activations and gradients, and counts their bytes.
    pub fn buffers(&self) -> &BufferPool {
        &self.buffers
    }

    /// Calls `visitor` on each parameter of this rank's stages, with its values, which it may
    /// change, and its gradient from the last [`Pipeline::forward_backward`] if it has one.
    pub fn visit(
        &mut self,
        mut visitor: impl FnMut(&ParameterSpec, &mut [T], Option<&[T]>) -> Result<()>,
    ) -> Result<()> {
        self.model.parameters.iter_mut().try_for_each(|slot| match &mut slot.values {
            Some(values) => visitor(&slot.spec, values, slot.gradient.as_deref()),
            None => Ok(()),
        })
    }

    fn run(&mut self, goal: Goal, inputs: &[Tensor], targets: &[Tensor]) -> Result<Results<T>> {
        if inputs.is_empty() && self.schedule.rank_of(0) == self.group.rank() {
            return Err(Error::invalid("batch", "the rank of the first stage was given no inputs"));
        }
        let batch =
            Batch::agree(&self.group, goal.step(), inputs, targets, self.schedule.micro_batches())?;
        let schedule = match goal {
            Goal::Gradients { .. } if !self.schedule.has_backward() => {
                return Err(Error::invalid("forward_backward", "the schedule runs only forward"));
            }
            Goal::Gradients { .. } => self.schedule.truncated(batch.micro_batches),
            Goal::Loss | Goal::Outputs => {
                self.schedule.truncated(batch.micro_batches).forward_only()
            }
        };
        let mut run = Run::new(self, &batch, goal);
        let timings = execute(&self.group, &schedule, &self.buffers, &mut run)?;
        let results = run.results;
        self.timings = timings;
        Ok(results)
    }

    /// The batch's loss and what it was multiplied by for the backward pass, as the last stage
    /// knows them.
    fn share_loss(&self, results: &Results<T>) -> Result<(LossSum, f64)> {
        let total: LossSum = results.losses.iter().copied().sum();
        let mut words = [total.sum, total.weight, results.loss_factor.as_f64()];
        self.group.broadcast(&mut words, self.schedule.rank_of(self.cuts.len() - 1))?;
        let [sum, weight, loss_factor] = words;
        Ok((LossSum { sum, weight }, loss_factor))
    }

    fn check_agreement(&self) -> Result<()> {
        let PipelineOptions { precision, seed, .. } = self.options;
        let mut facts = format!("{}, precision {precision}, seed {seed}\n", T::DTYPE);
        facts += &format!("cuts {:?}\n", self.cuts);
        for (index, layer) in self.model.layers.iter().enumerate() {
            facts.extend(layer.parameters().iter().map(|it| format!("{it:?} in layer {index}\n")));
        }
        let all = self.group.all_gather_vecs(facts.as_bytes())?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let texts = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
        let [first, other] = texts.each_ref().map(|text| text.lines().chain(["nothing more"]));
        let (first, other) =
            first.zip(other).find(|(first, other)| first != other).unwrap_or_default();
        let difference = format!("rank 0 has {first}, but rank {rank} has {other}");
        Err(Error::invalid("the pipeline's ranks differ", difference))
    }
}

fn abort_on_error<R>(group: &Group, work: impl FnOnce() -> Result<R>) -> Result<R> {
    work().inspect_err(|error| group.abort(error))
}

impl<T: Real> fmt::Debug for Pipeline<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline<{}>({:?}, cuts {:?})", T::DTYPE, self.group, self.cuts)
    }
}
