//! Root-mean-square normalisation, as a part of other layers.

use std::borrow::Cow;

use dist_core::kernels::vectorize;
use dist_core::math::{dot, sum_rows};
use dist_core::{Context, Init, ParameterSpec, Real, Result, Tensor, Weights};

use crate::arguments::{check_gradient_slices, check_weights, widened};

/// Rows per task, and per partial sum of the gain's gradient.
pub(super) const ROWS: usize = 64;

/// Divides each row by its root mean square, and multiplies it by the gain `NAME.weight`.
#[derive(Clone, Debug)]
pub(crate) struct RmsNorm {
    pub(crate) name: String,
    pub(crate) width: usize,
    pub(crate) epsilon: f64,
}

/// A norm with its gain, for the length of a pass.
pub(super) struct Norm<'a, T: Real> {
    gain: Cow<'a, [T]>,
    epsilon: T,
}

impl RmsNorm {
    pub(super) fn parameter(&self) -> ParameterSpec {
        ParameterSpec::new(format!("{}.weight", self.name), &[self.width], Init::Constant(1.0))
    }

    pub(super) fn with<'a, T: Real>(&self, gain: Weights<'a, T>) -> Result<Norm<'a, T>> {
        check_weights(&self.name, &[gain], &[self.width])?;
        Ok(Norm { gain: widened(gain)?, epsilon: T::of(self.epsilon) })
    }

    /// Adds up partial sums of the gain's gradient, unless the gain is frozen.
    pub(super) fn write_gradient<T: Real>(
        &self,
        partial_sums: &Tensor,
        gradient: &mut [T],
    ) -> Result<()> {
        check_gradient_slices(&self.name, &[&mut *gradient], &[self.width])?;
        sum_rows(gradient, partial_sums.as_slice::<T>()?.chunks_exact(self.width));
        Ok(())
    }
}

impl<T: Real> Norm<'_, T> {
    pub(super) fn forward(&self, context: &Context<'_>, input: &Tensor) -> Result<Tensor> {
        let width = self.gain.len();
        let mut output = input.duplicate(context.buffers)?;
        context.threads.for_each(output.as_slice_mut::<T>()?.chunks_mut(ROWS * width), |rows| {
            vectorize(
                #[inline(always)]
                || {
                    for row in rows.chunks_exact_mut(width) {
                        self.normalize(row);
                    }
                },
            );
        });
        Ok(output)
    }

    /// Turns `gradient` into that of the input, and returns partial sums of the gain's.
    pub(super) fn backward(
        &self,
        context: &Context<'_>,
        input: &Tensor,
        gradient: &mut Tensor,
    ) -> Result<Tensor> {
        let width = self.gain.len();
        let shape = [input.len().div_ceil(ROWS * width), width];
        let mut partial_sums = Tensor::zeros::<T>(context.buffers, &shape)?;
        let blocks = (input.as_slice::<T>()?.chunks(ROWS * width))
            .zip(gradient.as_slice_mut::<T>()?.chunks_mut(ROWS * width))
            .zip(partial_sums.as_slice_mut::<T>()?.chunks_mut(width));
        context.threads.for_each(blocks, |((inputs, gradients), sums)| {
            let rows = inputs.chunks_exact(width).zip(gradients.chunks_exact_mut(width));
            vectorize(
                #[inline(always)]
                || {
                    for (input, gradient) in rows {
                        self.differentiate(input, gradient, sums);
                    }
                },
            );
        });
        Ok(partial_sums)
    }

    #[inline(always)]
    fn scale(&self, row: &[T]) -> T {
        dot(row, row).mul_add(T::of(1.0 / row.len() as f64), self.epsilon).sqrt().recip()
    }

    #[inline(always)]
    pub(super) fn normalize(&self, row: &mut [T]) {
        let scale = self.scale(row);
        for (value, gain) in row.iter_mut().zip(&*self.gain) {
            *value = *value * scale * *gain;
        }
    }

    /// Turns one row's `gradient` into that of its `input`, and adds the gain's to `sums`.
    #[inline(always)]
    pub(super) fn differentiate(&self, input: &[T], gradient: &mut [T], sums: &mut [T]) {
        let scale = self.scale(input);
        for ((gradient, input), (gain, sum)) in
            gradient.iter_mut().zip(input).zip(self.gain.iter().zip(sums))
        {
            *sum = gradient.mul_add(*input * scale, *sum);
            *gradient *= *gain;
        }
        let along = dot(gradient, input) * scale * T::of(1.0 / input.len() as f64);
        for (gradient, input) in gradient.iter_mut().zip(input) {
            *gradient = (*gradient - *input * scale * along) * scale;
        }
    }
}
