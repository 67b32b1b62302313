//! The choice of SIMD instructions at run time.

/// Compiles `kernel` once per instruction set, and runs the best one that this processor has.
///
/// Only inlined code benefits: mark the closure, and what it calls, `#[inline(always)]`.
///
/// ```
/// let mut values = [1.0f32; 100];
/// dist_core::kernels::vectorize(
///     #[inline(always)]
///     || values.iter_mut().for_each(|value| *value = value.mul_add(2.0, 1.0)),
/// );
/// assert_eq!(values, [3.0; 100]);
/// ```
#[inline]
pub fn vectorize<R>(kernel: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(kernel)
}
