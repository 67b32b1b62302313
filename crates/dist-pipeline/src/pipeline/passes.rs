use std::collections::HashMap;

use dist_amp::MixedLayer;
use dist_core::{Context, Error, LossSum, Mode, Real, Result, Stash, Tensor};

use super::Pipeline;
use super::batch::Batch;
use super::model::Sums;
use crate::Stages;

/// What a run makes of the last stage's outputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    Gradients { step: u64 },
    Loss,
    Outputs,
}

impl Goal {
    pub(super) fn step(self) -> u64 {
        if let Self::Gradients { step } = self { step } else { 0 }
    }

    fn mode(self) -> Mode {
        if let Self::Gradients { .. } = self { Mode::Train } else { Mode::Evaluate }
    }
}

/// What a stage keeps of a micro-batch between its passes.
enum Kept {
    /// The inputs, to run forward again. The first stage cuts its own from the batch.
    Inputs(Vec<Tensor>),
    /// A stash per layer and, on the last stage, the gradients of the loss.
    Stashes(Vec<Stash>, Option<Vec<Tensor>>),
}

/// One batch on its way through this rank's stages.
pub(super) struct Run<'a, T: Real> {
    pipeline: &'a Pipeline<T>,
    batch: &'a Batch<'a>,
    goal: Goal,
    kept: HashMap<(usize, usize), Kept>,
    pub(super) results: Results<T>,
}

pub(super) struct Results<T> {
    pub(super) sums: Sums<T>,
    /// What the summed loss was multiplied by. Its true weight is known only after the last
    /// micro-batch, so the rows stand in for it until then.
    pub(super) loss_factor: T,
    /// By micro-batch, filled in on the last stage's rank.
    pub(super) losses: Vec<LossSum>,
    pub(super) outputs: Vec<Vec<Tensor>>,
}

impl<'a, T: Real> Run<'a, T> {
    pub(super) fn new(pipeline: &'a Pipeline<T>, batch: &'a Batch<'a>, goal: Goal) -> Self {
        let results = Results {
            sums: Sums::new(),
            loss_factor: T::of(pipeline.loss_scale / batch.rows as f64),
            losses: vec![LossSum::default(); batch.micro_batches],
            outputs: Vec::new(),
        };
        Self { pipeline, batch, goal, kept: HashMap::new(), results }
    }

    fn context(&self, micro_batch: usize) -> Context<'a> {
        let Pipeline { buffers, threads, key, .. } = self.pipeline;
        let mut context = Context::new(self.goal.mode(), buffers, threads);
        context.key = key.at(self.goal.step());
        context.first_sample = self.batch.rows_of(micro_batch).start;
        context.needs_input_gradients = false;
        context
    }

    fn layer(&self, index: usize) -> Result<MixedLayer<'a, T>> {
        MixedLayer::new(&*self.pipeline.model.layers[index], self.pipeline.options.precision)
    }

    /// Returns the stage's outputs, which for the last stage are the gradients of the loss.
    fn run_forward(
        &mut self,
        stage: usize,
        micro_batch: usize,
        mut flowing: Vec<Tensor>,
        mut keep: impl FnMut(Stash),
    ) -> Result<Vec<Tensor>> {
        let Self { pipeline, batch, .. } = *self;
        let (context, pool) = (self.context(micro_batch), &pipeline.buffers);
        if stage == 0 {
            flowing = batch.cut(pool, batch.inputs, micro_batch)?;
        }
        for index in pipeline.cuts[stage].clone() {
            let (weights, mut stash) = (pipeline.model.weights(index), Stash::new());
            flowing = self.layer(index)?.forward(
                &context.for_layer(index),
                &weights,
                flowing,
                &mut stash,
            )?;
            keep(stash);
        }
        if !self.is_last(stage) {
            return Ok(flowing);
        }
        let precision = pipeline.options.precision;
        let outputs = precision.widen(pool, flowing)?;
        if self.goal == Goal::Outputs {
            self.results.outputs.resize_with(batch.micro_batches, Vec::new);
            self.results.outputs[micro_batch] = outputs;
            return Ok(Vec::new());
        }
        let (targets, loss_factor) =
            (batch.cut(pool, batch.targets, micro_batch)?, self.results.loss_factor);
        let context = context.for_layer(pipeline.model.layers.len());
        let (loss, gradients) = pipeline.loss.evaluate(&context, outputs, &targets, loss_factor)?;
        self.results.losses[micro_batch] = loss;
        precision.narrow(pool, gradients)
    }

    fn is_last(&self, stage: usize) -> bool {
        stage + 1 == self.pipeline.cuts.len()
    }

    /// Takes the stage's stashes, and the gradients that its backward pass starts from.
    fn resume(
        &mut self,
        stage: usize,
        micro_batch: usize,
        received: Vec<Tensor>,
    ) -> Result<(Vec<Stash>, Vec<Tensor>)> {
        let missing = || Error::invalid("backward pass", "no forward pass came before it");
        let (stashes, from_loss) =
            match self.kept.remove(&(stage, micro_batch)).ok_or_else(missing)? {
                Kept::Stashes(stashes, from_loss) => (stashes, from_loss),
                Kept::Inputs(inputs) => {
                    let mut stashes = Vec::new();
                    let outputs =
                        self.run_forward(stage, micro_batch, inputs, |it| stashes.push(it))?;
                    (stashes, self.is_last(stage).then_some(outputs))
                }
            };
        Ok((stashes, from_loss.unwrap_or(received)))
    }

    fn add_gradients<R>(
        &mut self,
        index: usize,
        micro_batch: usize,
        write: impl FnOnce(MixedLayer<'_, T>, &Context<'_>, &mut [&mut [T]]) -> Result<R>,
    ) -> Result<R> {
        let (layer, context) = (self.layer(index)?, self.context(micro_batch).for_layer(index));
        let Pipeline { model, buffers, .. } = self.pipeline;
        let leaf = (micro_batch, self.batch.micro_batches);
        model.add_gradients(&mut self.results.sums, buffers, index, leaf, |gradients| {
            write(layer, &context, gradients)
        })
    }
}

impl<T: Real> Stages for Run<'_, T> {
    fn forward(
        &mut self,
        stage: usize,
        micro_batch: usize,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        if self.goal.mode() == Mode::Evaluate {
            return self.run_forward(stage, micro_batch, inputs, drop);
        }
        if self.pipeline.options.recompute {
            let copies = inputs.iter().map(|input| input.duplicate(&self.pipeline.buffers));
            self.kept.insert((stage, micro_batch), Kept::Inputs(copies.collect::<Result<_>>()?));
            return self.run_forward(stage, micro_batch, inputs, drop);
        }
        let mut stashes = Vec::new();
        let mut outputs = self.run_forward(stage, micro_batch, inputs, |it| stashes.push(it))?;
        let from_loss = self.is_last(stage).then(|| std::mem::take(&mut outputs));
        self.kept.insert((stage, micro_batch), Kept::Stashes(stashes, from_loss));
        Ok(outputs)
    }

    fn backward_input(
        &mut self,
        stage: usize,
        micro_batch: usize,
        received: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (mut stashes, mut flowing) = self.resume(stage, micro_batch, received)?;
        for (index, stash) in self.pipeline.cuts[stage].clone().zip(&mut stashes).rev() {
            let context = self.context(micro_batch).for_layer(index);
            let weights = self.pipeline.model.weights(index);
            flowing = self.layer(index)?.backward_input(&context, &weights, flowing, stash)?;
        }
        self.kept.insert((stage, micro_batch), Kept::Stashes(stashes, None));
        Ok(flowing)
    }

    fn backward_weights(&mut self, stage: usize, micro_batch: usize) -> Result<()> {
        let (stashes, _) = self.resume(stage, micro_batch, Vec::new())?;
        // The first layer's tensors were made last, and are the likeliest to be in cache.
        self.pipeline.cuts[stage].clone().zip(stashes).try_for_each(|(index, stash)| {
            self.add_gradients(index, micro_batch, |layer, context, gradients| {
                layer.backward_weights(context, stash, gradients)
            })
        })
    }

    fn backward(
        &mut self,
        stage: usize,
        micro_batch: usize,
        received: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (stashes, mut flowing) = self.resume(stage, micro_batch, received)?;
        for (index, stash) in self.pipeline.cuts[stage].clone().zip(stashes).rev() {
            let weights = self.pipeline.model.weights(index);
            flowing = self.add_gradients(index, micro_batch, |layer, context, gradients| {
                layer.backward(context, &weights, flowing, stash, gradients)
            })?;
        }
        Ok(flowing)
    }
}
