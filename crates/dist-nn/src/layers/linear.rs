use dist_core::math::sum_rows;
use dist_core::{
    Context, Error, Init, Layer, NarrowLayer, ParameterSpec, Real, Result, Stash, Tensor, Weights,
};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::cut::Cut;
use super::lora::{Adapter, Lora, Pass};
use crate::arguments::{
    check_gradient, check_gradient_slices, check_weights, matrix, matrix_mut, only,
    passes_of_narrow, rows, widened, with_width,
};
use crate::matmul::{Start, layer_product, product_with_weights};

/// A fully connected layer, which computes `input × weight + bias` over the last axis.
/// `NAME.weight` is `[inputs, outputs]`, as in GPT-2; [`Linear::transposed`] gives the layout of
/// PyTorch's `nn.Linear`.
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
    adapter: Option<Adapter>,
}

impl Linear {
    /// Creates a layer from `inputs` to `outputs` features, whose parameters are `NAME.weight` and
    /// `NAME.bias`. The initial weights are Xavier, and the initial bias is zero.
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
            adapter: None,
        }
    }

    /// Sets how the initial weights are drawn, in place of Xavier. The bias still starts at zero.
    pub fn with_init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Removes the layer's bias, like `bias=False` in PyTorch.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// Stores the weight as `[outputs, inputs]`, as PyTorch's `nn.Linear` does. If the layer also
    /// has the name of an [`Embedding`](crate::Embedding), the two share their weight.
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Adds a LoRA adapter to this layer, whatever the targets of `lora` are, and freezes nothing.
    /// It fails if [`Lora::validate`] does.
    pub fn with_lora(self, lora: &Lora) -> Result<Self> {
        Ok(Self { adapter: Some(Adapter::new(lora)?), ..self })
    }

    /// Splits the layer's outputs among the ranks of `group`, like PyTorch's `ColwiseParallel`.
    /// Every rank takes the whole input, and gives its part of each of the `runs` equal runs of the
    /// outputs: one, or three for fused queries, keys and values.
    ///
    /// It fails if the layer is already split, or unless `runs` × the number of ranks divides the
    /// number of outputs.
    #[cfg(feature = "comm")]
    pub fn split_columns(self, group: &dist_comm::Group, runs: usize) -> Result<Self> {
        let outputs = self.cut.divide(&self.name, self.outputs, runs, group)?;
        Ok(Self { outputs, cut: Cut::Columns { group: group.clone(), runs }, ..self })
    }

    /// Splits the layer's inputs among the ranks of `group`, like PyTorch's `RowwiseParallel`.
    /// Every rank takes its part of the input, as [`Linear::split_columns`] leaves it, and gives
    /// the whole output.
    ///
    /// It fails if the layer is already split, or unless the number of ranks divides the number of
    /// inputs.
    #[cfg(feature = "comm")]
    pub fn split_rows(self, group: &dist_comm::Group) -> Result<Self> {
        let inputs = self.cut.divide(&self.name, self.inputs, 1, group)?;
        Ok(Self { inputs, cut: Cut::Rows { group: group.clone() }, ..self })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// This rank's number of outputs.
    pub(crate) fn outputs(&self) -> usize {
        self.outputs
    }

    pub(crate) fn parameter_count(&self) -> usize {
        1 + usize::from(self.bias) + 2 * usize::from(self.adapter.is_some())
    }

    /// The elements of each parameter.
    fn lengths(&self) -> Result<Vec<usize>> {
        if self.inputs == 0 || self.outputs == 0 {
            return Err(Error::invalid(&self.name, "a width of 0"));
        }
        let mut lengths = vec![self.inputs.saturating_mul(self.outputs)];
        lengths.extend(self.bias.then_some(self.outputs));
        if let Some(Adapter { rank, .. }) = self.adapter {
            lengths.extend([self.inputs, self.outputs].map(|width| width.saturating_mul(rank)));
        }
        Ok(lengths)
    }

    /// The length of the weight's rows, as it is stored.
    fn stored_columns(&self) -> usize {
        if self.transposed { self.inputs } else { self.outputs }
    }

    fn adapter_pass<'a, T: Real>(
        &'a self,
        context: &'a Context<'a>,
        weights: &[Weights<'a, T>],
    ) -> Option<Pass<'a, T>> {
        let adapter = self.adapter?;
        let &[a, b] = weights.last_chunk()?;
        Some(Pass { adapter, name: &self.name, cut: &self.cut, context, a, b })
    }
}

/// The parts of the passes, for layers that have several linear ones work on one tensor.
impl Linear {
    /// Overwrites `output`, which then needs [`Linear::finish_output`].
    pub(crate) fn project<T: Real>(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        input: &[T],
        mut output: ArrayViewMut2<'_, T>,
        stash: &mut Stash,
    ) -> Result<()> {
        check_weights(&self.name, weights, &self.lengths()?)?;
        let input = matrix(input, self.inputs);
        let bias = (self.bias && self.cut.adds_bias()).then(|| widened(weights[1])).transpose()?;
        let start = bias.as_deref().map_or(Start::Zero, Start::Bias);
        let weight = (weights[0], self.stored_columns(), self.transposed);
        product_with_weights(context, input, weight, output.view_mut(), start)?;
        let adapter = self.adapter_pass(context, weights);
        adapter.map_or(Ok(()), |adapter| adapter.forward(input, output, stash))
    }

    /// Collective, if the inputs are split: adds up the ranks' terms of the output.
    pub(crate) fn finish_output<T: Real>(&self, output: &mut [T]) -> Result<()> {
        self.cut.finish_output(output)
    }

    /// Writes the input's gradient from the given start, if there is room for one, which then needs
    /// [`Linear::finish_input_gradient`]. It takes what [`Linear::project`] stashed, and returns
    /// what [`Linear::weight_gradients`] needs.
    pub(crate) fn project_back<T: Real>(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        input: &[T],
        gradient: ArrayView2<'_, T>,
        input_gradient: Option<(&mut [T], Start<'_, T>)>,
        stash: &mut Stash,
    ) -> Result<Stash> {
        check_weights(&self.name, weights, &self.lengths()?)?;
        let mut result = None;
        if let Some((values, start)) = input_gradient {
            let weight = (weights[0], self.stored_columns(), !self.transposed);
            let result = result.insert(matrix_mut(values, self.inputs));
            product_with_weights(context, gradient, weight, result.view_mut(), start)?;
        }
        let mut left = Stash::new();
        if let Some(adapter) = self.adapter_pass(context, weights) {
            let input = matrix(input, self.inputs);
            let gradients = adapter.backward(input, stash.pop()?, gradient, result)?;
            gradients.into_iter().for_each(|gradient| left.push_exact(gradient));
        }
        Ok(left)
    }

    /// Collective, if the outputs are split: adds up the ranks' terms of the input's gradient.
    pub(crate) fn finish_input_gradient<T: Real>(&self, gradient: &mut [T]) -> Result<()> {
        self.cut.finish_input_gradient(gradient)
    }

    /// Overwrites those of `gradients` that are not empty.
    pub(crate) fn weight_gradients<T: Real>(
        &self,
        context: &Context<'_>,
        input: &[T],
        gradient: ArrayView2<'_, T>,
        mut left: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &self.lengths()?)?;
        let mut sides = [matrix(input, self.inputs), gradient.reborrow()];
        if self.transposed {
            sides.reverse();
        }
        if !gradients[0].is_empty() {
            let result = matrix_mut(gradients[0], sides[1].ncols());
            layer_product(context, sides[0].t(), sides[1], result, Start::Zero)?;
        }
        if self.bias && !gradients[1].is_empty() {
            sum_rows(gradients[1], gradient.rows().into_iter().filter_map(|row| row.to_slice()));
        }
        for of_adapter in gradients[1 + usize::from(self.bias)..].iter_mut().rev() {
            let values = left.pop()?;
            if !of_adapter.is_empty() {
                of_adapter.copy_from_slice(values.as_slice()?);
            }
        }
        Ok(())
    }
}

impl<T: Real> NarrowLayer<T> for Linear {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        check_weights(&self.name, weights, &self.lengths()?)?;
        let input = only(&self.name, inputs)?;
        rows(&self.name, &input, self.inputs)?;
        let mut output = Tensor::scratch::<T>(context.buffers, &with_width(&input, self.outputs))?;
        let result = matrix_mut(output.as_slice_mut()?, self.outputs);
        self.project(context, weights, input.as_slice()?, result, stash)?;
        self.finish_output::<T>(output.as_slice_mut()?)?;
        stash.push(input);
        Ok(vec![output])
    }

    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        check_weights(&self.name, weights, &self.lengths()?)?;
        let gradient = only(&self.name, output_gradients)?;
        let input = stash.pop()?;
        check_gradient(&self.name, &gradient, &with_width(&input, self.outputs))?;
        let scratch = || Tensor::scratch::<T>(context.buffers, input.shape());
        let mut result = context.needs_input_gradients.then(scratch).transpose()?;
        let room = result.as_mut().map(Tensor::as_slice_mut).transpose()?;
        let left = self.project_back(
            context,
            weights,
            input.as_slice()?,
            matrix(gradient.as_slice()?, self.outputs),
            room.map(|room| (room, Start::Zero)),
            stash,
        )?;
        if let Some(result) = &mut result {
            self.finish_input_gradient::<T>(result.as_slice_mut()?)?;
        }
        stash.push_nested(left);
        stash.push(input);
        stash.push_exact(gradient);
        Ok(Vec::from_iter(result))
    }
}

impl<T: Real> Layer<T> for Linear {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let Self { name, inputs, outputs, cut, .. } = self;
        let shape = if self.transposed { [*outputs, *inputs] } else { [*inputs, *outputs] };
        let weight = ParameterSpec::new(format!("{name}.weight"), &shape, self.init);
        let bias = ParameterSpec::new(format!("{name}.bias"), &[*outputs], Init::Constant(0.0));
        let (input_axis, output_axis) = if self.transposed { (1, 0) } else { (0, 1) };
        let mut specs = vec![cut.declare(weight, Some(input_axis), Some(output_axis))];
        specs.extend(self.bias.then(|| cut.declare(bias, None, Some(0))));
        if let Some(adapter) = self.adapter {
            specs.extend(adapter.parameters(name, [*inputs, *outputs], cut));
        }
        specs
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &self.lengths()?)?;
        let gradient = stash.pop()?;
        let input = stash.pop()?;
        let gradient = matrix(gradient.as_slice()?, self.outputs);
        self.weight_gradients(context, input.as_slice()?, gradient, stash.pop_nested()?, gradients)
    }
}
