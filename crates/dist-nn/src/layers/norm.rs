use dist_core::kernels::{self, vectorize};
use dist_core::math::{dot, sum};
use dist_core::{Context, Init, Layer, ParameterSpec, Real, Result, Stash, Tensor};

use crate::arguments::{check_gradient, check_gradient_slices, check_slices, only, rows};

/// Rows per task, and per partial sum of the weights' gradients.
const ROWS: usize = 64;

/// Layer normalisation over the last axis, like PyTorch's `nn.LayerNorm`. Its parameters are
/// `NAME.weight` and `NAME.bias`.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    name: String,
    width: usize,
    epsilon: f64,
}

impl LayerNorm {
    /// Creates a norm over a last axis of `width` values, with an epsilon of 10⁻⁵. The weight
    /// starts at 1 and the bias at 0.
    pub fn new(name: impl Into<String>, width: usize) -> Self {
        Self { name: name.into(), width, epsilon: 1e-5 }
    }

    /// Sets the number that is added to the variance (`eps` in PyTorch). The default is 10⁻⁵.
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }
}

impl<T: Real> Layer<T> for LayerNorm {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let spec = |part: &str, value| {
            ParameterSpec::new(
                format!("{}.{part}", self.name),
                &[self.width],
                Init::Constant(value),
            )
        };
        vec![spec("weight", 1.0), spec("bias", 0.0)]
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
        check_slices(&self.name, weights, &[self.width; 2])?;
        let mut input = only(&self.name, inputs)?;
        let row_count = rows(&self.name, &input, self.width)?;
        let mut output = Tensor::scratch::<T>(context.buffers, input.shape())?;
        let mut scales = Tensor::scratch::<T>(context.buffers, &[row_count])?;
        let blocks = (input.as_slice_mut::<T>()?.chunks_mut(ROWS * self.width))
            .zip(output.as_slice_mut::<T>()?.chunks_mut(ROWS * self.width))
            .zip(scales.as_slice_mut::<T>()?.chunks_mut(ROWS));
        let epsilon = T::of(self.epsilon);
        context.threads.for_each(blocks, |((input, output), scales)| {
            vectorize(
                #[inline(always)]
                || normalize(weights[0], weights[1], epsilon, input, output, scales),
            );
        });
        stash.push(input);
        stash.push_exact(scales);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        check_slices(&self.name, weights, &[self.width; 2])?;
        let mut gradient = only(&self.name, output_gradients)?;
        let (scales, normalized) = (stash.pop()?, stash.pop()?);
        check_gradient(&self.name, &gradient, normalized.shape())?;
        // The weights' gradients are nearly free here, and far smaller than what they come from.
        let shape = [scales.len().div_ceil(ROWS), 2, self.width];
        let mut partial_sums = Tensor::zeros::<T>(context.buffers, &shape)?;
        let blocks = (gradient.as_slice_mut::<T>()?.chunks_mut(ROWS * self.width))
            .zip(normalized.as_slice::<T>()?.chunks(ROWS * self.width))
            .zip(scales.as_slice::<T>()?.chunks(ROWS))
            .zip(partial_sums.as_slice_mut::<T>()?.chunks_mut(2 * self.width));
        context.threads.for_each(blocks, |(((gradient, normalized), scales), sums)| {
            vectorize(
                #[inline(always)]
                || differentiate(weights[0], normalized, scales, gradient, sums),
            );
        });
        stash.push_exact(partial_sums);
        Ok(vec![gradient])
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &[self.width; 2])?;
        gradients.iter_mut().for_each(|gradient| gradient.fill(T::zero()));
        for (index, sums) in stash.pop()?.as_slice::<T>()?.chunks(self.width).enumerate() {
            if !gradients[index % 2].is_empty() {
                kernels::add(gradients[index % 2], sums);
            }
        }
        Ok(())
    }
}

/// Writes `outputs`, and leaves the normalised rows in `inputs` and 1 ÷ deviation in `scales`.
///
/// Each stage passes over all the rows, so that one row's sum does not hold up the next row.
#[inline(always)]
fn normalize<T: Real>(
    weight: &[T],
    bias: &[T],
    epsilon: T,
    inputs: &mut [T],
    outputs: &mut [T],
    scales: &mut [T],
) {
    let (width, per_element) = (weight.len(), T::of(1.0 / weight.len() as f64));
    for (row, mean) in inputs.chunks_exact(width).zip(&mut *scales) {
        *mean = sum(row) * per_element;
    }
    for (row, statistic) in inputs.chunks_exact_mut(width).zip(&mut *scales) {
        let mean = *statistic;
        for value in &mut *row {
            *value -= mean;
        }
        *statistic = dot(row, row).mul_add(per_element, epsilon).sqrt().recip();
    }
    let rows = inputs.chunks_exact_mut(width).zip(outputs.chunks_exact_mut(width));
    for ((input, output), &scale) in rows.zip(&*scales) {
        for (((input, output), weight), bias) in input.iter_mut().zip(output).zip(weight).zip(bias)
        {
            *input *= scale;
            *output = input.mul_add(*weight, *bias);
        }
    }
}

/// Turns `gradients` into those of the inputs, and adds the weight's and the bias's to `sums`.
#[inline(always)]
fn differentiate<T: Real>(
    weight: &[T],
    normalized: &[T],
    scales: &[T],
    gradients: &mut [T],
    sums: &mut [T],
) {
    let (width, per_element) = (weight.len(), T::of(1.0 / weight.len() as f64));
    let (weight_sums, bias_sums) = sums.split_at_mut(width);
    let rows = gradients.chunks_exact_mut(width).zip(normalized.chunks_exact(width));
    for ((gradient, normalized), &scale) in rows.zip(scales) {
        let columns = weight.iter().zip(weight_sums.iter_mut().zip(&mut *bias_sums));
        for ((gradient, normalized), (weight, (weight_sum, bias_sum))) in
            gradient.iter_mut().zip(normalized).zip(columns)
        {
            *weight_sum = gradient.mul_add(*normalized, *weight_sum);
            *bias_sum += *gradient;
            *gradient *= *weight;
        }
        let (mean, along) = (sum(gradient) * per_element, dot(gradient, normalized) * per_element);
        for (gradient, normalized) in gradient.iter_mut().zip(normalized) {
            *gradient = (*gradient - normalized.mul_add(along, mean)) * scale;
        }
    }
}
