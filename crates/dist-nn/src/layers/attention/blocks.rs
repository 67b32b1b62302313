//! One head's causal attention, a block of queries at a time.
//!
//! Scores are held as `[keys, queries]`, so that each vector lane runs one query's softmax. Keys
//! after a block's last query are never touched. The backward pass computes the probabilities
//! again: keeping them would take memory quadratic in the length.

use std::hint::black_box;

use dist_core::Real;
use dist_core::kernels::vectorize;
use dist_core::math::{exp, larger, maximum};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, Axis, s};

use crate::arguments::{matrix, matrix_mut};
use crate::layers::dropout::Mask;
use crate::matmul::{Start, product};

pub(crate) const QUERIES: usize = 32;

/// One head's inputs, with a row per position.
#[derive(Clone, Copy)]
pub(crate) struct Head<'a, T> {
    /// Those of the last positions, which in a forward pass need not be all.
    pub(crate) queries: ArrayView2<'a, T>,
    pub(crate) keys: ArrayView2<'a, T>,
    pub(crate) values: ArrayView2<'a, T>,
    /// How many positions a query sees, its own included, if not all before it.
    pub(crate) window: Option<usize>,
}

impl<'a, T> Head<'a, T> {
    /// From `[length, 3, head width]`.
    pub(super) fn of_fused(input: ArrayView3<'a, T>) -> Self {
        let [queries, keys, values] = [0, 1, 2].map(|part| input.index_axis_move(Axis(1), part));
        Self { queries, keys, values, window: None }
    }

    /// The first key that the query at `position` sees.
    fn first_key(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// `scratch` has room for one `[keys, QUERIES]` block.
pub(crate) fn attend<T: Real>(
    head: Head<'_, T>,
    mut output: ArrayViewMut2<'_, T>,
    mask: Option<Mask<T>>,
    scratch: &mut [T],
) {
    let Head { queries, keys, values, window } = head;
    let earlier = keys.nrows() - queries.nrows();
    if queries.nrows() == 1 && mask.is_none() {
        let seen = s![head.first_key(earlier).., ..];
        return attend_once(queries, keys.slice(seen), values.slice(seen), output, scratch);
    }
    for first in (earlier..keys.nrows()).step_by(QUERIES) {
        let end = keys.nrows().min(first + QUERIES);
        let seen = head.first_key(first)..end;
        let asking = s![first - earlier..end - earlier, ..];
        let block = &mut scratch[..seen.len() * QUERIES];
        probabilities(queries.slice(asking), keys.slice(s![seen.clone(), ..]), window, block);
        drop_out(mask, first, block);
        let weights = matrix(block, QUERIES).slice_move(s![.., ..end - first]);
        product(weights.t(), values.slice(s![seen, ..]), output.slice_mut(asking), Start::Zero);
    }
}

/// [`attend`] for one query, as when text is written. It has the bits of that query's lane in a
/// block, and spares the other lanes' work.
fn attend_once<T: Real>(
    query: ArrayView2<'_, T>,
    keys: ArrayView2<'_, T>,
    values: ArrayView2<'_, T>,
    output: ArrayViewMut2<'_, T>,
    scratch: &mut [T],
) {
    let scores = &mut scratch[..keys.nrows()];
    product(query, keys.t(), matrix_mut(scores, keys.nrows()), Start::Zero);
    let scale = score_scale(keys);
    vectorize(
        #[inline(always)]
        || {
            scores.iter_mut().for_each(|score| *score *= scale);
            let largest = maximum(scores);
            scores.iter_mut().for_each(|score| *score = exp(*score - largest));
            let factor = scores.iter().fold(T::zero(), |total, &score| total + score).recip();
            scores.iter_mut().for_each(|score| *score *= factor);
        },
    );
    product(matrix(scores, keys.nrows()), values, output, Start::Zero);
}

fn drop_out<T: Real>(mask: Option<Mask<T>>, first_query: usize, block: &mut [T]) {
    if let Some(mask) = mask {
        mask.at(first_query).apply(block);
    }
}

/// Overwrites the queries' gradient in `results`. Those of the keys and the values begin from
/// `start`, which with a window must be [`Start::Keep`]. `scratch` has room for two blocks.
pub(crate) fn differentiate<T: Real>(
    head: Head<'_, T>,
    gradient: ArrayView2<'_, T>,
    results: [ArrayViewMut2<'_, T>; 3],
    mut start: Start<'_, T>,
    mask: Option<Mask<T>>,
    scratch: &mut [T],
) {
    let Head { queries, keys, values, window } = head;
    let [mut of_queries, mut of_keys, mut of_values] = results;
    // The last block sees every key, so going backwards it can be the one that overwrites.
    for first in (0..queries.nrows()).step_by(QUERIES).rev() {
        let end = queries.nrows().min(first + QUERIES);
        let asking = s![first..end, ..];
        let seen = s![head.first_key(first)..end, ..];
        let queries = queries.slice(asking);
        let gradient = gradient.slice(asking);
        let keys = keys.slice(seen);
        let len = keys.nrows() * QUERIES;
        let (weights, scores) = scratch[..2 * len].split_at_mut(len);
        probabilities(queries, keys, window, weights);
        against_queries(values.slice(seen), gradient, scores);
        drop_out(mask, first, scores);
        let scale = score_scale(keys);
        vectorize(
            #[inline(always)]
            || softmax_backward(weights.as_chunks().0, scores.as_chunks_mut().0, scale),
        );
        drop_out(mask, first, weights);
        let [weights, scores] =
            [weights, scores].map(|block| matrix(block, QUERIES).slice_move(s![.., ..end - first]));
        product(scores.t(), keys, of_queries.slice_mut(asking), Start::Zero);
        product(scores, queries, of_keys.slice_mut(seen), start);
        product(weights, gradient, of_values.slice_mut(seen), start);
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
fn probabilities<T: Real>(
    queries: ArrayView2<'_, T>,
    keys: ArrayView2<'_, T>,
    window: Option<usize>,
    block: &mut [T],
) {
    against_queries(keys, queries, block);
    let first_query = keys.nrows() - queries.nrows();
    if let Some(window) = window {
        // Only the block's first keys can be too old for some of its queries.
        for (key, row) in block.chunks_exact_mut(QUERIES).take(QUERIES).enumerate() {
            let first_too_late = key.saturating_add(window) - first_query;
            row[first_too_late.min(queries.nrows())..queries.nrows()].fill(T::neg_infinity());
        }
    }
    let scale = score_scale(keys);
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
        let (row, totals) = (whole(row), *whole(&mut totals));
        let values = *row;
        for lane in 0..QUERIES {
            row[lane] = values[lane] * totals[lane];
        }
    }
}

/// Keeps the compiler to vectors along a row. Left alone, it gathers and scatters across rows.
#[inline(always)]
fn whole<T>(row: &mut [T; QUERIES]) -> &mut [T; QUERIES] {
    black_box(row)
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
        let (weights, gradients) = (*weights, whole(gradients));
        for lane in 0..QUERIES {
            gradients[lane] = weights[lane] * (gradients[lane] - expected[lane]) * scale;
        }
    }
}
