//! Tiles on AVX-512 BF16, whose one instruction does two multiply-adds of each chain.

use std::arch::x86_64::{__cpuid, __m512, __m512bh, _mm512_dpbf16_ps};
use std::mem::transmute_copy;
use std::sync::LazyLock;

use bytemuck::Zeroable;
use dist_core::DType;
use pulp::x86::V4;
use pulp::{Arch, Simd, WithSimd};

use super::blocked::Product;
use super::tile::Vectors;

/// Two steps of a chain as bf16, of which the earlier is the upper half. In a start or a result the
/// same four bytes are an `f32`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Pair(f32);

// SAFETY: it is an `f32`.
unsafe impl Zeroable for Pair {}

/// Whether to multiply pairs on `set`. The instruction has been timed only on AMD's processors.
pub(super) fn are_used_on(set: Arch) -> bool {
    static IS_FIT: LazyLock<bool> = LazyLock::new(|| {
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        // SAFETY: the processor has the feature.
        is_amd && is_x86_feature_detected!("avx512bf16") && unsafe { rounds_as_a_chain() }
    });
    matches!(set, Arch::V4(_)) && *IS_FIT
}

/// The manuals define the instruction as two fused multiply-adds, the upper halves first. A
/// processor that added in another order, or rounded only once, would change a run's bits.
#[target_feature(enable = "avx512f,avx512bf16")]
fn rounds_as_a_chain() -> bool {
    const LARGE: f32 = 16_777_216.0;
    let pair = |first: f32, second: f32| [first.to_bits() | second.to_bits() >> 16; 16];
    let starts: [f32; 16] = std::array::from_fn(|lane| LARGE + 2.0 * lane as f32);
    // SAFETY: each side is 64 bytes of plain numbers.
    let [a, b] = [pair(1.0, -LARGE), pair(1.0, 1.0)].map(|it| unsafe { transmute_copy(&it) });
    let sums: [f32; 16] = bytemuck::cast(_mm512_dpbf16_ps(bytemuck::cast(starts), a, b));
    sums == starts.map(|start| start + 1.0 - LARGE)
}

/// Not generic, so that the kernels are compiled in this crate only.
pub(super) fn run(product: Product<'_, Pair>, set: Arch) {
    product.run(set);
}

impl Vectors for Pair {
    const SUMS: DType = DType::F32;

    type Vector<S: Simd> = S::f32s;

    #[inline(always)]
    fn dispatch(set: Arch, kernel: impl WithSimd<Output = ()>) {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn with_bf16(simd: V4, kernel: impl WithSimd<Output = ()>) {
            kernel.with_simd(simd);
        }
        match set {
            // SAFETY: `simd` shows that the processor has AVX-512, and the guard that it has BF16.
            Arch::V4(simd) if are_used_on(set) => unsafe { with_bf16(simd, kernel) },
            _ => unreachable!("pairs are made only where they are used"),
        }
    }

    #[inline(always)]
    fn splat<S: Simd>(simd: S, value: Self) -> S::f32s {
        simd.splat_f32s(value.0)
    }

    #[inline(always)]
    fn fused<S: Simd>(_: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        assert!(size_of::<S::f32s>() == size_of::<__m512>());
        // SAFETY: all are 64 bytes of plain numbers, and tiles run only through `dispatch` above.
        unsafe {
            let a: __m512bh = transmute_copy(&a);
            let b: __m512bh = transmute_copy(&b);
            transmute_copy(&_mm512_dpbf16_ps(transmute_copy(&sum), a, b))
        }
    }
}
