//! Copies a block of any strides into contiguous rows.

use dist_core::Real;
use ndarray::ArrayView2;

use super::tile::Strided;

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
pub(super) unsafe fn pack<T: Real>(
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
unsafe fn pack_any<T: Real>(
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

/// Copies the whole 8 × 8 blocks of a column-major `f32` matrix, if the processor can shuffle
/// them, and returns how many rows and columns that covered.
///
/// # Safety
/// As for [`pack`].
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
unsafe fn transpose_blocks<T: Real>(
    from: Strided<T>,
    rows: usize,
    columns: usize,
    to: Strided<T>,
) -> (usize, usize) {
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 && from.row == 1 && is_x86_feature_detected!("avx") {
        let (rows, columns) = (rows / 8 * 8, columns / 8 * 8);
        // SAFETY: the processor has AVX, and the extents only shrank.
        unsafe { transpose_blocks_avx(from, rows, columns, to) };
        return (rows, columns);
    }
    (0, 0)
}

/// # Safety
/// As for [`pack`], with `f32` elements, `from` column-major, and extents that are multiples of 8.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn transpose_blocks_avx<T>(from: Strided<T>, rows: usize, columns: usize, to: Strided<T>) {
    use std::arch::x86_64::{
        _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_storeu_ps, _mm256_unpackhi_ps,
        _mm256_unpacklo_ps,
    };

    for column in (0..columns).step_by(8) {
        for row in (0..rows).step_by(4) {
            // Each half of a vector holds one 4 × 4 block, so no shuffle crosses the halves.
            // SAFETY: these are 4 rows of 8 columns, inside the extents.
            let load = |offset: usize| unsafe {
                let (low, high) =
                    (from.at(row, column + offset), from.at(row, column + offset + 4));
                _mm256_loadu2_m128(high.cast(), low.cast())
            };
            let (c0, c1, c2, c3) = (load(0), load(1), load(2), load(3));
            let (low01, high01) = (_mm256_unpacklo_ps(c0, c1), _mm256_unpackhi_ps(c0, c1));
            let (low23, high23) = (_mm256_unpacklo_ps(c2, c3), _mm256_unpackhi_ps(c2, c3));
            let transposed = [
                _mm256_shuffle_ps::<0x44>(low01, low23),
                _mm256_shuffle_ps::<0xee>(low01, low23),
                _mm256_shuffle_ps::<0x44>(high01, high23),
                _mm256_shuffle_ps::<0xee>(high01, high23),
            ];
            for (offset, values) in transposed.into_iter().enumerate() {
                // SAFETY: these are the same 4 rows of 8 columns.
                unsafe { _mm256_storeu_ps(to.at(row + offset, column).cast(), values) };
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
