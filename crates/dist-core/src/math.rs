//! Building blocks for kernels, which become vector instructions when they are inlined into
//! [`vectorize`]. Each gives the same bits on every processor.

use crate::kernels::vectorize;
use crate::{DType, Real};

/// Lanes of a reduction. Fixed, so that the order of operations is not the processor's choice.
const LANES: usize = 16;

/// Returns eˣ, for softmax and sigmoid. In `f32` it is within 2 ulp for |x| ≤ 60, 0 below and e⁶⁰
/// above: beside a term of 1 that loses nothing, and it keeps slow subnormal numbers out.
#[inline(always)]
pub fn exp<T: Real>(x: T) -> T {
    match T::DTYPE {
        DType::F32 => T::of(exp_f32(x.as_f64() as f32).into()),
        _ => T::of(libm::exp(x.as_f64())),
    }
}

#[inline(always)]
fn exp_f32(x: f32) -> f32 {
    const LIMIT: f32 = 60.0;
    // Adding 1.5 × 2²³ rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = std::f32::consts::LN_2;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let clamped = x.clamp(-LIMIT, LIMIT);
    let shifted = clamped.mul_add(std::f32::consts::LOG2_E, ROUND);
    let power = shifted - ROUND;
    let r = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, clamped));
    let mut series: f32 = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let two_to_power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -LIMIT { 0.0 } else { series * two_to_power }
}

/// Returns the larger value, or `a` if either is NaN.
#[inline(always)]
pub fn larger<T: Real>(a: T, b: T) -> T {
    if b > a { b } else { a }
}

/// Folds `term(a[i], b[i])` with `combine`, in lanes and then pairwise.
#[inline(always)]
fn reduce<T: Real>(
    a: &[T],
    b: &[T],
    identity: T,
    term: impl Fn(T, T) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let mut lanes = [identity; LANES];
    let ((a_body, a_tail), (b_body, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a_body.iter().zip(b_body) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    // Without this, the compiler carries the final fold's narrow vectors back into the loop.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    let mut total = lanes[0];
    for (&a, &b) in a_tail.iter().zip(b_tail) {
        total = combine(total, term(a, b));
    }
    total
}

/// Returns the sum of `values`, added in 16 lanes.
#[inline(always)]
pub fn sum<T: Real>(values: &[T]) -> T {
    reduce(values, values, T::zero(), |a, _| a, |a, b| a + b)
}

/// Returns the dot product of `a` and `b`, which must have one length, added in 16 lanes.
#[inline(always)]
pub fn dot<T: Real>(a: &[T], b: &[T]) -> T {
    reduce(a, b, T::zero(), |a, b| a * b, |a, b| a + b)
}

/// Returns the largest of `values` that is not NaN, or −∞ if there is none.
#[inline(always)]
pub fn maximum<T: Real>(values: &[T]) -> T {
    reduce(values, values, T::neg_infinity(), |a, _| a, larger)
}

/// Overwrites `sums` with the sum of `rows`, from first to last.
pub fn sum_rows<'a, T: Real>(sums: &mut [T], rows: impl Iterator<Item = &'a [T]>) {
    sums.fill(T::zero());
    vectorize(
        #[inline(always)]
        move || {
            for row in rows {
                for (sum, value) in sums.iter_mut().zip(row) {
                    *sum += *value;
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn fast_exp_is_within_two_ulp() {
        for step in -60_000..=60_000 {
            let x = step as f32 / 1000.0;
            let exact = f64::from(x).exp();
            let error = (f64::from(exp(x)) - exact).abs() / exact;
            assert!(error <= 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
    }

    #[test]
    fn fast_exp_keeps_nan_and_masks_minus_infinity() {
        assert!(exp(f32::NAN).is_nan());
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert_eq!(exp(0.0f32), 1.0);
    }
}
