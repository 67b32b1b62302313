//! Conversions between `f32` and the 16-bit floats, bit for bit those of the `half` crate.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::prefetch::{Prefetch, prefetch};
use crate::simd::vectorize;

/// Values converted at a time: a cache line of 16-bit ones.
const RUN: usize = 32;

pub(super) fn widen_f16(from: &[f16], to: &mut [f32]) {
    assert_eq!(from.len(), to.len(), "widen: the slices differ in length");
    #[cfg(target_arch = "x86_64")]
    if f16c::is_chosen() {
        // SAFETY: the processor has F16C, and so the AVX that it implies.
        return unsafe { f16c::widen(from, to) };
    }
    from.convert_to_f32_slice(to);
}

pub(super) fn narrow_f16(from: &[f32], to: &mut [f16]) {
    assert_eq!(from.len(), to.len(), "narrow: the slices differ in length");
    #[cfg(target_arch = "x86_64")]
    if f16c::is_chosen() {
        // SAFETY: the processor has F16C, and so the AVX that it implies.
        return unsafe { f16c::narrow(from, to) };
    }
    to.convert_from_f32_slice(from);
}

/// `half` uses the same instructions, but through a call for every eight values.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;
    use half::slice::HalfFloatSliceExt;
    use pulp::Arch;

    use super::convert_runs;
    use crate::simd::instruction_set;

    pub(super) fn is_chosen() -> bool {
        !matches!(instruction_set(), Arch::Scalar) && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "f16c")]
    pub(super) fn widen(from: &[f16], to: &mut [f32]) {
        let (from, to) = convert_runs(from, to, |from, to| {
            for (to, from) in to.as_chunks_mut::<8>().0.iter_mut().zip(from.as_chunks::<8>().0) {
                *to = cast(_mm256_cvtph_ps(cast(*from)));
            }
        });
        from.convert_to_f32_slice(to);
    }

    #[target_feature(enable = "f16c")]
    pub(super) fn narrow(from: &[f32], to: &mut [f16]) {
        let (from, to) = convert_runs(from, to, |from, to| {
            for (to, from) in to.as_chunks_mut::<8>().0.iter_mut().zip(from.as_chunks::<8>().0) {
                *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*from)));
            }
        });
        to.convert_from_f32_slice(from);
    }
}

// `half` converts bf16 with branches, which do not vectorise; these use selects.

pub(super) fn widen_bf16(from: &[bf16], to: &mut [f32]) {
    assert_eq!(from.len(), to.len(), "widen: the slices differ in length");
    convert_each(from, to, |value| {
        let bits = value.to_bits();
        let quiet = if bits & 0x7fff > 0x7f80 { 0x0040 } else { 0 };
        f32::from_bits(u32::from(bits | quiet) << 16)
    });
}

pub(super) fn narrow_bf16(from: &[f32], to: &mut [bf16]) {
    assert_eq!(from.len(), to.len(), "narrow: the slices differ in length");
    convert_each(from, to, |value| {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        let bits = if value.is_nan() { bits | 0x0040_0000 } else { rounded };
        bf16::from_bits((bits >> 16) as u16)
    });
}

#[inline(always)]
fn convert_each<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    vectorize(
        #[inline(always)]
        move || {
            let (from, to) = convert_runs(
                from,
                to,
                #[inline(always)]
                |from, to| {
                    // A local copy cannot overlap `to`, which lets the loop vectorise.
                    let from = *from;
                    to.iter_mut().zip(&from).for_each(|(to, from)| *to = convert(*from));
                },
            );
            to.iter_mut().zip(from).for_each(|(to, from)| *to = convert(*from));
        },
    );
}

/// Converts the whole runs of two slices of one length, and returns what is left of each.
#[inline(always)]
fn convert_runs<'a, A, B>(
    from: &'a [A],
    to: &'a mut [B],
    convert: impl Fn(&[A; RUN], &mut [B; RUN]),
) -> (&'a [A], &'a mut [B]) {
    let ((from, from_tail), (to, to_tail)) = (from.as_chunks(), to.as_chunks_mut());
    for (from, to) in from.iter().zip(to) {
        prefetch_ahead(from);
        prefetch_ahead(to);
        convert(from, to);
    }
    (from_tail, to_tail)
}

/// Asks for the memory half a page past `run`: the processor's own prefetcher stops at each page.
#[inline(always)]
fn prefetch_ahead<T>(run: &[T; RUN]) {
    for line in 0..size_of_val(run) / 64 {
        prefetch(run.as_ptr().wrapping_byte_add(2048 + 64 * line), Prefetch::Soon);
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use crate::Float;

    /// Every 16-bit pattern, and every rounding boundary between two of them, in body and tail.
    fn matches_the_scalar_conversions<H: Float<Wide = f32>>() {
        let bits = |values: &[H]| bytemuck::cast_slice::<H, u16>(values).to_vec();
        let patterns: Vec<u16> = (0..=u16::MAX).chain(1..4).collect();
        let narrow: &[H] = bytemuck::cast_slice(&patterns);
        let mut wide = vec![0.0; narrow.len()];
        H::widen(narrow, &mut wide);
        assert!(narrow.iter().zip(&wide).all(|(h, w)| h.to_wide().to_bits() == w.to_bits()));
        for offset in [0, 1, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000, 0x8001] {
            let nudge = |value: &f32| f32::from_bits(value.to_bits().wrapping_add(offset));
            let nudged: Vec<f32> = wide.iter().map(nudge).collect();
            let expected: Vec<H> = nudged.iter().copied().map(H::from_wide).collect();
            let mut actual = vec![H::default(); nudged.len()];
            H::narrow(&nudged, &mut actual);
            assert!(bits(&actual) == bits(&expected));
        }
    }

    #[test]
    fn slices_convert_as_single_values_do() {
        matches_the_scalar_conversions::<f16>();
        matches_the_scalar_conversions::<bf16>();
    }
}
