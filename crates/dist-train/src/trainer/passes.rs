//! The forward and backward passes of one rank's stages over one global batch.
//!
//! A replica that joins a round without a micro-batch makes the same collective calls as the
//! others, and computes nothing.

use std::collections::HashMap;
use std::ops::Range;

use dist_amp::{MixedLayer, Weights};
use dist_core::{Buffer, Context, Error, Layer, Loss, Mode, Real, Result, Stash, Tensor};

use super::stages::Cuts;
use super::weights::Store;
use crate::assignment::Assignment;
use crate::gradients::{Attempt, Gradients};
use crate::layout::Layout;
use crate::stats::Meter;
use crate::tally::Tally;
use crate::{Dataset, Mesh};

/// The samples of a call, and what judges the model's outputs for them.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a, T: Real> {
    pub(super) data: &'a dyn Dataset,
    pub(super) samples: &'a [usize],
    pub(super) loss: &'a dyn Loss<T>,
}

pub(super) struct Training<'a, T: Real> {
    pub(super) gradients: &'a mut Gradients<T>,
    pub(super) attempt: Attempt,
    pub(super) seed: T,
}

/// What a layer keeps of one round.
enum Kept {
    Stash(Stash),
    /// Its inputs, from which the stash is computed again.
    Inputs(Vec<Tensor>),
}

/// What waits for a later pass.
#[derive(Default)]
pub(super) struct Waiting {
    by_layer_and_round: HashMap<(usize, usize), Kept>,
    loss_gradients: HashMap<usize, Vec<Tensor>>,
    bytes: usize,
}

pub(super) struct Passes<'a, T: Real> {
    pub(super) mesh: &'a Mesh,
    pub(super) layout: &'a Layout,
    pub(super) layers: &'a [Box<dyn Layer<T>>],
    pub(super) cuts: &'a Cuts,
    pub(super) store: &'a mut Store<T>,
    pub(super) meter: &'a mut Meter,
    pub(super) context: Context<'a>,
    pub(super) batch: Batch<'a, T>,
    pub(super) assignment: Assignment,
    pub(super) tally: &'a mut Tally,
    pub(super) training: Option<Training<'a, T>>,
    pub(super) waiting: Waiting,
}

impl Kept {
    fn bytes(&self) -> usize {
        match self {
            Self::Stash(stash) => stash.bytes(),
            Self::Inputs(inputs) => inputs.iter().map(|input| input.as_bytes().len()).sum(),
        }
    }

    fn into_stash<T: Real>(
        self,
        layer: MixedLayer<'_, T>,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
    ) -> Result<Stash> {
        match self {
            Self::Stash(stash) => Ok(stash),
            Self::Inputs(inputs) => {
                let mut stash = Stash::new();
                layer.forward(context, weights, inputs, &mut stash)?;
                Ok(stash)
            }
        }
    }
}

impl Waiting {
    fn keep(&mut self, meter: &mut Meter, layer: usize, round: usize, kept: Kept) {
        self.bytes += kept.bytes();
        meter.stats.peak_activation_bytes = meter.stats.peak_activation_bytes.max(self.bytes);
        self.by_layer_and_round.insert((layer, round), kept);
    }

    /// `None` in a round without a micro-batch.
    fn take(&mut self, layer: usize, round: usize) -> Option<Kept> {
        self.by_layer_and_round.remove(&(layer, round)).inspect(|kept| self.bytes -= kept.bytes())
    }
}

impl<'a, T: Real> Passes<'a, T> {
    pub(super) fn is_training(&self) -> bool {
        self.training.is_some()
    }

    fn layer(&self, index: usize, round: usize) -> Result<(MixedLayer<'a, T>, Context<'a>)> {
        let mut context = self.context.for_layer(index);
        context.first_sample =
            self.assignment.positions(round).map_or(0, |positions| positions.start);
        Ok((MixedLayer::new(&*self.layers[index], self.mesh.config.precision)?, context))
    }

    pub(super) fn run_forward(
        &mut self,
        stage: usize,
        round: usize,
        mut flowing: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (layers, pool) = (self.cuts[stage].0.clone(), self.context.buffers);
        let samples =
            self.assignment.positions(round).map(|positions| &self.batch.samples[positions]);
        if let (0, Some(samples)) = (stage, samples) {
            flowing = self.meter.compute("data", || self.batch.data.inputs(samples, pool))?;
        }
        for index in layers.clone() {
            self.store.fetch(
                self.meter,
                index,
                Some(index + 1).filter(|next| layers.contains(next)),
            )?;
            if samples.is_none() {
                continue;
            }
            let ((layer, context), mut stash) = (self.layer(index, round)?, Stash::new());
            let recompute = self.is_training() && self.mesh.config.recompute;
            let inputs = recompute
                .then(|| flowing.iter().map(|input| input.duplicate(pool)).collect())
                .transpose()?;
            flowing = self.meter.compute("forward", || {
                layer.forward(&context, &self.store.of(index), flowing, &mut stash)
            })?;
            if self.is_training() {
                self.waiting.keep(
                    self.meter,
                    index,
                    round,
                    inputs.map_or(Kept::Stash(stash), Kept::Inputs),
                );
            }
        }
        match samples.filter(|_| stage + 1 == self.cuts.len()) {
            Some(samples) => self.judge(round, samples, flowing).map(|()| Vec::new()),
            None => Ok(flowing),
        }
    }

    fn judge(&mut self, round: usize, samples: &[usize], outputs: Vec<Tensor>) -> Result<()> {
        let (precision, pool) = (self.mesh.config.precision, self.context.buffers);
        let mut context = self.context.for_layer(self.layers.len());
        context.first_sample =
            self.assignment.positions(round).map_or(0, |positions| positions.start);
        let seed = self.training.as_ref().map_or(T::one(), |training| training.seed);
        let targets = self.meter.compute("data", || self.batch.data.targets(samples, pool))?;
        let loss = self.meter.compute("loss", || {
            let (loss, gradients) = self.batch.loss.evaluate(
                &context,
                precision.widen(pool, outputs)?,
                &targets,
                seed,
            )?;
            if context.mode == Mode::Train {
                self.waiting.loss_gradients.insert(round, precision.narrow(pool, gradients)?);
            }
            Ok::<_, Error>(loss)
        })?;
        // The ranks that split a layer all see the same loss.
        if self.mesh.tensor.rank() == 0 { self.tally.add_loss(loss) } else { Ok(()) }
    }

    /// The backward pass to the inputs, and `with_weights` to the weights too.
    pub(super) fn run_backward(
        &mut self,
        stage: usize,
        round: usize,
        mut flowing: Vec<Tensor>,
        with_weights: bool,
    ) -> Result<Vec<Tensor>> {
        let layers: Range<usize> = self.cuts[stage].0.clone();
        if stage + 1 == self.cuts.len() {
            flowing = self.waiting.loss_gradients.remove(&round).unwrap_or_default();
        }
        for index in layers.clone().rev() {
            self.store.fetch(
                self.meter,
                index,
                index.checked_sub(1).filter(|next| layers.contains(next)),
            )?;
            let ((layer, context), weights) = (self.layer(index, round)?, self.store.of(index));
            let kept = self.waiting.take(index, round);
            let stash = kept.map(|kept| match kept {
                Kept::Stash(stash) => Ok(stash),
                inputs => {
                    self.meter.compute("recompute", || inputs.into_stash(layer, &context, &weights))
                }
            });
            match (stash.transpose()?, with_weights) {
                (stash, true) => {
                    let pass = stash.map(|stash| {
                        |gradients: &mut [&mut [T]]| {
                            flowing = layer.backward(
                                &context,
                                &weights,
                                std::mem::take(&mut flowing),
                                stash,
                                gradients,
                            )?;
                            Ok(())
                        }
                    });
                    record(
                        self.training.as_mut(),
                        self.meter,
                        self.layout,
                        &context,
                        (index, round),
                        pass,
                    )?;
                }
                (Some(mut stash), false) => {
                    flowing = self.meter.compute("backward", || {
                        layer.backward_input(&context, &weights, flowing, &mut stash)
                    })?;
                    self.waiting.keep(self.meter, index, round, Kept::Stash(stash));
                }
                (None, false) => {}
            }
        }
        Ok(flowing)
    }

    #[cfg(feature = "pipeline")]
    pub(super) fn run_backward_weights(&mut self, stage: usize, round: usize) -> Result<()> {
        for index in self.cuts[stage].0.clone().rev() {
            let (layer, context) = self.layer(index, round)?;
            let pass = self.waiting.take(index, round).map(|kept| {
                move |gradients: &mut [&mut [T]]| {
                    layer.backward_weights(
                        &context,
                        kept.into_stash(layer, &context, &[])?,
                        gradients,
                    )
                }
            });
            record(
                self.training.as_mut(),
                self.meter,
                self.layout,
                &context,
                (index, round),
                pass,
            )?;
        }
        Ok(())
    }
}

/// Runs a layer's `pass` on one gradient slice per declared parameter, and adds them to the sums.
fn record<T: Real>(
    training: Option<&mut Training<'_, T>>,
    meter: &mut Meter,
    layout: &Layout,
    context: &Context<'_>,
    (layer, round): (usize, usize),
    mut pass: Option<impl FnOnce(&mut [&mut [T]]) -> Result<()>>,
) -> Result<()> {
    let Some(Training { gradients, attempt, .. }) = training else { return Ok(()) };
    let (slots, present) = (&layout.layers[layer].slots, pass.is_some());
    let fill = &mut |uses: &mut [&mut [T]]| {
        // A layer does not know which of its parameters are frozen, so they get scratch.
        let frozen = slots.iter().filter(|slot| slot.gradient.is_none());
        let mut scratch: Vec<Buffer<T>> =
            frozen.map(|slot| context.buffers.take(slot.range.len())).collect::<Result<_>>()?;
        let (mut scratch, mut uses): (_, Vec<&mut [T]>) =
            (scratch.iter_mut(), uses.iter_mut().map(|used| &mut **used).collect());
        // Each use holds its parameters in the order of their declaration.
        let slices = slots.iter().filter_map(|slot| match slot.gradient {
            Some(used) => uses[used].split_off_mut(..slot.range.len()),
            None => scratch.next().map(|buffer| &mut buffer[..]),
        });
        pass.take().map_or(Ok(()), |pass| pass(&mut slices.collect::<Vec<_>>()))
    };
    gradients.record(meter, attempt, (layer, round), present.then_some(fill))
}
