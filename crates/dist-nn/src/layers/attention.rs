//! Causal attention, a block of queries at a time.
//!
//! Scores are held as `[keys, queries]`, so that each vector lane runs one query's softmax. Keys
//! after a block's last query are never touched. The backward pass computes the probabilities
//! again: keeping them would take memory quadratic in the length.

use dist_core::kernels::vectorize;
use dist_core::{Buffer, Context, Error, Layer, Real, Result, Stash, Tensor};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis, s};

use crate::arguments::{check_gradient, extents, matrix, matrix_mut, only};
use crate::math::{exp, larger};
use crate::matmul::{Start, product};

const NAME: &str = "CausalAttention";
const QUERIES: usize = 32;

/// Multi-head scaled dot-product attention in which each position sees itself and those before.
///
/// It takes queries, keys and values side by side, `[samples, length, 3 × width]`, and gives
/// `[samples, length, width]`. The projections are [`Linear`](crate::Linear) layers around it.
#[derive(Clone, Copy, Debug)]
pub struct CausalAttention {
    heads: usize,
}

impl CausalAttention {
    /// Attention with this many heads, which must divide the width.
    pub fn new(heads: usize) -> Self {
        Self { heads }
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
            .zip(by_head_mut(&mut output, [samples, length, 1, heads, width])?);
        try_for_each(context, length, tasks, |(input, output), scratch| {
            attend::<T>(input, output.remove_axis(Axis(1)), scratch);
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
            .zip(by_head_mut(&mut result, shape)?);
        try_for_each(context, length, tasks, |((input, gradient), result), scratch| {
            differentiate::<T>(input, gradient.remove_axis(Axis(1)), result, scratch);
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
fn try_for_each<T: Real, I: Send>(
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

fn attend<T: Real>(input: ArrayView3<'_, T>, mut output: ArrayViewMut2<'_, T>, scratch: &mut [T]) {
    let [queries, keys, values] = [0, 1, 2].map(|part| input.index_axis_move(Axis(1), part));
    for first in (0..queries.nrows()).step_by(QUERIES) {
        let end = queries.nrows().min(first + QUERIES);
        let block = &mut scratch[..end * QUERIES];
        probabilities(queries.slice(s![first..end, ..]), keys.slice(s![..end, ..]), block);
        let weights = matrix(block, QUERIES).slice_move(s![.., ..end - first]);
        let output = output.slice_mut(s![first..end, ..]);
        product(weights.t(), values.slice(s![..end, ..]), output, Start::Zero);
    }
}

fn differentiate<T: Real>(
    input: ArrayView3<'_, T>,
    gradient: ArrayView2<'_, T>,
    mut result: ArrayViewMut3<'_, T>,
    scratch: &mut [T],
) {
    let [queries, keys, values] = [0, 1, 2].map(|part| input.index_axis_move(Axis(1), part));
    // The last block sees every key, so going backwards it can be the one that overwrites.
    let mut start = Start::Zero;
    for first in (0..queries.nrows()).step_by(QUERIES).rev() {
        let end = queries.nrows().min(first + QUERIES);
        let (queries, gradient) =
            (queries.slice(s![first..end, ..]), gradient.slice(s![first..end, ..]));
        let (keys, values) = (keys.slice(s![..end, ..]), values.slice(s![..end, ..]));
        let (weights, scores) = scratch[..2 * end * QUERIES].split_at_mut(end * QUERIES);
        probabilities(queries, keys, weights);
        against_queries(values, gradient, scores);
        let scale = score_scale(keys);
        vectorize(
            #[inline(always)]
            || softmax_backward(weights.as_chunks().0, scores.as_chunks_mut().0, scale),
        );
        let [weights, scores] =
            [weights, scores].map(|block| matrix(block, QUERIES).slice_move(s![.., ..end - first]));
        product(scores.t(), keys, result.slice_mut(s![first..end, 0, ..]), Start::Zero);
        product(scores, queries, result.slice_mut(s![..end, 1, ..]), start);
        product(weights, gradient, result.slice_mut(s![..end, 2, ..]), start);
        start = Start::Keep;
    }
}

fn score_scale<T: Real>(keys: ArrayView2<'_, T>) -> T {
    T::of((keys.ncols() as f64).sqrt().recip())
}

/// Fills `block` with `per_key` × `per_query`ᵀ, and its spare lanes with zeros.
fn against_queries<T: Real>(
    per_key: ArrayView2<'_, T>,
    per_query: ArrayView2<'_, T>,
    block: &mut [T],
) {
    if per_query.nrows() < QUERIES {
        block.fill(T::zero());
    }
    let block = matrix_mut(block, QUERIES).slice_move(s![.., ..per_query.nrows()]);
    product(per_key, per_query.t(), block, Start::Zero);
}

/// Fills `block` with the attention that `queries`, the last of their sequence so far, pay to `keys`.
fn probabilities<T: Real>(queries: ArrayView2<'_, T>, keys: ArrayView2<'_, T>, block: &mut [T]) {
    against_queries(keys, queries, block);
    let (first_query, scale) = (keys.nrows() - queries.nrows(), score_scale(keys));
    vectorize(
        #[inline(always)]
        || softmax(block.as_chunks_mut().0, first_query, scale),
    );
}

#[inline(always)]
fn softmax<T: Real>(scores: &mut [[T; QUERIES]], first_query: usize, scale: T) {
    let mut largest = [T::neg_infinity(); QUERIES];
    for (key, row) in scores.iter_mut().enumerate() {
        let hidden = key.saturating_sub(first_query) as u32;
        for lane in 0..QUERIES {
            row[lane] = if (lane as u32) < hidden { T::neg_infinity() } else { row[lane] * scale };
            largest[lane] = larger(largest[lane], row[lane]);
        }
    }
    let mut totals = [T::zero(); QUERIES];
    for row in &mut *scores {
        for lane in 0..QUERIES {
            row[lane] = exp(row[lane] - largest[lane]);
            totals[lane] += row[lane];
        }
    }
    for total in &mut totals {
        *total = total.recip();
    }
    for row in scores {
        for lane in 0..QUERIES {
            row[lane] *= totals[lane];
        }
    }
}

/// Turns the gradients of the probabilities into those of the unscaled scores.
#[inline(always)]
fn softmax_backward<T: Real>(weights: &[[T; QUERIES]], gradients: &mut [[T; QUERIES]], scale: T) {
    let mut expected = [T::zero(); QUERIES];
    for (weights, gradients) in weights.iter().zip(&*gradients) {
        for lane in 0..QUERIES {
            expected[lane] = weights[lane].mul_add(gradients[lane], expected[lane]);
        }
    }
    for (weights, gradients) in weights.iter().zip(gradients) {
        let weights = *weights;
        for lane in 0..QUERIES {
            gradients[lane] = weights[lane] * (gradients[lane] - expected[lane]) * scale;
        }
    }
}
