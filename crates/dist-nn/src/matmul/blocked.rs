//! The loops around the tiles.
//!
//! A *panel* is up to [`DEPTH`] rows of `b`, one tile wide. It is packed once, and stays in cache
//! while every tile of a [`ROW_BLOCK`] of `a` passes over it. `a` is read in place.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use dist_core::Real;
use ndarray::{ArrayView2, ArrayViewMut2};
use pulp::{Arch, Simd, WithSimd};

use super::Start;
use super::pack::pack;
use super::tile::{Operands, Strided, Vectors, tile};

const DEPTH: usize = 256;
const ROW_BLOCK: usize = 384;
/// A panel used by no more rows than this is read in place where its layout allows.
const ROWS_WORTH_PACKING: usize = 64;
/// Four vectors of 512 bits.
const MAX_TILE_BYTES: usize = 256;
const MAX_TILE_ROWS: usize = 8;

/// Room for `ROWS` rows of the widest tile.
#[repr(C, align(64))]
struct Scratch<const ROWS: usize>([[u8; MAX_TILE_BYTES]; ROWS]);

/// A product whose pointers are valid for its extents, for as long as it lives.
pub(super) struct Product<'a, T> {
    rows: usize,
    depth: usize,
    columns: usize,
    a: Strided<T>,
    b: Strided<T>,
    c: Strided<T>,
    /// What the chains start from, if not zero: `c` itself, or a bias with a row stride of 0.
    start: Option<Strided<T>>,
    borrows: PhantomData<&'a mut T>,
}

impl<'a, T: Real> Product<'a, T> {
    /// `U` is `T` under the name that generic code knows it by.
    pub(super) fn new<'b: 'a, 'c: 'a, 'd: 'a, U: Real>(
        a: ArrayView2<'b, U>,
        b: ArrayView2<'c, U>,
        mut c: ArrayViewMut2<'d, U>,
        start: Start<'a, U>,
    ) -> Self {
        assert!(T::DTYPE == U::DTYPE && super::has_contiguous_rows(&c));
        assert!(a.ncols() == b.nrows() && c.dim() == (a.nrows(), b.ncols()));
        let strided = |first: *const U, strides: &[isize]| Strided {
            first: first.cast::<T>().cast_mut(),
            row: strides[0],
            column: strides[1],
        };
        let c = strided(c.as_mut_ptr(), c.strides());
        let start = match start {
            Start::Zero => None,
            Start::Keep => Some(c),
            Start::Bias(bias) => Some(strided(bias[..b.ncols()].as_ptr(), &[0, 1])),
        };
        Self {
            rows: a.nrows(),
            depth: a.ncols(),
            columns: b.ncols(),
            a: strided(a.as_ptr(), a.strides()),
            b: strided(b.as_ptr(), b.strides()),
            c,
            start,
            borrows: PhantomData,
        }
    }
}

pub(super) fn run_f32(product: Product<'_, f32>) {
    Arch::new().dispatch(product);
}

pub(super) fn run_f64(product: Product<'_, f64>) {
    Arch::new().dispatch(product);
}

impl<T: Vectors> WithSimd for Product<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let lanes = T::lanes::<S>();
        // With a depth of 0 there is still one pass, which writes the starting values.
        for first_step in (0..self.depth.max(1)).step_by(DEPTH) {
            for first_row in (0..self.rows).step_by(ROW_BLOCK) {
                let mut first_column = 0;
                while first_column < self.columns {
                    let corner = Corner { first_step, first_row, first_column };
                    let vectors = (self.columns - first_column).div_ceil(lanes);
                    // The tile's sums, one row of the panel and one value of `a` fill the registers.
                    first_column += match vectors {
                        4.. if S::REGISTER_COUNT >= 32 => self.panel::<S, 6, 4>(simd, corner),
                        2.. if S::REGISTER_COUNT >= 32 => self.panel::<S, 8, 2>(simd, corner),
                        2.. => self.panel::<S, 6, 2>(simd, corner),
                        _ => self.panel::<S, 8, 1>(simd, corner),
                    };
                }
            }
        }
    }
}

/// Where a panel and its block of rows begin.
#[derive(Clone, Copy)]
struct Corner {
    first_step: usize,
    first_row: usize,
    first_column: usize,
}

impl<T: Vectors> Product<'_, T> {
    /// Multiplies one block of rows by one panel, `VECTORS` wide, and returns that width.
    #[inline(always)]
    fn panel<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        Corner { first_step, first_row, first_column }: Corner,
    ) -> usize {
        let width = VECTORS * T::lanes::<S>();
        assert!(width * size_of::<T>() <= MAX_TILE_BYTES && ROWS <= MAX_TILE_ROWS);
        let columns = width.min(self.columns - first_column);
        let depth = DEPTH.min(self.depth - first_step);
        let end_row = self.rows.min(first_row + ROW_BLOCK);
        let start = if first_step == 0 { self.start } else { Some(self.c) };

        let mut packed = MaybeUninit::<Scratch<DEPTH>>::uninit();
        let mut b = self.b.from(first_step, first_column);
        if b.column != 1 || columns < width || end_row - first_row > ROWS_WORTH_PACKING {
            let to = Strided::row_major(packed.as_mut_ptr().cast(), width);
            // SAFETY: `depth` × `columns` lies inside `b`, and `depth` × `width` inside `packed`.
            unsafe { pack(b, depth, columns, to, width) };
            b = to;
        }

        let mut edge = MaybeUninit::<Scratch<MAX_TILE_ROWS>>::uninit();
        let edge = Strided::row_major(edge.as_mut_ptr().cast(), width);
        let mut row = first_row;
        while row < end_row {
            let rows = match end_row - row {
                // Two tiles of four keep the multipliers busier than six and two.
                8 if ROWS == 6 => 4,
                left if left >= ROWS => ROWS,
                4.. => 4,
                _ => 1,
            };
            let c = self.c.from(row, first_column);
            let start = start.map(|start| start.from(row, first_column));
            let mut operands = Operands { depth, a: self.a.from(row, first_step), b, start, c };
            // SAFETY: the tile reads `rows` × `depth` of `a` and `depth` × `width` of `b`, which is
            // padded if it was narrower. It touches `rows` × `width` of `start` and `c`; where they
            // have fewer columns, `edge` stands in for both and only `columns` are copied.
            unsafe {
                if columns < width {
                    if let Some(start) = start {
                        pack(start, rows, columns, edge, width);
                    }
                    (operands.start, operands.c) = (start.and(Some(edge)), edge);
                }
                match rows {
                    1 => tile::<T, S, 1, VECTORS>(simd, operands),
                    4 => tile::<T, S, 4, VECTORS>(simd, operands),
                    _ => tile::<T, S, ROWS, VECTORS>(simd, operands),
                }
                if columns < width {
                    pack(edge, rows, columns, c, columns);
                }
            }
            row += rows;
        }
        width
    }
}

#[cfg(test)]
mod tests {
    use dist_core::RandomKey;
    use ndarray::Array2;

    use super::*;

    /// The public tests reach only this processor's best instruction set.
    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_chain() {
        let random = |shape, name| {
            let key = RandomKey::new(1).named(name);
            Array2::from_shape_fn(shape, |(i, j)| key.at(i as u64).normal(j as u64) as f32)
        };
        let (a, b, bias) = (random((77, 300), "a"), random((109, 300), "b"), random((1, 109), "c"));
        let bias = bias.as_slice().unwrap();
        let expected = Array2::from_shape_fn((77, 109), |(i, j)| {
            (0..300).fold(bias[j], |sum, step| a[(i, step)].mul_add(b[(j, step)], sum))
        });
        let mut sets = vec![Arch::Scalar, Arch::new()];
        #[cfg(target_arch = "x86_64")]
        sets.extend(pulp::x86::V3::try_new().map(Arch::V3));
        for set in sets {
            let mut c = Array2::from_elem((77, 109), f32::NAN);
            set.dispatch(Product::<f32>::new(a.view(), b.t(), c.view_mut(), Start::Bias(bias)));
            assert_eq!(c, expected, "{set:?}");
        }
    }
}
