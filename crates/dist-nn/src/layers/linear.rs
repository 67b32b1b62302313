use dist_core::{Context, Error, Init, Layer, ParameterSpec, Real, Result, Stash, Tensor};
use ndarray::ArrayView2;

use super::cut::Cut;
use crate::arguments::{
    check_gradient, check_gradient_slices, check_slices, matrix, matrix_mut, only, rows, with_width,
};
use crate::math::sum_rows;
use crate::matmul::{Start, threaded_product};

/// `input × weight + bias` over the last axis. `NAME.weight` is `[inputs, outputs]`, as in GPT-2.
#[derive(Clone, Debug)]
pub struct Linear {
    name: String,
    /// This rank's widths, which a split has already divided.
    inputs: usize,
    outputs: usize,
    init: Init,
    bias: bool,
    transposed: bool,
    cut: Cut,
}

impl Linear {
    /// A layer with Xavier weights and a bias of zeros.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        let init = Init::Xavier { fan_in: inputs, fan_out: outputs };
        Self {
            name: name.into(),
            inputs,
            outputs,
            init,
            bias: true,
            transposed: false,
            cut: Cut::Whole,
        }
    }

    /// The same with other first weights.
    pub fn with_init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The same with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// The same with its weight stored as `[outputs, inputs]`, as in PyTorch. Under the name of an
    /// [`Embedding`](crate::Embedding), that ties the two.
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// The same with its outputs split among `group`, for tensor parallelism. Every rank takes the
    /// whole input, and gives its part of each of the `runs` equal runs of the outputs: one, or
    /// three for fused queries, keys and values.
    #[cfg(feature = "comm")]
    pub fn split_columns(self, group: &dist_comm::Group, runs: usize) -> Result<Self> {
        let outputs = self.cut.divide(&self.name, self.outputs, runs, group)?;
        Ok(Self { outputs, cut: Cut::Columns { group: group.clone(), runs }, ..self })
    }

    /// The same with its inputs split among `group`. Every rank takes its part of the input, as
    /// [`Linear::split_columns`] leaves it, and gives the whole output.
    #[cfg(feature = "comm")]
    pub fn split_rows(self, group: &dist_comm::Group) -> Result<Self> {
        let inputs = self.cut.divide(&self.name, self.inputs, 1, group)?;
        Ok(Self { inputs, cut: Cut::Rows { group: group.clone() }, ..self })
    }

    /// The elements of each parameter.
    fn lengths(&self) -> Result<Vec<usize>> {
        if self.inputs == 0 || self.outputs == 0 {
            return Err(Error::invalid(&self.name, "a width of 0"));
        }
        let weight = self.inputs.saturating_mul(self.outputs);
        Ok(std::iter::once(weight).chain(self.bias.then_some(self.outputs)).collect())
    }

    /// The weight as `[inputs, outputs]`.
    fn weight<'a, T>(&self, weights: &[&'a [T]]) -> Result<ArrayView2<'a, T>> {
        check_slices(&self.name, weights, &self.lengths()?)?;
        Ok(match self.transposed {
            false => matrix(weights[0], self.outputs),
            true => matrix(weights[0], self.inputs).reversed_axes(),
        })
    }
}

impl<T: Real> Layer<T> for Linear {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let Self { name, inputs, outputs, .. } = self;
        let shape = if self.transposed { [*outputs, *inputs] } else { [*inputs, *outputs] };
        let weight = ParameterSpec::new(format!("{name}.weight"), &shape, self.init);
        let bias = ParameterSpec::new(format!("{name}.bias"), &[*outputs], Init::Constant(0.0));
        let (input_axis, output_axis) = if self.transposed { (1, 0) } else { (0, 1) };
        let weight = self.cut.declare(weight, Some(input_axis), output_axis);
        std::iter::once(weight).chain(self.bias.then(|| self.cut.declare(bias, None, 0))).collect()
    }

    fn skips_frozen_gradients(&self) -> bool {
        true
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (weight, input) = (self.weight(weights)?, only(&self.name, inputs)?);
        rows(&self.name, &input, self.inputs)?;
        let mut output = Tensor::scratch::<T>(context.buffers, &with_width(&input, self.outputs))?;
        threaded_product(
            context.threads,
            matrix(input.as_slice()?, self.inputs),
            weight,
            matrix_mut(output.as_slice_mut()?, self.outputs),
            weights
                .get(1)
                .filter(|_| self.cut.adds_bias())
                .map_or(Start::Zero, |bias| Start::Bias(bias)),
        );
        self.cut.finish_output::<T>(output.as_slice_mut()?)?;
        stash.push(input);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (weight, gradient) = (self.weight(weights)?, only(&self.name, output_gradients)?);
        let input = stash.pop()?;
        check_gradient(&self.name, &gradient, &with_width(&input, self.outputs))?;
        let mut input_gradients = Vec::new();
        if context.needs_input_gradients {
            let mut result = Tensor::scratch::<T>(context.buffers, input.shape())?;
            threaded_product(
                context.threads,
                matrix(gradient.as_slice()?, self.outputs),
                weight.t(),
                matrix_mut(result.as_slice_mut()?, self.inputs),
                Start::Zero,
            );
            self.cut.finish_input_gradient::<T>(result.as_slice_mut()?)?;
            input_gradients.push(result);
        }
        stash.push(input);
        stash.push_exact(gradient);
        Ok(input_gradients)
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &self.lengths()?)?;
        let (gradient, input) = (stash.pop()?, stash.pop()?);
        let gradient = gradient.as_slice()?;
        let mut sides = [matrix(input.as_slice()?, self.inputs), matrix(gradient, self.outputs)];
        if self.transposed {
            sides.reverse();
        }
        if !gradients[0].is_empty() {
            let result = matrix_mut(gradients[0], sides[1].ncols());
            threaded_product(context.threads, sides[0].t(), sides[1], result, Start::Zero);
        }
        if let Some(bias) = gradients.get_mut(1).filter(|bias| !bias.is_empty()) {
            sum_rows(bias, gradient);
        }
        Ok(())
    }
}
