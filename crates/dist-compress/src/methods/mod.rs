//! The encoder and decoder of each built-in method. None is given an empty tensor.

pub(crate) mod cast;
pub(crate) mod low_rank;
mod packing;
pub(crate) mod quantize;
pub(crate) mod random_k;
pub(crate) mod top_k;

use dist_core::kernels::{Prefetch, prefetch};
use dist_core::{Element, Float};

/// `values` in their wide type: themselves if they are wide, or else a copy in `scratch`.
#[inline(always)]
fn widened<'a, T: Float>(values: &'a [T], scratch: &'a mut [T::Wide]) -> &'a [T::Wide] {
    if T::DTYPE == T::Wide::DTYPE {
        return bytemuck::cast_slice(values);
    }
    let scratch = &mut scratch[..values.len()];
    T::widen(values, scratch);
    scratch
}

/// Where to compute `values` in their wide type, before [`narrow_back`]: in place if they are wide.
#[inline(always)]
fn wide_room<'a, T: Float>(values: &'a mut [T], scratch: &'a mut [T::Wide]) -> &'a mut [T::Wide] {
    match T::DTYPE == T::Wide::DTYPE {
        true => bytemuck::cast_slice_mut(values),
        false => &mut scratch[..values.len()],
    }
}

/// Makes `values` hold what was written to their [`wide_room`].
#[inline(always)]
fn narrow_back<T: Float>(values: &mut [T], scratch: &[T::Wide]) {
    if T::DTYPE != T::Wide::DTYPE {
        T::narrow(&scratch[..values.len()], values);
    }
}

/// Asks for as much memory as `values` take, two pages past them. The processor's own prefetcher
/// stops at each page, which costs a scan of a large tensor a third of its speed.
#[inline(always)]
fn prefetch_ahead<T>(values: &[T]) {
    for line in values.chunks(64 / size_of::<T>()) {
        prefetch(line.as_ptr().wrapping_byte_add(8192), Prefetch::Soon);
    }
}
