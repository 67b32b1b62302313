//! Slice kernels that pick their SIMD instructions at run time.
//!
//! Each result depends on the values alone: not on alignment, vector width, or whether an element
//! falls in a loop's body or its tail. Kernels over two slices panic if the lengths differ, as
//! [`slice::copy_from_slice`] does.

use crate::Real;
pub use crate::prefetch::{Prefetch, prefetch};
pub use crate::simd::{instruction_set, instruction_sets, vectorize};

/// Lanes of a sum. Fixed, so that the order of additions is not the processor's choice.
const LANES: usize = 32;

/// Adds `term` to `sum` element by element. It panics if their lengths differ.
pub fn add<T: Real>(sum: &mut [T], term: &[T]) {
    assert_eq!(sum.len(), term.len(), "add: the slices differ in length");
    vectorize(
        #[inline(always)]
        || {
            for (sum, term) in sum.iter_mut().zip(term) {
                *sum += *term;
            }
        },
    );
}

/// Multiplies each of `values` by `factor`, in place.
pub fn scale<T: Real>(values: &mut [T], factor: T) {
    vectorize(
        #[inline(always)]
        move || {
            for value in values {
                *value *= factor;
            }
        },
    );
}

/// Returns the sum of the squares of `values`, accumulated in `f64`. For `f32` it is finite exactly
/// when every value is.
pub fn sum_squares<T: Real>(values: &[T]) -> f64 {
    vectorize(
        #[inline(always)]
        || {
            let mut lanes = [0.0; LANES];
            let (body, tail) = values.as_chunks::<LANES>();
            for chunk in body {
                for (lane, value) in lanes.iter_mut().zip(chunk) {
                    *lane += value.as_f64() * value.as_f64();
                }
            }
            // Without this, the compiler carries the scalar sums below back into the loop.
            let lanes = std::hint::black_box(lanes);
            lanes.into_iter().chain(tail.iter().map(|value| value.as_f64() * value.as_f64())).sum()
        },
    )
}
