//! A linear layer. Unlike candle's `matmul`, it computes no gradient for a constant weight, and
//! gives the gradient of a trained one in the weight's own order, with no transposed copy.

use candle_core::Result;
use dist_core::kernels::add;

use super::operation::{Backward, Gradients, Kernel};
use super::product::{matrix, threaded_product};

/// Takes the input `[rows, inputs]`, the weight `[outputs, inputs]`, and perhaps a bias.
pub(crate) struct Linear {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
}

impl Kernel for Linear {
    fn forward(&self, inputs: &[&[f32]], output: &mut [f32]) -> Result<()> {
        let weight = matrix(inputs[1], self.inputs)?;
        threaded_product(matrix(inputs[0], self.inputs)?, weight.t(), output)?;
        if let Some(bias) = inputs.get(2) {
            output.chunks_mut(self.outputs).for_each(|row| add(row, bias));
        }
        Ok(())
    }

    fn backward(&self, pass: &Backward<'_>) -> Result<Gradients> {
        let gradient = matrix(pass.gradient, self.outputs)?;
        let zeros = |(input, &wanted): (&&[f32], &bool)| wanted.then(|| vec![0.0; input.len()]);
        let mut results = Vec::from_iter(pass.inputs.iter().zip(pass.wanted).map(zeros));
        if let Some(of_input) = &mut results[0] {
            threaded_product(gradient, matrix(pass.inputs[1], self.inputs)?, of_input)?;
        }
        if let Some(of_weight) = &mut results[1] {
            threaded_product(gradient.t(), matrix(pass.inputs[0], self.inputs)?, of_weight)?;
        }
        if let Some(Some(of_bias)) = results.get_mut(2) {
            pass.gradient.chunks(self.outputs).for_each(|row| add(of_bias, row));
        }
        Ok(results)
    }
}
