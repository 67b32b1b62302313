//! Hints that ask for memory before it is needed.

/// What a [`prefetch`] prepares a cache line for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prefetch {
    /// The line will be read soon, so it goes to the first-level cache.
    Soon,
    /// The line will be read after other work, so it goes only to the second-level cache.
    Later,
    /// The line will be written soon, so it is taken from any other core that holds it.
    Write,
}

/// Asks the processor to fetch the cache line at `address`, which need not be valid. On processors
/// other than x86-64 and 64-bit Arm this does nothing.
#[inline(always)]
pub fn prefetch<T>(address: *const T, purpose: Prefetch) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and cannot fault, and a processor that lacks one skips it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match purpose {
            Prefetch::Soon => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Prefetch::Later => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            // The intrinsic would emit a plain prefetch, unless the whole build required this one.
            Prefetch::Write => std::arch::asm!(
                "prefetchw [{}]",
                in(reg) address,
                options(nostack, preserves_flags, readonly),
            ),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        macro_rules! hint {
            ($instruction:literal) => {
                std::arch::asm!($instruction, in(reg) address, options(nostack, preserves_flags, readonly))
            };
        }
        match purpose {
            Prefetch::Soon => hint!("prfm pldl1keep, [{}]"),
            Prefetch::Later => hint!("prfm pldl2keep, [{}]"),
            Prefetch::Write => hint!("prfm pstl1keep, [{}]"),
        }
    }
    let _ = (address, purpose);
}
