//! Loops over memory that another core has just written.
//!
//! Reading such a line and then writing it takes two trips between the cores. Asking for it for
//! writing, well ahead, takes one, and keeps many trips under way at once.

use bytemuck::cast;
use dist_core::Real;
use dist_core::kernels::{Prefetch, prefetch, vectorize};

const LINE: usize = 64;
const AHEAD_BYTES: usize = 1 << 10;
const MEMORY_AHEAD_BYTES: usize = 8 << 10;

/// A hint, which may name any address.
#[inline(always)]
pub(crate) fn prefetch_for_writing(start: *const u8, len: usize) {
    for offset in (0..len).step_by(LINE) {
        prefetch(start.wrapping_add(offset), Prefetch::Write);
    }
}

#[inline(always)]
fn prefetch_ahead(line: &[u8; LINE]) {
    prefetch_for_writing(line.as_ptr().wrapping_add(AHEAD_BYTES), 1);
}

/// For a caller's buffer, which may be in no cache. The processor's own prefetcher stops at each page.
#[inline(always)]
fn prefetch_from_memory(line: &[u8; LINE]) {
    prefetch(line.as_ptr().wrapping_add(MEMORY_AHEAD_BYTES), Prefetch::Later);
}

/// Stores the sum of the two buffers in both, or with `MEAN` their mean. `N` values fill a line.
pub(super) fn add_both<T: Real, const N: usize, const MEAN: bool>(left: &mut [u8], right: &mut [u8])
where
    [T; N]: bytemuck::Pod,
{
    let ((left, left_tail), (right, right_tail)) = (left.as_chunks_mut(), right.as_chunks_mut());
    vectorize(
        #[inline(always)]
        || {
            for (left, right) in left.iter_mut().zip(right) {
                prefetch_ahead(left);
                prefetch_from_memory(left);
                prefetch_ahead(right);
                let sums = add_lines::<T, N, MEAN>(*left, *right);
                (*left, *right) = (sums, sums);
            }
        },
    );
    let mut lines = [[0; LINE]; 2];
    lines[0][..left_tail.len()].copy_from_slice(left_tail);
    lines[1][..left_tail.len()].copy_from_slice(right_tail);
    let sums = add_lines::<T, N, MEAN>(lines[0], lines[1]);
    left_tail.copy_from_slice(&sums[..left_tail.len()]);
    right_tail.copy_from_slice(left_tail);
}

#[inline(always)]
fn add_lines<T: Real, const N: usize, const MEAN: bool>(
    left: [u8; LINE],
    right: [u8; LINE],
) -> [u8; LINE]
where
    [T; N]: bytemuck::Pod,
{
    let (mut sums, terms): ([T; N], [T; N]) = (cast(left), cast(right));
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = if MEAN { (*sum + term) / T::of(2.0) } else { *sum + term };
    }
    cast(sums)
}

/// Copies `slot` to `taken`, and then `next` to `slot`, in one pass.
pub(crate) fn take_and_refill(taken: &mut [u8], slot: &mut [u8], next: &[u8]) {
    let ((taken, taken_tail), (slot, slot_tail)) = (taken.as_chunks_mut(), slot.as_chunks_mut());
    let (next, next_tail) = next.as_chunks();
    vectorize(
        #[inline(always)]
        || {
            for ((taken, slot), next) in taken.iter_mut().zip(slot).zip(next) {
                prefetch_ahead(slot);
                prefetch_from_memory(next);
                *taken = std::mem::replace(slot, *next);
            }
        },
    );
    taken_tail.copy_from_slice(slot_tail);
    slot_tail.copy_from_slice(next_tail);
}
