//! The product of one row and a matrix, which is nearly all the work of writing a token.
//!
//! Each weight is used once, so packing it would cost more than multiplying it. These loops read
//! the matrix where it lies, and still advance each element's chain in order.

use std::hint::black_box;
use std::slice;

use dist_core::DType;
use dist_core::kernels::{Prefetch, prefetch};
use pulp::{Arch, Scalar, Simd};

use super::blocked::Product;
use super::tile::Strided;
use super::transpose::{self, Transpose, WithTranspose};

const LINE_BYTES: usize = 64;
/// What is read of each column at a time.
const RUN_BYTES: usize = 16;
/// Columns whose chains take turns, which hides the latency of a multiply-add. More would crowd
/// the first-level cache.
const COLUMNS: usize = 32;
/// Rows of a row-major matrix that are added to the result in one pass.
const ROWS: usize = 8;
/// Columns of those rows that are added between two requests for the next rows.
const PIECE: usize = 64;

/// Asks for `len` elements from `first` on.
#[inline(always)]
fn fetch<B>(first: *const B, len: usize) {
    for offset in (0..len * size_of::<B>()).step_by(LINE_BYTES) {
        prefetch(first.wrapping_byte_add(offset), Prefetch::Soon);
    }
}

/// Brings `values` into the cache. It reads them, which is faster than a long burst of prefetches.
#[inline(always)]
fn touch<B: Stored>(values: &[B]) {
    let firsts = values.iter().step_by(LINE_BYTES / size_of::<B>());
    black_box(firsts.fold(0, |bits, value| bits ^ value.widen().to_bits()));
}

/// An element of the matrix: an `f32`, or the bits of a bf16.
trait Stored: Copy {
    fn widen(self) -> f32;

    /// The element at `index` of each lane's 32-bit word.
    fn of_words<S: Simd>(simd: S, words: S::f32s, index: usize) -> S::f32s;
}

impl Stored for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn of_words<S: Simd>(_: S, words: S::f32s, _: usize) -> S::f32s {
        words
    }
}

impl Stored for u16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }

    #[inline(always)]
    fn of_words<S: Simd>(simd: S, words: S::f32s, index: usize) -> S::f32s {
        let words = simd.transmute_u32s_f32s(words);
        let is_low_half = (index == 0) == cfg!(target_endian = "little");
        simd.transmute_f32s_u32s(match is_low_half {
            true => simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)),
            false => simd.and_u32s(words, simd.splat_u32s(0xffff_0000)),
        })
    }
}

/// Computes `product` if it is one row by a matrix that these loops can read, and says whether it did.
pub(super) fn run(product: &Product<'_, f32>, set: Arch) -> bool {
    if product.rows != 1 || product.a.column != 1 {
        return false;
    }
    match product.narrow_b {
        None => run_on(product, product.b, set),
        Some(narrow) => narrow.dtype == DType::BF16 && run_on(product, narrow.bits, set),
    }
}

fn run_on<B: Stored>(product: &Product<'_, f32>, b: Strided<B>, set: Arch) -> bool {
    let has_whole_runs = (product.depth * size_of::<B>()).is_multiple_of(RUN_BYTES);
    if !(b.column == 1 || b.row == 1 && has_whole_runs) {
        return false;
    }
    // SAFETY: a product's pointers are valid for its extents, and it borrows `c` exclusively. Its
    // start has a value for each column, and is either `c` itself or apart from it.
    let (a, c) = unsafe {
        match product.start {
            Some(start) => product.c.first.copy_from(start.first, product.columns),
            None => product.c.first.write_bytes(0, product.columns),
        }
        let a = slice::from_raw_parts(product.a.first, product.depth);
        (a, slice::from_raw_parts_mut(product.c.first, product.columns))
    };
    transpose::dispatch(set, RowProduct { a, b, c });
    true
}

/// `c += a × b`. The matrix is readable for those extents, and has contiguous rows, or else
/// contiguous columns that are whole runs.
struct RowProduct<'a, B> {
    a: &'a [f32],
    b: Strided<B>,
    c: &'a mut [f32],
}

impl<B: Stored> WithTranspose for RowProduct<'_, B> {
    #[inline(always)]
    fn with_transpose<S: Transpose>(mut self, simd: S) {
        if self.b.column == 1 {
            let done = self.add_rows::<ROWS>(0);
            self.add_rows::<1>(done);
        } else {
            let done = self.dot_columns(simd, 0);
            self.dot_columns(Scalar::new(), done);
        }
    }
}

#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl<B: Stored> RowProduct<'_, B> {
    /// Adds the rows from `first` on, `N` at a time, and returns the first that is left.
    #[inline(always)]
    fn add_rows<const N: usize>(&mut self, mut first: usize) -> usize {
        let c = &mut *self.c;
        for &factors in self.a[first..].as_chunks::<N>().0 {
            let rows = self.b.from(first, 0);
            let later = if first + 2 * N <= self.a.len() { rows.from(N, 0) } else { rows };
            for (piece, sums) in c.chunks_mut(PIECE).enumerate() {
                let rows = rows.from(0, piece * PIECE);
                (0..N).for_each(|row| fetch(later.at(row, piece * PIECE), PIECE));
                for (column, sum) in sums.iter_mut().enumerate() {
                    let mut chain = *sum;
                    for row in 0..N {
                        // SAFETY: there is a row for each value of `a`, and a column for each of `c`.
                        let weight = unsafe { rows.at(row, 0).add(column).read() };
                        chain = factors[row].mul_add(weight.widen(), chain);
                    }
                    *sum = chain;
                }
            }
            first += N;
        }
        first
    }

    /// Finishes the whole vectors of columns from `first` on, and returns the first that is left.
    #[inline(always)]
    fn dot_columns<S: Transpose>(&mut self, simd: S, mut first: usize) -> usize {
        let per_word = 4 / size_of::<B>();
        let stride = self.b.column.wrapping_mul(size_of::<B>() as isize);
        let end = first + (self.c.len() - first) / S::F32_LANES * S::F32_LANES;
        let depth = self.a.len();
        let is_dense = self.b.column == depth as isize;
        let mut is_fetched = false;
        for results in self.c[first..end].chunks_mut(COLUMNS) {
            let columns = self.b.at(0, first).cast::<u8>();
            let these = first..first + results.len();
            first = these.end;
            if !is_fetched {
                for column in these {
                    // SAFETY: the column is contiguous, and has a value for each of `a`.
                    touch(unsafe { slice::from_raw_parts(self.b.at(0, column), depth) });
                }
            }
            // The processor's own prefetcher cannot follow this many columns. The next ones are
            // asked for in the order in which they lie, as fast as these are used.
            is_fetched = is_dense && first < end;
            let (mut ahead, pace) = match is_fetched {
                true => (self.b.at(0, first).cast::<u8>(), S::F32_LANES * RUN_BYTES),
                false => (columns, 0),
            };
            for (run, factors) in self.a.chunks_exact(4 * per_word).enumerate() {
                let mut start = columns.wrapping_add(run * RUN_BYTES);
                // The sums stay in memory. Unrolled, this loop would run out of registers.
                for sums in black_box(&mut *results).chunks_exact_mut(S::F32_LANES) {
                    fetch(ahead, S::F32_LANES * RUN_BYTES);
                    ahead = ahead.wrapping_add(pace);
                    let sums = sums.as_mut_ptr().cast::<S::f32s>();
                    // SAFETY: `sums` has a vector's values, and each of their columns has this run.
                    unsafe {
                        let words = simd.load_transposed(start, stride);
                        let mut chain = sums.read_unaligned();
                        for step in 0..4 * per_word {
                            let word = words[step / per_word];
                            let weights = B::of_words(simd, word, step % per_word);
                            chain =
                                simd.mul_add_f32s(simd.splat_f32s(factors[step]), weights, chain);
                        }
                        sums.write_unaligned(chain);
                    }
                    start = start.wrapping_offset(S::F32_LANES as isize * stride);
                }
            }
        }
        first
    }
}

#[cfg(test)]
mod tests {
    use dist_core::kernels::instruction_sets;
    use dist_core::{RandomKey, bf16};
    use ndarray::{Array2, ShapeBuilder};

    use super::*;
    use crate::matmul::Start;

    /// Each matrix fills its allocation, so that AddressSanitizer sees any access past its edge.
    #[test]
    fn one_row_gives_the_bits_of_a_plain_chain() {
        let random = |shape: (usize, usize), column_major, name| {
            let key = RandomKey::new(2).named(name);
            let value = |(i, j)| key.at(i as u64).normal(j as u64) as f32;
            Array2::from_shape_fn(shape.set_f(column_major), value)
        };
        for (depth, columns) in [(8, 2), (24, 45), (72, 77), (19, 33), (16, 141)] {
            for column_major in [false, true] {
                let a = random((1, depth), false, "a");
                let narrow = random((depth, columns), column_major, "b").mapv(bf16::from_f32);
                let b = narrow.mapv(bf16::to_f32);
                let bias = random((1, columns), false, "bias");
                let expected = Array2::from_shape_fn((1, columns), |(_, j)| {
                    (0..depth).fold(bias[(0, j)], |sum, k| a[(0, k)].mul_add(b[(k, j)], sum))
                });
                let is_taken = !column_major || depth % 8 == 0;
                for (name, set) in instruction_sets() {
                    let mut c = Array2::from_elem((1, columns), f32::NAN);
                    let start = Start::Bias(bias.as_slice().unwrap());
                    let ran = run(&Product::new(a.view(), b.view(), c.view_mut(), start), set);
                    assert_eq!((ran, c == expected), (is_taken, is_taken), "{name}, {depth}");
                    let mut c = bias.clone();
                    let product = Product::new(a.view(), narrow.view(), c.view_mut(), Start::Keep);
                    let ran = run(&product, set);
                    assert_eq!((ran, c == expected), (is_taken, is_taken), "bf16, {name}, {depth}");
                }
            }
        }
    }
}
