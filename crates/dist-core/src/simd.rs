//! The choice of SIMD instructions at run time.

use std::sync::LazyLock;

use pulp::Arch;

use crate::{Error, Result};

const VARIABLE: &str = "DISTKIT_SIMD";

/// The error is the value of [`VARIABLE`], if that names none of this processor's sets.
static CHOSEN: LazyLock<Result<Arch, String>> = LazyLock::new(|| {
    let name = std::env::var_os(VARIABLE).unwrap_or_default();
    if name.is_empty() {
        return Ok(Arch::new());
    }
    let named = instruction_sets().into_iter().find(|(it, _)| name.eq_ignore_ascii_case(it));
    named.map(|(_, set)| set).ok_or_else(|| name.to_string_lossy().into_owned())
});

/// The instruction sets that this processor has, from the slowest to the fastest, each under the
/// name that `DISTKIT_SIMD` takes: `portable`, `avx2`, `avx512` or `neon`.
pub fn instruction_sets() -> Vec<(&'static str, Arch)> {
    let mut sets = vec![("portable", Arch::Scalar)];
    #[cfg(target_arch = "x86_64")]
    sets.extend(pulp::x86::V3::try_new().map(|simd| ("avx2", Arch::V3(simd))));
    #[cfg(target_arch = "x86_64")]
    sets.extend(pulp::x86::V4::try_new().map(|simd| ("avx512", Arch::V4(simd))));
    #[cfg(target_arch = "aarch64")]
    sets.extend(pulp::aarch64::Neon::try_new().map(|simd| ("neon", Arch::Neon(simd))));
    sets
}

/// The instruction set that kernels run on: the one that the environment variable `DISTKIT_SIMD`
/// names, or else this processor's fastest. It changes a kernel's speed, and never its result.
///
/// A name that this processor lacks is reported by [`ThreadPool::new`](crate::ThreadPool::new).
#[inline]
pub fn instruction_set() -> Arch {
    *CHOSEN.as_ref().unwrap_or(&Arch::Scalar)
}

pub(crate) fn check_choice() -> Result<()> {
    let Err(name) = &*CHOSEN else { return Ok(()) };
    let names = Vec::from_iter(instruction_sets().into_iter().map(|(name, _)| name)).join(", ");
    Err(Error::mismatch(VARIABLE, format_args!("one of this processor's sets ({names})"), name))
}

/// Compiles `kernel` once for each instruction set, and runs it on the [`instruction_set`].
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
    instruction_set().dispatch(kernel)
}
