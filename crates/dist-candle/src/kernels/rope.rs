//! Rotary position embeddings. The backward pass is the rotation in the other direction.

use candle_core::Result;
use rayon::prelude::*;

use super::math::task_len;
use super::operation::{Backward, Gradients, Kernel};

/// Takes rows of one head at one position, and constant cosines and sines of the shape
/// `[batch or 1, positions, width ÷ 2]`.
pub(crate) struct Rope {
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) positions: usize,
    /// Whether the input is `[batch, heads, positions, width]`, or has the middle two exchanged.
    pub(crate) has_heads_first: bool,
    /// Whether neighbours turn together. Otherwise the two halves of a row do.
    pub(crate) is_interleaved: bool,
}

impl Rope {
    fn rotate(&self, input: &[f32], cos: &[f32], sin: &[f32], sign: f32, output: &mut [f32]) {
        let half = self.width / 2;
        let rows = output.par_chunks_mut(self.width).zip(input.par_chunks(self.width));
        let rows = rows.enumerate().with_min_len(task_len(self.width) / self.width);
        rows.for_each(|(row, (output, input))| {
            let sample = row / (self.heads * self.positions);
            let position = if self.has_heads_first { row } else { row / self.heads };
            // The remainder gives every sample the same angles if there are only one sample's.
            let start = (sample * self.positions + position % self.positions) * half % cos.len();
            let angles = cos[start..][..half].iter().zip(&sin[start..][..half]);
            for (pair, (cos, sin)) in angles.enumerate() {
                let first = if self.is_interleaved { 2 * pair } else { pair };
                let second = if self.is_interleaved { first + 1 } else { first + half };
                output[first] = input[first] * cos - input[second] * (sign * sin);
                output[second] = input[first] * (sign * sin) + input[second] * cos;
            }
        });
    }
}

impl Kernel for Rope {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        self.rotate(inputs[0], inputs[1], inputs[2], 1.0, output);
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let mut result = vec![0.0; pass.gradient.len()];
        self.rotate(pass.gradient, pass.inputs[1], pass.inputs[2], -1.0, &mut result);
        Ok(vec![Some(result), None, None])
    }
}
