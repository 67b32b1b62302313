use dist_core::{Context, Error, Layer, Real, Result, Stash, Tensor, element_count};

use crate::arguments::only;

/// A layer that reshapes `[samples, ..]` to `[samples, everything else]`, like PyTorch's
/// `nn.Flatten`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flatten;

impl<T: Real> Layer<T> for Flatten {
    fn forward(
        &self,
        _: &Context<'_>,
        _: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let input = only("Flatten", inputs)?;
        let Some((&samples, rest)) = input.shape().split_first() else {
            return Err(Error::mismatch("Flatten: shape", "[samples, ..]", "[]"));
        };
        let shape = [samples, element_count(rest)?];
        stash.push_value(input.shape().to_vec());
        Ok(vec![input.reshape(&shape)?])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let shape: Vec<usize> = stash.pop_value()?;
        if !context.needs_input_gradients {
            return Ok(Vec::new());
        }
        Ok(vec![only("Flatten", output_gradients)?.reshape(&shape)?])
    }
}
