//! Building blocks that become vector instructions when they are inlined into `vectorize`.

/// The running sums of a reduction. Their number is fixed, and so is the order of the additions.
const LANES: usize = 16;
/// About how many elements are worth handing to another thread.
const TASK: usize = 1 << 14;

/// The elements of one task, in whole rows of this `width`.
pub(super) fn task_len(width: usize) -> usize {
    TASK.div_ceil(width) * width
}

/// eˣ to about 10⁻⁷. It is 0 below −60, which keeps slow subnormal numbers out, and e⁶⁰ above 60.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LIMIT: f32 = 60.0;
    // A sum with this has no fraction, and holds the rounded term in its low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let clamped = x.clamp(-LIMIT, LIMIT);
    let rounded = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = clamped - power * LN_2[0] - power * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let two_to_power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -LIMIT { 0.0 } else { series * two_to_power }
}

#[inline(always)]
fn reduce(
    first: &[f32],
    second: &[f32],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (first_body, first_tail) = first.as_chunks::<LANES>();
    let (second_body, second_tail) = second.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (first, second) in first_body.iter().zip(second_body) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(first[lane], second[lane]));
        }
    }
    let tail = first_tail.iter().zip(second_tail).map(|(&first, &second)| term(first, second));
    // The barrier keeps the compiler from narrowing the loop above to suit this last fold.
    std::hint::black_box(lanes).into_iter().chain(tail).fold(start, combine)
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |value, _| value, |a, b| a + b)
}

#[inline(always)]
pub(super) fn dot(first: &[f32], second: &[f32]) -> f32 {
    reduce(first, second, 0.0, |a, b| a * b, |a, b| a + b)
}

/// Replaces each value with e^(value − shift), where the shift keeps them all at most 1. Returns
/// the shift and their sum, which is 0 if every value was −∞.
#[inline(always)]
pub(super) fn exponentiate(row: &mut [f32]) -> (f32, f32) {
    let shift = reduce(row, row, f32::MIN, |value, _| value, |a, b| if b > a { b } else { a });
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
