pub(crate) mod blocks;
mod cached;

use dist_core::{Buffer, Context, Error, Layer, Mode, Real, Result, Stash, Tensor};
use ndarray::{ArrayView3, ArrayViewMut3, Axis, s};

use self::blocks::{Head, QUERIES, attend, differentiate};
pub(crate) use self::cached::CachedAttention;
use super::dropout::{Dropout, Mask};
use crate::arguments::{check_gradient, extents, only};
use crate::matmul::Start;

const NAME: &str = "CausalAttention";

/// Multi-head scaled dot-product attention in which each position sees itself and those before.
///
/// It takes queries, keys and values side by side, `[samples, length, 3 × width]`, and gives
/// `[samples, length, width]`. The projections are [`Linear`](crate::Linear) layers around it.
#[derive(Clone, Copy, Debug)]
pub struct CausalAttention {
    heads: usize,
    dropout: Option<Dropout>,
    /// The number of the first head in the whole model, whose heads may be split among ranks.
    first_head: usize,
}

impl CausalAttention {
    /// Creates causal attention with `heads` heads and no dropout. The forward pass fails unless
    /// `heads` divides the width.
    pub fn new(heads: usize) -> Self {
        Self { heads, dropout: None, first_head: 0 }
    }

    /// Applies `dropout` to the attention probabilities while training.
    pub fn with_dropout(self, dropout: Dropout) -> Self {
        Self { dropout: Some(dropout), ..self }
    }

    /// The same as one of several equal layers that share out the heads, so that each head's
    /// dropout is what it would be in a single layer.
    pub(crate) fn on_rank(self, rank: usize) -> Self {
        Self { first_head: rank * self.heads, ..self }
    }

    /// The mask of each sample and head, in the order of [`by_head`].
    fn masks<T: Real>(self, context: Context<'_>) -> impl Iterator<Item = Option<Mask<T>>> {
        let dropout = self.dropout.filter(|_| context.mode == Mode::Train);
        (0..).map(move |task: usize| {
            let (sample, head) = (task / self.heads, task % self.heads);
            Some(
                dropout?
                    .mask(&context)
                    .at(context.first_sample + sample)
                    .at(self.first_head + head),
            )
        })
    }

    /// The input's shape as `[samples, length, 3, heads, head width]`.
    fn split_shape(&self, input: &Tensor) -> Result<[usize; 5]> {
        let [samples, length, fused] = extents(NAME, input, ["samples", "length", "3 × width"])?;
        if !fused.is_multiple_of(self.heads.saturating_mul(3)) {
            let expected = format_args!("a multiple of 3 × {} heads", self.heads);
            return Err(Error::mismatch(format_args!("{NAME}: last axis"), expected, fused));
        }
        Ok([samples, length, 3, self.heads, fused / 3 / self.heads])
    }
}

impl<T: Real> Layer<T> for CausalAttention {
    fn forward(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let input = only(NAME, inputs)?;
        let shape @ [samples, length, _, heads, width] = self.split_shape(&input)?;
        let mut output = Tensor::scratch::<T>(context.buffers, &[samples, length, heads * width])?;
        let tasks = by_head(&input, shape)?
            .zip(by_head_mut(&mut output, [samples, length, 1, heads, width])?)
            .zip(self.masks(*context));
        try_for_each(context, length, tasks, |((input, output), mask), scratch| {
            attend::<T>(Head::of_fused(input), output.remove_axis(Axis(1)), mask, scratch);
        })?;
        stash.push(input);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (gradient, input) = (only(NAME, output_gradients)?, stash.pop()?);
        let shape @ [samples, length, _, heads, width] = self.split_shape(&input)?;
        check_gradient(NAME, &gradient, &[samples, length, heads * width])?;
        let mut result = Tensor::scratch::<T>(context.buffers, input.shape())?;
        let tasks = by_head(&input, shape)?
            .zip(by_head(&gradient, [samples, length, 1, heads, width])?)
            .zip(by_head_mut(&mut result, shape)?)
            .zip(self.masks(*context));
        try_for_each(context, length, tasks, |(((input, gradient), result), mask), scratch| {
            let results = result.multi_slice_move((s![.., 0, ..], s![.., 1, ..], s![.., 2, ..]));
            let head = Head::of_fused(input);
            let gradient = gradient.remove_axis(Axis(1));
            differentiate::<T>(head, gradient, results.into(), Start::Zero, mask, scratch);
        })?;
        Ok(vec![result])
    }
}

/// One `[length, parts, head width]` view per sample and head.
fn by_head<T: Real>(
    tensor: &Tensor,
    shape: [usize; 5],
) -> Result<impl Iterator<Item = ArrayView3<'_, T>>> {
    let view = tensor.view()?.into_shape_with_order(shape).map_err(Error::external)?;
    Ok(view.into_outer_iter().flat_map(|sample| sample.into_axis_iter(Axis(2))))
}

fn by_head_mut<T: Real>(
    tensor: &mut Tensor,
    shape: [usize; 5],
) -> Result<impl Iterator<Item = ArrayViewMut3<'_, T>>> {
    let view = tensor.view_mut()?.into_shape_with_order(shape).map_err(Error::external)?;
    Ok(view.into_outer_iter_mut().flat_map(|sample| sample.into_axis_iter_mut(Axis(2))))
}

/// Runs each task with scratch for two `[length, QUERIES]` blocks.
pub(crate) fn try_for_each<T: Real, I: Send>(
    context: &Context<'_>,
    length: usize,
    tasks: impl Iterator<Item = I>,
    work: impl Fn(I, &mut [T]) + Sync,
) -> Result<()> {
    context.threads.try_for_each(tasks, |task| {
        let mut scratch: Buffer<T> = context.buffers.take(2 * length * QUERIES)?;
        work(task, &mut scratch);
        Ok(())
    })
}
