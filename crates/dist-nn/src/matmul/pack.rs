//! Copies a block of any strides into contiguous rows.

use dist_core::Real;
use dist_core::kernels::instruction_set;
use ndarray::ArrayView2;

use super::tile::Strided;
use super::transpose::{self, Transpose, WithTranspose};

const BAND: usize = 16;

/// Writes the rows of `from` one after another, each padded with zeros up to `width`.
pub(crate) fn copy_padded<T: Real>(from: ArrayView2<'_, T>, to: &mut [T], width: usize) {
    let ((rows, columns), strides) = (from.dim(), from.strides());
    assert!(columns <= width && rows.checked_mul(width) == Some(to.len()));
    let from = Strided { first: from.as_ptr().cast_mut(), row: strides[0], column: strides[1] };
    let to = Strided::row_major(to.as_mut_ptr(), width);
    // In bands, so that the lines of a long transposition are used whole while they are in cache.
    for row in (0..rows).step_by(BAND) {
        // SAFETY: these rows lie inside the view and the slice, which is borrowed exclusively.
        unsafe {
            pack_any(from.from(row, 0), BAND.min(rows - row), columns, to.from(row, 0), width)
        };
    }
}

/// Copies `rows` × `columns` from `from` to `to`, and pads each row with zeros up to `width`.
///
/// # Safety
/// `from` must be readable for `rows` × `columns`. `to` must be writable for `rows` × `width`,
/// have contiguous rows, and not overlap `from`.
#[inline(always)]
pub(super) unsafe fn pack<T: Copy>(
    from: Strided<T>,
    rows: usize,
    columns: usize,
    to: Strided<T>,
    width: usize,
) {
    // SAFETY: both branches stay inside the extents that the caller vouches for.
    unsafe {
        if from.column == 1 && columns == width {
            // Apart, so that where `width` is a constant this is a few vector moves.
            for row in 0..rows {
                to.at(row, 0).copy_from_nonoverlapping(from.at(row, 0), width);
            }
        } else {
            pack_any(from, rows, columns, to, width);
        }
    }
}

/// # Safety
/// As for [`pack`].
#[inline(never)]
unsafe fn pack_any<T: Copy>(
    from: Strided<T>,
    rows: usize,
    columns: usize,
    to: Strided<T>,
    width: usize,
) {
    // SAFETY: every access is inside the extents that the caller vouches for.
    unsafe {
        let (done_rows, done_columns) = transpose_blocks(from, rows, columns, to);
        for row in if done_columns == width { done_rows } else { 0 }..rows {
            if from.column == 1 {
                to.at(row, 0).copy_from_nonoverlapping(from.at(row, 0), columns);
            } else {
                for column in if row < done_rows { done_columns } else { 0 }..columns {
                    to.at(row, column).write(from.at(row, column).read());
                }
            }
            if columns < width {
                to.at(row, columns).write_bytes(0, width - columns);
            }
        }
    }
}

/// Copies the whole 8 × 8 blocks of a column-major matrix of four-byte elements, and returns how
/// many rows and columns that covered.
///
/// # Safety
/// As for [`pack`].
unsafe fn transpose_blocks<T>(
    from: Strided<T>,
    rows: usize,
    columns: usize,
    to: Strided<T>,
) -> (usize, usize) {
    if size_of::<T>() != 4 || from.row != 1 {
        return (0, 0);
    }
    let rows = rows / 8 * 8;
    let columns = columns / 8 * 8;
    transpose::dispatch(instruction_set(), Blocks { from, rows, columns, to });
    (rows, columns)
}

/// The arguments of [`transpose_blocks`], whose caller vouches for them.
struct Blocks<T> {
    from: Strided<T>,
    rows: usize,
    columns: usize,
    to: Strided<T>,
}

impl<T> WithTranspose for Blocks<T> {
    #[inline(always)]
    fn with_transpose<S: Transpose>(self, simd: S) {
        let Self { from, rows, columns, to } = self;
        assert!(columns.is_multiple_of(S::F32_LANES));
        for column in (0..columns).step_by(S::F32_LANES) {
            for row in (0..rows).step_by(4) {
                // SAFETY: both sides are 4 rows of a vector's columns, inside the extents.
                unsafe {
                    let vectors =
                        simd.load_transposed(from.at(row, column).cast(), from.column * 4);
                    for (offset, vector) in vectors.into_iter().enumerate() {
                        to.at(row + offset, column).cast::<S::f32s>().write_unaligned(vector);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, ShapeBuilder};

    use super::*;

    /// Both sides fill their allocations, so that AddressSanitizer sees any access past their ends.
    #[test]
    fn rows_are_copied_and_padded_from_either_layout() {
        for (rows, columns, width) in [(1, 1, 1), (8, 8, 8), (7, 9, 16), (24, 16, 16), (35, 21, 32)]
        {
            for column_major in [false, true] {
                let value = |(i, j)| (100 * i + j + 1) as f32;
                let from = Array2::from_shape_fn((rows, columns).set_f(column_major), value);
                let mut to = vec![f32::NAN; rows * width];
                copy_padded(from.view(), &mut to, width);
                let padded = |at| from.get((at / width, at % width)).copied().unwrap_or(0.0);
                assert_eq!(to, Vec::from_iter((0..rows * width).map(padded)));
            }
        }
    }
}
