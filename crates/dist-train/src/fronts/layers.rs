//! A [`Layer`] as a block, and a [`Dataset`] with a [`Loss`] as an objective.

use dist_amp::{MixedLayer, Precision, Weights};
use dist_core::{Buffer, Layer, Loss, LossSum, Mode, Real, Result, Stash, Tensor, element_count};

use crate::data::{Batch, Dataset, read};
use crate::engine::{
    Block, Cpu, CpuBuffer, Declaration, Gradients, Holding, Objective, Pass, View,
};
use crate::totals::write_loss;

pub(super) struct LayerBlock<T: Real> {
    layer: Box<dyn Layer<T>>,
    precision: Precision,
    /// Per parameter, the elements of scratch that the layer needs for its gradient if it is
    /// frozen.
    scratch_lengths: Vec<usize>,
}

impl<T: Real> LayerBlock<T> {
    pub(super) fn new(layer: Box<dyn Layer<T>>, precision: Precision) -> Result<Self> {
        let copies = usize::from(!layer.skips_frozen_gradients());
        let lengths = layer.parameters().into_iter().map(|spec| {
            let ranks = spec.split.map_or(1, |split| split.ranks.max(1));
            Ok(copies * element_count(&spec.shape)? / ranks)
        });
        Ok(Self { scratch_lengths: lengths.collect::<Result<_>>()?, layer, precision })
    }

    fn mixed(&self) -> Result<MixedLayer<'_, T>> {
        MixedLayer::new(&*self.layer, self.precision)
    }

    fn is_frozen(&self, gradients: &Gradients<'_, Cpu<T>>) -> bool {
        let mut parameters = 0..self.scratch_lengths.len();
        !parameters.is_empty() && !parameters.any(|parameter| gradients.is_wanted(parameter))
    }

    /// Runs `write` on one slice per parameter.
    fn with_slices<R>(
        &self,
        pass: &Pass<'_>,
        gradients: &mut Gradients<'_, Cpu<T>>,
        write: impl FnOnce(&mut [&mut [T]]) -> Result<R>,
    ) -> Result<R> {
        let mut scratch: Vec<(usize, Buffer<T>)> = Vec::new();
        for (parameter, &len) in self.scratch_lengths.iter().enumerate() {
            if len > 0 && !gradients.is_wanted(parameter) {
                scratch.push((parameter, pass.context.buffers.take(len)?));
            }
        }
        let mut slices = gradients.slices()?;
        for (parameter, buffer) in &mut scratch {
            slices[*parameter] = buffer;
        }
        write(&mut slices)
    }
}

fn as_weights<'a, T: Real>(views: &[View<'a, CpuBuffer>]) -> Result<Vec<Weights<'a, T>>> {
    views.iter().map(View::as_weights).collect()
}

impl<T: Real> Block<Cpu<T>> for LayerBlock<T> {
    fn declare(&self) -> Declaration {
        let mut declaration = Declaration::new(self.layer.parameters(), Holding::Borrowed);
        declaration.cost = self.layer.cost();
        declaration.splits_backward = true;
        declaration
    }

    fn forward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, CpuBuffer>],
        inputs: Vec<Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.mixed()?.forward(&pass.context, &as_weights(weights)?, inputs, tape)
    }

    fn backward(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, CpuBuffer>],
        output_gradients: Vec<Tensor>,
        mut tape: Stash,
        gradients: &mut Gradients<'_, Cpu<T>>,
    ) -> Result<Vec<Tensor>> {
        if self.is_frozen(gradients) && self.scratch_lengths.iter().any(|&len| len > 0) {
            return self.backward_input(pass, weights, output_gradients, &mut tape);
        }
        self.with_slices(pass, gradients, |slices| {
            self.mixed()?.backward(
                &pass.context,
                &as_weights(weights)?,
                output_gradients,
                tape,
                slices,
            )
        })
    }

    fn backward_input(
        &mut self,
        pass: &Pass<'_>,
        weights: &[View<'_, CpuBuffer>],
        output_gradients: Vec<Tensor>,
        tape: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.mixed()?.backward_input(&pass.context, &as_weights(weights)?, output_gradients, tape)
    }

    fn backward_weights(
        &mut self,
        pass: &Pass<'_>,
        tape: Stash,
        gradients: &mut Gradients<'_, Cpu<T>>,
    ) -> Result<()> {
        if self.is_frozen(gradients) {
            return Ok(());
        }
        self.with_slices(pass, gradients, |slices| {
            self.mixed()?.backward_weights(&pass.context, tape, slices)
        })
    }
}

/// Takes a micro-batch's outputs, its targets and its samples, and adds to an evaluation's sums.
pub(super) type Measure<'a, S> =
    &'a mut dyn FnMut(&[Tensor], &[Tensor], &[S], &mut [f64]) -> Result<()>;

/// What judges the model's outputs.
pub(super) enum Judge<'a, T, S> {
    Loss(&'a dyn Loss<T>),
    Measure(Measure<'a, S>),
}

pub(super) struct DatasetObjective<'a, T, B: Batch + ?Sized> {
    pub(super) data: &'a dyn Dataset<B::Sample>,
    pub(super) batch: &'a B,
    pub(super) judge: Judge<'a, T, B::Sample>,
    pub(super) precision: Precision,
}

impl<T: Real, B: Batch + ?Sized> Objective<Cpu<T>> for DatasetObjective<'_, T, B> {
    fn size(&self) -> usize {
        self.batch.size()
    }

    fn fingerprint(&self) -> u64 {
        self.batch.fingerprint()
    }

    fn nominal_weight(&self) -> f64 {
        self.data.nominal_weight()
    }

    fn inputs(&mut self, pass: &Pass<'_>) -> Result<Vec<Tensor>> {
        self.data.inputs(&read(self.batch, pass.positions.clone())?, pass.context.buffers)
    }

    fn loss(&mut self, pass: &Pass<'_>, outputs: Vec<Tensor>) -> Result<(LossSum, Vec<Tensor>)> {
        let Judge::Loss(loss) = self.judge else { unreachable!("only an evaluation has no loss") };
        let pool = pass.context.buffers;
        let targets = self.data.targets(&read(self.batch, pass.positions.clone())?, pool)?;
        let outputs = self.precision.widen(pool, outputs)?;
        let (loss, gradients) =
            loss.evaluate(&pass.context, outputs, &targets, T::of(pass.loss_factor))?;
        match pass.context.mode {
            Mode::Train => Ok((loss, self.precision.narrow(pool, gradients)?)),
            Mode::Evaluate => Ok((loss, Vec::new())),
        }
    }

    fn measure(&mut self, pass: &Pass<'_>, outputs: Vec<Tensor>, sums: &mut [f64]) -> Result<()> {
        let Judge::Measure(measure) = &mut self.judge else {
            return write_loss(self.loss(pass, outputs)?.0, sums);
        };
        let pool = pass.context.buffers;
        let samples = read(self.batch, pass.positions.clone())?;
        measure(
            &self.precision.widen(pool, outputs)?,
            &self.data.targets(&samples, pool)?,
            &samples,
            sums,
        )
    }
}
