//! What the kernels share. It becomes vector instructions when it is inlined into `vectorize`.

use dist_core::math::{dot, exp, larger, maximum, sum};

/// About how many elements are worth handing to another thread.
const TASK: usize = 1 << 14;

/// The elements of one task, in whole rows of this `width`.
pub(super) fn task_len(width: usize) -> usize {
    TASK.div_ceil(width) * width
}

/// Replaces each value with e^(value − shift), where the shift keeps them all at most 1. Returns
/// the shift and their sum, which is 0 if every value was −∞.
#[inline(always)]
pub(super) fn exponentiate(row: &mut [f32]) -> (f32, f32) {
    let shift = larger(f32::MIN, maximum(row));
    for value in row.iter_mut() {
        *value = exp(*value - shift);
    }
    (shift, sum(row))
}

/// A row that is all −∞ becomes zeros.
#[inline(always)]
pub(super) fn softmax(row: &mut [f32]) {
    let (_, total) = exponentiate(row);
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    for value in row {
        *value *= factor;
    }
}

/// Turns the `gradient` of a softmax's result into that of its input, times `factor`.
#[inline(always)]
pub(super) fn softmax_backward(probabilities: &[f32], gradient: &mut [f32], factor: f32) {
    let mean = dot(probabilities, gradient);
    for (gradient, probability) in gradient.iter_mut().zip(probabilities) {
        *gradient = factor * probability * (*gradient - mean);
    }
}
