//! Loads that turn short runs of several lines of memory into vectors across those lines.

use pulp::{Arch, Scalar, Simd};

/// An instruction set that can transpose as it loads.
pub(super) trait Transpose: Simd {
    /// Reads four 32-bit words from each of as many lines as a vector has lanes. The lines lie
    /// `stride` bytes apart. Vector `i` of the result has word `i` of each line.
    ///
    /// # Safety
    /// Those words must be readable. They need not be aligned.
    unsafe fn load_transposed(self, first: *const u8, stride: isize) -> [Self::f32s; 4];
}

/// A kernel that is compiled once for each [`Transpose`].
pub(super) trait WithTranspose {
    fn with_transpose<S: Transpose>(self, simd: S);
}

/// Runs `kernel` on `set`. Memory limits these kernels, so AVX2 serves for AVX-512 too.
#[inline]
pub(super) fn dispatch(set: Arch, kernel: impl WithTranspose) {
    #[inline(always)]
    fn on<S: Transpose>(simd: S, kernel: impl WithTranspose) {
        simd.vectorize(
            #[inline(always)]
            move || kernel.with_transpose(simd),
        );
    }
    match set {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => on::<pulp::x86::V3>(*simd, kernel),
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) => on(simd, kernel),
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(simd) => on(simd, kernel),
        _ => on(Scalar::new(), kernel),
    }
}

impl Transpose for Scalar {
    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, _: isize) -> [f32; 4] {
        // SAFETY: the caller vouches for the one line.
        unsafe { first.cast::<[f32; 4]>().read_unaligned() }
    }
}

#[cfg(target_arch = "x86_64")]
impl Transpose for pulp::x86::V3 {
    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, stride: isize) -> [Self::f32s; 4] {
        use std::arch::x86_64::{
            _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
        };

        let line = |number: isize| first.wrapping_offset(number * stride).cast::<f32>();
        // SAFETY: `self` exists only on a processor with AVX, and the caller vouches for the lines.
        bytemuck::cast(unsafe {
            // Each half of a vector holds one 4 × 4 block, so no shuffle crosses the halves.
            let line0 = _mm256_loadu2_m128(line(4), line(0));
            let line1 = _mm256_loadu2_m128(line(5), line(1));
            let line2 = _mm256_loadu2_m128(line(6), line(2));
            let line3 = _mm256_loadu2_m128(line(7), line(3));
            let low01 = _mm256_unpacklo_ps(line0, line1);
            let high01 = _mm256_unpackhi_ps(line0, line1);
            let low23 = _mm256_unpacklo_ps(line2, line3);
            let high23 = _mm256_unpackhi_ps(line2, line3);
            [
                _mm256_shuffle_ps::<0x44>(low01, low23),
                _mm256_shuffle_ps::<0xee>(low01, low23),
                _mm256_shuffle_ps::<0x44>(high01, high23),
                _mm256_shuffle_ps::<0xee>(high01, high23),
            ]
        })
    }
}

#[cfg(target_arch = "aarch64")]
impl Transpose for pulp::aarch64::Neon {
    #[inline(always)]
    unsafe fn load_transposed(self, first: *const u8, stride: isize) -> [Self::f32s; 4] {
        use std::arch::aarch64::{float32x4_t, vzip1q_f32, vzip2q_f32};

        let line = |number: isize| first.wrapping_offset(number * stride).cast::<float32x4_t>();
        // SAFETY: `self` exists only on a processor with NEON, and the caller vouches for the lines.
        bytemuck::cast(unsafe {
            let line0 = line(0).read_unaligned();
            let line1 = line(1).read_unaligned();
            let line2 = line(2).read_unaligned();
            let line3 = line(3).read_unaligned();
            let low02 = vzip1q_f32(line0, line2);
            let high02 = vzip2q_f32(line0, line2);
            let low13 = vzip1q_f32(line1, line3);
            let high13 = vzip2q_f32(line1, line3);
            [
                vzip1q_f32(low02, low13),
                vzip2q_f32(low02, low13),
                vzip1q_f32(high02, high13),
                vzip2q_f32(high02, high13),
            ]
        })
    }
}
