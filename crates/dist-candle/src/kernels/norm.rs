//! RMS norm and layer norm. The backward pass normalises each row again, so nothing is kept.

use candle_core::Result;
use dist_core::kernels::{add, vectorize};
use dist_core::math::{dot, sum};
use rayon::prelude::*;

use super::math::task_len;
use super::operation::{Backward, Gradients, Kernel};

/// Takes the input `[rows, width]`, the gain, and perhaps a bias.
pub(crate) struct Norm {
    pub(crate) width: usize,
    pub(crate) epsilon: f32,
    pub(crate) removes_mean: bool,
}

impl Norm {
    #[inline(always)]
    fn mean_to_remove(&self, row: &[f32]) -> f32 {
        if self.removes_mean { sum(row) / self.width as f32 } else { 0.0 }
    }

    /// Fills `normal` with the row before its gain, and returns the factor that made it so.
    #[inline(always)]
    fn normalize(&self, row: &[f32], normal: &mut [f32]) -> f32 {
        let mean = self.mean_to_remove(row);
        normal.iter_mut().zip(row).for_each(|(normal, value)| *normal = value - mean);
        let factor = (dot(normal, normal) / self.width as f32 + self.epsilon).sqrt().recip();
        normal.iter_mut().for_each(|normal| *normal *= factor);
        factor
    }

    /// Turns the `gradient` of some rows' outputs into that of the rows, and returns their part of
    /// the gain's gradient.
    #[inline(always)]
    fn differentiate(&self, rows: &[f32], gain: &[f32], gradient: &mut [f32]) -> Vec<f32> {
        let mut of_gain = vec![0.0; self.width];
        let mut normal = vec![0.0; self.width];
        for (row, gradient) in rows.chunks(self.width).zip(gradient.chunks_mut(self.width)) {
            let factor = self.normalize(row, &mut normal);
            for ((of_gain, gradient), normal) in of_gain.iter_mut().zip(&*gradient).zip(&normal) {
                *of_gain += gradient * normal;
            }
            gradient.iter_mut().zip(gain).for_each(|(gradient, gain)| *gradient *= gain);
            let mean = self.mean_to_remove(gradient);
            let along_row = dot(gradient, &normal) / self.width as f32;
            for (gradient, normal) in gradient.iter_mut().zip(&normal) {
                *gradient = factor * (*gradient - mean - normal * along_row);
            }
        }
        of_gain
    }
}

impl Kernel for Norm {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        let task = task_len(self.width);
        output.par_chunks_mut(task).zip(inputs[0].par_chunks(task)).for_each(|(output, rows)| {
            vectorize(
                #[inline(always)]
                || {
                    for (output, row) in output.chunks_mut(self.width).zip(rows.chunks(self.width))
                    {
                        self.normalize(row, output);
                        output.iter_mut().zip(inputs[1]).for_each(|(value, gain)| *value *= gain);
                        inputs.get(2).into_iter().for_each(|bias| add(output, bias));
                    }
                },
            );
        });
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let task = task_len(self.width);
        let mut of_input = pass.gradient.to_vec();
        let tasks = of_input.par_chunks_mut(task).zip(pass.inputs[0].par_chunks(task));
        let parts = tasks.map(|(gradient, rows)| {
            vectorize(
                #[inline(always)]
                || self.differentiate(rows, pass.inputs[1], gradient),
            )
        });
        let mut of_gain = vec![0.0; self.width];
        parts.collect::<Vec<_>>().iter().for_each(|part| add(&mut of_gain, part));
        let of_bias = pass.inputs.get(2).map(|_| {
            let mut total = vec![0.0; self.width];
            pass.gradient.chunks(self.width).for_each(|row| add(&mut total, row));
            total
        });
        Ok(vec![Some(of_input), Some(of_gain), of_bias])
    }
}
