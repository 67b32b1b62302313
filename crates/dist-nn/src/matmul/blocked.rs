//! The loops around the tiles.
//!
//! A *block* of `b` is packed once, as *panels* that are each one tile wide, and stays in the
//! second-level cache. A *strip* of `a` is one tile high, and stays in the first while it meets
//! every panel. So `c` is written row after row, which memory likes best.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use dist_core::kernels::{Prefetch, prefetch};
use dist_core::{Float, Real};
use ndarray::{ArrayView2, ArrayViewMut2};
use pulp::{Arch, Simd, WithSimd};

use super::Start;
use super::ahead::{Ahead, Region};
use super::pack::pack;
use super::tile::{Operands, Strided, Vectors, has_wide_tiles, tile_of, tile_of_columns};
use super::widen::Narrow;

/// Four vectors of 512 bits.
const MAX_TILE_BYTES: usize = 256;
const MAX_TILE_ROWS: usize = 8;
/// A block's size, in rows of the widest panel: 256 KiB.
const BLOCK_ROWS: usize = 1024;
/// The same for a product that takes several blocks, on processors with AVX-512, whose second-level
/// caches are large. Such a product also fetches ahead, since its operands come from memory.
const LARGE_BLOCK_ROWS: usize = 2048;
/// Rows of `a` that are fetched ahead together.
const BAND: usize = 48;
/// A product whose `b` fits this many such rows is *small*: it is all in the first-level cache.
const SMALL_ROWS: usize = 64;
/// Rows of `b` that are further apart than this crowd too few sets of the caches to be read in place.
/// A narrow tile reads one line of each, and crowds them sooner.
const NEAR_ROW_BYTES: usize = 2048;
const NARROW_NEAR_ROW_BYTES: usize = 1536;
/// The depth of a block, or twice this if that leaves only one.
const DEPTH: usize = 256;

/// Room for `ROWS` rows of the widest tile.
#[repr(C, align(64))]
struct Scratch<const ROWS: usize>([[u8; MAX_TILE_BYTES]; ROWS]);

/// A product whose pointers are valid for its extents, for as long as it lives.
pub(super) struct Product<'a, T> {
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) a: Strided<T>,
    pub(super) b: Strided<T>,
    /// What stands for `b`, if that is in 16 bits.
    pub(super) narrow_b: Option<Narrow>,
    pub(super) c: Strided<T>,
    /// What the chains start from, if not zero: `c` itself, or a bias with a row stride of 0.
    pub(super) start: Option<Strided<T>>,
    borrows: PhantomData<&'a mut T>,
}

impl<'a, T: Vectors> Product<'a, T> {
    /// `U` is the type of the sums, under the name that generic code knows it by.
    pub(super) fn new<'b: 'a, 'c: 'a, 'd: 'a, U: Real, B: Float>(
        a: ArrayView2<'b, U>,
        b: ArrayView2<'c, B>,
        mut c: ArrayViewMut2<'d, U>,
        start: Start<'a, U>,
    ) -> Self {
        assert!(T::SUMS == U::DTYPE && super::has_contiguous_rows(&c));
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
            b: strided(b.as_ptr().cast(), b.strides()),
            narrow_b: (B::DTYPE != U::DTYPE).then(|| Narrow::new::<U, B>(b)),
            c,
            start,
            borrows: PhantomData,
        }
    }
}

pub(super) fn run_f32(product: Product<'_, f32>, set: Arch) {
    if !super::single_row::run(&product, set) {
        product.run(set);
    }
}

pub(super) fn run_f64(product: Product<'_, f64>, set: Arch) {
    product.run(set);
}

impl<T: Vectors> Product<'_, T> {
    pub(super) fn run(&self, set: Arch) {
        let panels = (self.columns * size_of::<T>()).div_ceil(MAX_TILE_BYTES);
        match self.depth.saturating_mul(panels) {
            _ if panels == 0 => {}
            ..=SMALL_ROWS => self.with_room::<SMALL_ROWS>(set, self.depth),
            ..=BLOCK_ROWS if self.depth <= 2 * DEPTH => {
                self.with_room::<BLOCK_ROWS>(set, self.depth)
            }
            #[cfg(target_arch = "x86_64")]
            _ if matches!(set, Arch::V4(_)) && self.rows > BAND => {
                self.with_room::<LARGE_BLOCK_ROWS>(set, self.depth.min(DEPTH))
            }
            _ => self.with_room::<BLOCK_ROWS>(set, self.depth.min(DEPTH)),
        }
    }

    /// Apart, so that a small product does not pay for probing a large stack frame.
    #[inline(never)]
    fn with_room<const ROWS: usize>(&self, set: Arch, depth: usize) {
        let mut packed = MaybeUninit::<Scratch<ROWS>>::uninit();
        let mut strip = MaybeUninit::<[[T; MAX_TILE_ROWS]; 2 * DEPTH]>::uninit();
        // With a depth of 0 there is still one pass, which writes the starting values.
        let depth = depth.max(1);
        let columns = ROWS / depth * (MAX_TILE_BYTES / size_of::<T>());
        for first_column in (0..self.columns).step_by(columns) {
            for first_step in (0..self.depth.max(1)).step_by(depth) {
                T::dispatch(
                    set,
                    Block {
                        product: self,
                        steps: first_step..self.depth.min(first_step + depth),
                        columns: first_column..self.columns.min(first_column + columns),
                        packed: packed.as_mut_ptr().cast(),
                        strip: (ROWS > SMALL_ROWS).then_some(strip.as_mut_ptr().cast()),
                        fetches_ahead: ROWS == LARGE_BLOCK_ROWS,
                    },
                );
            }
        }
    }
}

/// A block of `b`, and room to pack it with its columns padded to the widest tile.
struct Block<'a, T> {
    product: &'a Product<'a, T>,
    steps: Range<usize>,
    columns: Range<usize>,
    packed: *mut T,
    /// Room for a strip of `a`, unless the product is small and reads what it can in place.
    strip: Option<*mut T>,
    fetches_ahead: bool,
}

impl<T: Vectors> WithSimd for Block<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        // The tile's sums, one row of the panel and one value of `a` fill the registers.
        if has_wide_tiles::<S>() {
            self.panels::<S, 6, 4>(simd);
            self.panels::<S, 8, 2>(simd);
        } else {
            self.panels::<S, 6, 2>(simd);
        }
        self.panels::<S, 8, 1>(simd);
    }
}

impl<T: Vectors> Block<'_, T> {
    /// Takes as many panels of `VECTORS` vectors as the columns left can fill, and multiplies them.
    #[inline(always)]
    fn panels<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S) {
        let (product, width, depth) = (self.product, VECTORS * T::lanes::<S>(), self.steps.len());
        assert!(
            MAX_TILE_BYTES.is_multiple_of(width * size_of::<T>())
                && ROWS <= MAX_TILE_ROWS
                && depth <= 2 * DEPTH
        );
        let panels = self.columns.len().div_ceil(T::lanes::<S>()) / VECTORS;
        if panels == 0 {
            return;
        }
        let (first_column, columns) = (self.columns.start, self.columns.len().min(panels * width));
        self.columns.start += columns;

        let mut b = product.b.from(self.steps.start, first_column);
        let mut between_panels = width;
        // Beside a column-major `a` it is a gradient, which has just been through the cache.
        let row_bytes = b.row.unsigned_abs() * size_of::<T>();
        let near = if has_wide_tiles::<S>() { NEAR_ROW_BYTES } else { NARROW_NEAR_ROW_BYTES };
        let is_near = product.a.column != 1 && row_bytes <= near && row_bytes.is_multiple_of(64);
        let stays = self.strip.is_none() || is_near && !self.fetches_ahead;
        if let Some(narrow) = product.narrow_b {
            let block = narrow.from(self.steps.start, first_column);
            // SAFETY: as below, and only a product in `f32` has a narrow `b`.
            unsafe { block.pack_panels(depth, columns, self.packed.cast(), width) };
            (b, between_panels) = (Strided::row_major(self.packed, width), depth * width);
        } else if !stays || b.column != 1 || columns < panels * width {
            // SAFETY: `depth` × `columns` lies inside `b`, and its panels inside `packed`.
            unsafe { self.pack_panels(b, columns, width) };
            (b, between_panels) = (Strided::row_major(self.packed, width), depth * width);
        }
        let start = if self.steps.start == 0 { product.start } else { Some(product.c) };
        let mut edge = MaybeUninit::<Scratch<MAX_TILE_ROWS>>::uninit();
        let edge = Strided::row_major(edge.as_mut_ptr().cast(), width);

        let (mut row, mut band_end) = (0, 0);
        let (mut ahead, mut next_band) = (Ahead::new(), Region::new(product.a, 0, 0, 0));
        while row < product.rows {
            let rows = match product.rows - row {
                _ if product.a.row != 1 && product.a.column != 1 => 1,
                // Two tiles of four keep the multipliers busier than six and two.
                8 if ROWS == 6 => 4,
                left if left >= ROWS => ROWS,
                4.. => 4,
                _ => 1,
            };
            if self.fetches_ahead && row >= band_end {
                band_end += BAND;
                let rows = BAND.min(product.rows.saturating_sub(band_end));
                next_band = Region::new(
                    product.a.from(band_end, self.steps.start),
                    rows,
                    depth,
                    BAND / ROWS * panels,
                );
            }
            let mut a = product.a.from(row, self.steps.start);
            let worth_packing = a.row == 1 && row + MAX_TILE_ROWS <= product.rows;
            if let Some(strip) = self.strip.filter(|_| worth_packing) {
                // SAFETY: `a` has that many rows left, and `strip` room for them at this depth.
                a = unsafe { pack_strip(a, depth, strip, !self.fetches_ahead) };
            }
            let mut panel = 0;
            while panel < panels {
                let (column, filled) =
                    (first_column + panel * width, width.min(columns - panel * width));
                let b = Strided { first: b.first.wrapping_add(panel * between_panels), ..b };
                let (c, start) =
                    (product.c.from(row, column), start.map(|start| start.from(row, column)));
                if self.fetches_ahead {
                    let next_c = match panel + 1 < panels {
                        true => c.from(0, width),
                        false => product.c.from(row + rows, first_column),
                    };
                    ahead.clear();
                    ahead.add(&mut Region::new(next_c, ROWS, width, 1));
                    ahead.add(&mut next_band);
                }
                // Only the widest tile, which has six rows, meets enough memory to gain by it.
                let fetch = (ROWS == 6).then_some(ahead.runs());
                let is_alone = self.fetches_ahead || filled < width;
                let together = if is_alone { 1 } else { columns / width - panel };
                panel += together;
                let mut operands =
                    Operands { depth, b, start, c, panels: together, between_panels };
                // SAFETY: each tile reads `rows` × `depth` of `a` and `depth` × `width` of `b`, which
                // is padded if it was narrower. It touches `rows` × `width` of `start` and `c`. Only a
                // lone tile has fewer columns: `edge` stands in for both, and `filled` are copied.
                unsafe {
                    if filled < width {
                        if let Some(start) = start {
                            pack(start, rows, filled, edge, width);
                        }
                        (operands.start, operands.c) = (start.and(Some(edge)), edge);
                    }
                    match rows {
                        1 => tile_of_columns::<T, S, 1, VECTORS>(simd, a, operands, fetch),
                        4 => tile_of::<T, S, 4, VECTORS>(simd, a, operands, fetch),
                        _ => tile_of::<T, S, ROWS, VECTORS>(simd, a, operands, fetch),
                    }
                    if filled < width {
                        pack(edge, rows, filled, c, filled);
                    }
                }
            }
            row += rows;
        }
    }

    /// # Safety
    /// `b` must be readable for the block's depth × `columns`, which must be columns of the block.
    #[inline(always)]
    unsafe fn pack_panels(&self, b: Strided<T>, columns: usize, width: usize) {
        let depth = self.steps.len();
        // Either way, `b` is read in the order in which it lies in memory.
        let together = if b.column == 1 { 4 } else { depth.max(1) };
        for step in (0..depth).step_by(together) {
            for column in (0..columns).step_by(width) {
                let to = Strided::row_major(self.packed.wrapping_add(column * depth), width);
                let (rows, filled) = (together.min(depth - step), width.min(columns - column));
                // SAFETY: these are the caller's extents, a part at a time.
                unsafe { pack(b.from(step, column), rows, filled, to.from(step, 0), width) };
            }
        }
    }
}

/// Copies a strip of a column-major `a`, whose columns would each take a cache line of their own.
///
/// # Safety
/// `a` must be readable, and `to` writable, for [`MAX_TILE_ROWS`] × `depth`.
#[inline(always)]
unsafe fn pack_strip<T>(a: Strided<T>, depth: usize, to: *mut T, fetch: bool) -> Strided<T> {
    for step in 0..depth {
        if fetch {
            prefetch(a.at(3 * MAX_TILE_ROWS, step), Prefetch::Later);
        }
        // SAFETY: this is one column of the caller's extents.
        unsafe {
            to.add(step * MAX_TILE_ROWS).copy_from_nonoverlapping(a.at(0, step), MAX_TILE_ROWS)
        };
    }
    Strided { first: to, row: 1, column: MAX_TILE_ROWS as isize }
}

#[cfg(test)]
mod tests {
    use dist_core::RandomKey;
    use ndarray::{Array2, ShapeBuilder};

    use super::*;

    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_chain() {
        let random = |shape, name| {
            let key = RandomKey::new(1).named(name);
            Array2::from_shape_fn(shape, |(i, j)| key.at(i as u64).normal(j as u64) as f32)
        };
        let (a, b, bias) = (random((77, 600), "a"), random((109, 600), "b"), random((1, 109), "c"));
        let bias = bias.as_slice().unwrap();
        let expected = Array2::from_shape_fn((77, 109), |(i, j)| {
            (0..600).fold(bias[j], |sum, step| a[(i, step)].mul_add(b[(j, step)], sum))
        });
        for (_, set) in dist_core::kernels::instruction_sets() {
            let mut c = Array2::from_elem((77, 109), f32::NAN);
            Product::<f32>::new(a.view(), b.t(), c.view_mut(), Start::Bias(bias)).run(set);
            assert_eq!(c, expected, "{set:?}");
            // Only some processors choose the large blocks, and every one can test them.
            c.fill(f32::NAN);
            Product::<f32>::new(a.view(), b.t(), c.view_mut(), Start::Bias(bias))
                .with_room::<LARGE_BLOCK_ROWS>(set, DEPTH);
            assert_eq!(c, expected, "{set:?}, fetching ahead");
        }
    }

    /// Each matrix fills its allocation, so that AddressSanitizer sees any access past its edge.
    #[test]
    fn no_shape_or_layout_reaches_past_its_matrices() {
        let matrix = |shape: (usize, usize), column_major: bool| {
            let value = |(i, j)| ((3 * i + 5 * j) % 17) as f32 - 8.0;
            Array2::from_shape_fn(shape.set_f(column_major), value)
        };
        let edges = (1..=17).flat_map(|rows| [1, 7, 16, 33, 64, 113].map(|n| (rows, 9, n)));
        let blocks =
            [(9, 0, 5), (15, 70, 65), (16, 70, 64), (9, 520, 17), (57, 260, 300), (2, 9, 1100)];
        for (rows, depth, columns) in edges.chain(blocks) {
            for layout in 0..4 {
                let a = matrix((rows, depth), layout & 1 != 0);
                let b = matrix((depth, columns), layout & 2 != 0);
                let bias = matrix((1, columns), false);
                // Sums of these small whole numbers are exact in any order.
                let expected = a.dot(&b) + &bias;
                for (_, set) in dist_core::kernels::instruction_sets() {
                    let mut c = Array2::from_elem((rows, columns), f32::NAN);
                    let start = Start::Bias(bias.as_slice().unwrap());
                    Product::<f32>::new(a.view(), b.view(), c.view_mut(), start).run(set);
                    assert_eq!(c, expected, "{set:?}, depth {depth}, layout {layout}");
                    let narrow = b.mapv(dist_core::bf16::from_f32);
                    c.fill(f32::NAN);
                    Product::<f32>::new(a.view(), narrow.view(), c.view_mut(), start).run(set);
                    assert_eq!(c, expected, "bf16, {set:?}, depth {depth}, layout {layout}");
                }
            }
        }
    }
}
