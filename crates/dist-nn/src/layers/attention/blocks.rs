//! One head's causal attention, a block of queries at a time.
//!
//! Scores are held as `[keys, queries]`, so that each vector lane runs one query's softmax. Keys
//! after a block's last query are never touched. The backward pass computes the probabilities
//! again: keeping them would take memory quadratic in the length.

use std::hint::black_box;

use dist_core::Real;
use dist_core::kernels::vectorize;
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis, s};

use crate::arguments::{matrix, matrix_mut};
use crate::layers::dropout::Mask;
use crate::math::{exp, larger};
use crate::matmul::{Start, product};

pub(super) const QUERIES: usize = 32;

/// `output` is for the last positions of `input`, which need not be all.
pub(super) fn attend<T: Real>(
    input: ArrayView3<'_, T>,
    mut output: ArrayViewMut2<'_, T>,
    mask: Option<Mask<T>>,
    scratch: &mut [T],
) {
    let [queries, keys, values] = [0, 1, 2].map(|part| input.index_axis_move(Axis(1), part));
    let earlier = queries.nrows() - output.nrows();
    for first in (earlier..queries.nrows()).step_by(QUERIES) {
        let end = queries.nrows().min(first + QUERIES);
        let block = &mut scratch[..end * QUERIES];
        probabilities(queries.slice(s![first..end, ..]), keys.slice(s![..end, ..]), block);
        drop_out(mask, first, block);
        let weights = matrix(block, QUERIES).slice_move(s![.., ..end - first]);
        let output = output.slice_mut(s![first - earlier..end - earlier, ..]);
        product(weights.t(), values.slice(s![..end, ..]), output, Start::Zero);
    }
}

fn drop_out<T: Real>(mask: Option<Mask<T>>, first_query: usize, block: &mut [T]) {
    if let Some(mask) = mask {
        mask.at(first_query).apply(block);
    }
}

pub(super) fn differentiate<T: Real>(
    input: ArrayView3<'_, T>,
    gradient: ArrayView2<'_, T>,
    mut result: ArrayViewMut3<'_, T>,
    mask: Option<Mask<T>>,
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
        drop_out(mask, first, scores);
        let scale = score_scale(keys);
        vectorize(
            #[inline(always)]
            || softmax_backward(weights.as_chunks().0, scores.as_chunks_mut().0, scale),
        );
        drop_out(mask, first, weights);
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
