//! Softmax and SiLU, which take one tensor and have no weights.

use candle_core::Result;
use dist_core::kernels::vectorize;
use dist_core::math::exp;
use rayon::prelude::*;

use super::math::{softmax, softmax_backward, task_len};
use super::operation::{Backward, Gradients, Kernel};

/// Calls `work` on each row of `target`, with the same row of `source`.
#[inline(always)]
fn for_rows(
    width: usize,
    source: &[f32],
    target: &mut [f32],
    work: impl Fn(&[f32], &mut [f32]) + Sync,
) {
    let task = task_len(width);
    source.par_chunks(task).zip(target.par_chunks_mut(task)).for_each(|(source, target)| {
        vectorize(
            #[inline(always)]
            || {
                for (source, target) in source.chunks(width).zip(target.chunks_mut(width)) {
                    work(source, target);
                }
            },
        );
    });
}

/// Takes `[rows, width]`.
pub(crate) struct Softmax {
    pub(crate) width: usize,
}

impl Kernel for Softmax {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        for_rows(
            self.width,
            inputs[0],
            output,
            #[inline(always)]
            |row, output| {
                output.copy_from_slice(row);
                softmax(output);
            },
        );
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let mut result = pass.gradient.to_vec();
        for_rows(
            self.width,
            pass.output,
            &mut result,
            #[inline(always)]
            |probabilities, gradient| softmax_backward(probabilities, gradient, 1.0),
        );
        Ok(vec![Some(result)])
    }
}

pub(crate) struct Silu;

/// SiLU's elements are independent, so its rows may be of any length.
const RUN: usize = 1024;

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

impl Kernel for Silu {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        for_rows(
            RUN,
            inputs[0],
            output,
            #[inline(always)]
            |run, output| {
                for (output, &x) in output.iter_mut().zip(run) {
                    *output = x * sigmoid(x);
                }
            },
        );
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let mut result = pass.gradient.to_vec();
        for_rows(
            RUN,
            pass.inputs[0],
            &mut result,
            #[inline(always)]
            |run, gradient| {
                for (gradient, &x) in gradient.iter_mut().zip(run) {
                    let gate = sigmoid(x);
                    *gradient *= gate * (1.0 + x * (1.0 - gate));
                }
            },
        );
        Ok(vec![Some(result)])
    }
}
