//! Conversions between `f32` and the 16-bit floats, bit for bit those of the `half` crate.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vectorize;

pub(crate) fn widen_f16(from: &[f16], to: &mut [f32]) {
    from.convert_to_f32_slice(to);
}

pub(crate) fn narrow_f16(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
}

// `half` converts bf16 with branches, which do not vectorise; these use selects.

pub(crate) fn widen_bf16(from: &[bf16], to: &mut [f32]) {
    assert_eq!(from.len(), to.len(), "widen: the slices differ in length");
    vectorize(
        #[inline(always)]
        || {
            for (to, from) in to.iter_mut().zip(from) {
                let bits = u32::from(from.to_bits()) << 16;
                let quiet = if bits & 0x7fff_ffff > 0x7f80_0000 { 0x0040_0000 } else { 0 };
                *to = f32::from_bits(bits | quiet);
            }
        },
    );
}

pub(crate) fn narrow_bf16(from: &[f32], to: &mut [bf16]) {
    assert_eq!(from.len(), to.len(), "narrow: the slices differ in length");
    vectorize(
        #[inline(always)]
        || {
            for (to, from) in to.iter_mut().zip(from) {
                let bits = from.to_bits();
                let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
                let bits = if from.is_nan() { bits | 0x0040_0000 } else { rounded };
                *to = bf16::from_bits((bits >> 16) as u16);
            }
        },
    );
}
