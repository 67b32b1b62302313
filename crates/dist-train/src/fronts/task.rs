//! The inputs and the loss of a model in segments, as an objective.

use std::fmt;

use dist_amp::Precision;
use dist_core::device::Value;
use dist_core::{BufferPool, Context, LossSum, Mode, Result, Tensor};

use super::boundary::{complete, float_shapes, narrow, widen, zeros};
use super::segment::{from_host, gradients_from_host, to_host};
use crate::data::{Batch, read};
use crate::device::ModelDevice;
use crate::engine::{Objective, Pass};
use crate::totals::write_loss;

type Judged = (LossSum, Vec<Option<Value>>);
type Inputs<'a, S> = dyn Fn(&[S], &BufferPool) -> Result<Vec<Value>> + Send + Sync + 'a;
type Judge<'a, S> =
    dyn Fn(&Context<'_>, Vec<Value>, &[S], f32) -> Result<Judged> + Send + Sync + 'a;

/// What a [`Segmented`](super::Segmented) model learns: the first segment's inputs, and the loss of
/// the last one's outputs. dist-candle and dist-burn make one out of closures on their own tensors.
pub struct Task<'a, S = usize> {
    inputs: Box<Inputs<'a, S>>,
    judge: Box<Judge<'a, S>>,
    nominal_weight: f64,
}

impl<'a> Task<'a> {
    /// Creates a task from two closures. `inputs` reads samples by number. `judge` takes a
    /// micro-batch's outputs, its samples and a factor, and returns their loss. When training it
    /// also returns, for each floating-point output, the gradient of that factor × the summed loss,
    /// or `None` if the loss does not depend on it.
    pub fn new(
        inputs: impl Fn(&[usize], &BufferPool) -> Result<Vec<Tensor>> + Send + Sync + 'a,
        judge: impl Fn(&Context<'_>, &[Tensor], &[usize], f32) -> Result<(LossSum, Vec<Option<Tensor>>)>
        + Send
        + Sync
        + 'a,
    ) -> Self {
        Self::of(inputs, judge)
    }
}

impl<'a, S> Task<'a, S> {
    /// Creates a task as [`Task::new`] does, for samples of any type that a [`Batch`] gives.
    pub fn of(
        inputs: impl Fn(&[S], &BufferPool) -> Result<Vec<Tensor>> + Send + Sync + 'a,
        judge: impl Fn(&Context<'_>, &[Tensor], &[S], f32) -> Result<(LossSum, Vec<Option<Tensor>>)>
        + Send
        + Sync
        + 'a,
    ) -> Self {
        Self::on_device(
            move |samples, pool| inputs(samples, pool).map(from_host),
            move |context, outputs, samples, factor| {
                let outputs = to_host(outputs, context.buffers)?;
                let (loss, gradients) = judge(context, &outputs, samples, factor)?;
                Ok((loss, gradients_from_host(gradients)))
            },
        )
    }

    /// Creates a task as [`Task::of`] does, from closures whose tensors may stay on a framework's
    /// device.
    pub fn on_device(
        inputs: impl Fn(&[S], &BufferPool) -> Result<Vec<Value>> + Send + Sync + 'a,
        judge: impl Fn(&Context<'_>, Vec<Value>, &[S], f32) -> Result<(LossSum, Vec<Option<Value>>)>
        + Send
        + Sync
        + 'a,
    ) -> Self {
        Self { inputs: Box::new(inputs), judge: Box::new(judge), nominal_weight: 1.0 }
    }

    /// Sets the [nominal weight](crate::Dataset::nominal_weight) of a sample: roughly its weight in
    /// the loss, such as its number of tokens. That keeps 16-bit gradients in range. The default
    /// is 1.
    pub fn with_nominal_weight(self, nominal_weight: f64) -> Self {
        Self { nominal_weight, ..self }
    }
}

impl<S> fmt::Debug for Task<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

/// Takes a micro-batch's outputs and its samples, and adds to an evaluation's sums.
pub(super) type Measure<'a, S> =
    &'a mut (dyn FnMut(Vec<Value>, &[S], &mut [f64]) -> Result<()> + Send);

pub(super) struct TaskObjective<'a, B: Batch + ?Sized> {
    pub(super) task: &'a Task<'a, B::Sample>,
    pub(super) batch: &'a B,
    /// What an evaluation measures, if not the loss.
    pub(super) measure: Option<Measure<'a, B::Sample>>,
    pub(super) precision: Precision,
}

impl<B: Batch + ?Sized> Objective<ModelDevice> for TaskObjective<'_, B> {
    fn size(&self) -> usize {
        self.batch.size()
    }

    fn fingerprint(&self) -> u64 {
        self.batch.fingerprint()
    }

    fn nominal_weight(&self) -> f64 {
        self.task.nominal_weight
    }

    fn inputs(&mut self, pass: &Pass<'_>) -> Result<Vec<Value>> {
        (self.task.inputs)(&read(self.batch, pass.positions.clone())?, pass.context.buffers)
    }

    fn loss(&mut self, pass: &Pass<'_>, outputs: Vec<Value>) -> Result<(LossSum, Vec<Value>)> {
        let pool = pass.context.buffers;
        let samples = read(self.batch, pass.positions.clone())?;
        let outputs = widen(self.precision, pool, outputs)?;
        let shapes = float_shapes(&outputs);
        let (loss, gradients) =
            (self.task.judge)(&pass.context, outputs, &samples, pass.loss_factor as f32)?;
        let gradients = match pass.context.mode {
            Mode::Evaluate => Ok(Vec::new()),
            Mode::Train if loss.weight == 0.0 => {
                shapes.iter().map(|shape| zeros(shape, pool)).collect()
            }
            Mode::Train => complete("the loss", gradients, shapes, pool),
        };
        Ok((loss, narrow(self.precision, pool, gradients?)?))
    }

    fn measure(&mut self, pass: &Pass<'_>, outputs: Vec<Value>, sums: &mut [f64]) -> Result<()> {
        let Some(measure) = &mut self.measure else {
            return write_loss(self.loss(pass, outputs)?.0, sums);
        };
        let outputs = widen(self.precision, pass.context.buffers, outputs)?;
        measure(outputs, &read(self.batch, pass.positions.clone())?, sums)
    }
}
