//! Packs a block of a matrix that is held in 16 bits, so that no whole copy in `f32` is needed.

use std::mem::MaybeUninit;

use dist_core::kernels::{Prefetch, prefetch};
use dist_core::{DType, Float, Real, bf16, f16};
use ndarray::ArrayView2;

use super::pack::pack;
use super::tile::Strided;

/// Rows or columns that are widened together, whichever lie contiguously.
const LINES: usize = 8;
/// The most elements of each. It is a multiple of every panel's width.
const RUN: usize = 512;

/// A matrix of bf16 or f16 with contiguous rows or columns.
#[derive(Clone, Copy)]
pub(super) struct Narrow {
    pub(super) bits: Strided<u16>,
    pub(super) dtype: DType,
}

impl Narrow {
    /// `T` is the type of the product.
    pub(super) fn new<T: Real, B: Float>(matrix: ArrayView2<'_, B>) -> Self {
        assert!(T::DTYPE == DType::F32 && matches!(B::DTYPE, DType::BF16 | DType::F16));
        // An axis of one element may have any stride.
        let stride = |axis| if matrix.shape()[axis] > 1 { matrix.strides()[axis] } else { 1 };
        let first = matrix.as_ptr().cast::<u16>().cast_mut();
        let bits = Strided { first, row: stride(0), column: stride(1) };
        assert!(bits.row == 1 || bits.column == 1 || matrix.is_empty());
        Self { bits, dtype: B::DTYPE }
    }

    /// The part whose first element is at (`row`, `column`).
    #[inline(always)]
    pub(super) fn from(self, row: usize, column: usize) -> Self {
        Self { bits: self.bits.from(row, column), ..self }
    }

    /// Writes `depth` × `columns` as panels of `width` columns, the last padded with zeros.
    ///
    /// # Safety
    /// The matrix must be readable for those extents, and `packed` writable for the panels.
    #[inline(always)]
    pub(super) unsafe fn pack_panels(
        self,
        depth: usize,
        columns: usize,
        packed: *mut f32,
        width: usize,
    ) {
        assert!(depth <= RUN && RUN.is_multiple_of(width) && width.is_power_of_two());
        let mut room = MaybeUninit::<[f32; LINES * RUN]>::uninit();
        let wide = room.as_mut_ptr().cast::<f32>();
        let place = |row: usize, column: usize| {
            let panel = packed.wrapping_add(column / width * width * depth);
            Strided::row_major(panel, width).from(row, column % width)
        };
        if self.bits.column == 1 {
            let lines = Strided::row_major(wide, RUN);
            for row in (0..depth).step_by(LINES) {
                let rows = LINES.min(depth - row);
                for first in (0..columns).step_by(RUN) {
                    let run = RUN.min(columns - first);
                    // SAFETY: these are the caller's extents, a part at a time, and only what has
                    // just been widened is packed.
                    unsafe {
                        self.from(row, first).widen(rows, self.bits.row, run, wide);
                        for column in (0..run).step_by(width) {
                            let to = place(row, first + column);
                            pack(lines.from(0, column), rows, width.min(run - column), to, width);
                        }
                    }
                }
            }
            return;
        }
        let lines = Strided { first: wide, row: 1, column: RUN as isize };
        let together = LINES.min(width);
        for column in (0..columns.next_multiple_of(width)).step_by(together) {
            let filled = together.min(columns.saturating_sub(column));
            // SAFETY: as above.
            unsafe {
                self.from(0, column).widen(filled, self.bits.column, depth, wide);
                pack(lines, depth, filled, place(0, column), together);
            }
        }
    }

    /// Widens `len` elements of each of `lines` lines, which lie `stride` apart, and puts them
    /// [`RUN`] apart.
    ///
    /// # Safety
    /// The lines must be readable, and `to` writable for that many runs.
    #[inline(always)]
    unsafe fn widen(self, lines: usize, stride: isize, len: usize, to: *mut f32) {
        for line in 0..lines {
            let from = self.bits.first.wrapping_offset(line as isize * stride);
            // The processor's own prefetcher does not follow such short runs.
            let later = from.wrapping_offset(LINES as isize * stride);
            (0..len).step_by(32).for_each(|at| prefetch(later.wrapping_add(at), Prefetch::Later));
            // SAFETY: the caller vouches for both sides, and `f16::widen` gets initialised memory.
            unsafe {
                let to = to.add(line * RUN);
                if self.dtype == DType::BF16 {
                    let from = std::slice::from_raw_parts(from.cast::<bf16>(), len);
                    let to = std::slice::from_raw_parts_mut(to.cast::<MaybeUninit<f32>>(), len);
                    for (to, from) in to.iter_mut().zip(from) {
                        to.write(f32::from_bits(u32::from(from.to_bits()) << 16));
                    }
                } else {
                    to.write_bytes(0, len);
                    let from = std::slice::from_raw_parts(from.cast::<f16>(), len);
                    f16::widen(from, std::slice::from_raw_parts_mut(to, len));
                }
            }
        }
    }
}
