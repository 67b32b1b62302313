//! The innermost loop: a few rows of the result, a few vectors wide, held in registers.

use bytemuck::Zeroable;
use dist_core::DType;
use dist_core::kernels::{Prefetch, prefetch};
use pulp::{Arch, Simd, WithSimd};

use super::ahead::fetch;

/// A matrix as a pointer and strides in elements. Its extents are the holder's business.
#[derive(Clone, Copy)]
pub(super) struct Strided<T> {
    pub(super) first: *mut T,
    pub(super) row: isize,
    pub(super) column: isize,
}

impl<T> Strided<T> {
    #[inline(always)]
    pub(super) fn row_major(first: *mut T, columns: usize) -> Self {
        Self { first, row: columns as isize, column: 1 }
    }

    #[inline(always)]
    pub(super) fn at(&self, row: usize, column: usize) -> *mut T {
        let offset = (row as isize).wrapping_mul(self.row);
        self.first.wrapping_offset(offset.wrapping_add((column as isize).wrapping_mul(self.column)))
    }

    /// The part whose first element is at (`row`, `column`).
    #[inline(always)]
    pub(super) fn from(&self, row: usize, column: usize) -> Self {
        Self { first: self.at(row, column), ..*self }
    }
}

/// Rows of a panel that are fetched ahead of the one in use.
const LOOK_AHEAD: usize = 6;

/// Whether there are registers for four vectors of columns, as with AVX-512, or only for two.
#[inline(always)]
pub(super) fn has_wide_tiles<S: Simd>() -> bool {
    S::REGISTER_COUNT >= 32
}

/// The elements that tiles multiply, with one name for pulp's `f32` and `f64` operations.
pub(super) trait Vectors: Copy + Zeroable {
    /// The type of the sums, which has the size of an element.
    const SUMS: DType;

    type Vector<S: Simd>: Copy;

    /// Runs `kernel` with the instructions that [`Vectors::fused`] needs.
    #[inline(always)]
    fn dispatch(set: Arch, kernel: impl WithSimd<Output = ()>) {
        set.dispatch(kernel);
    }

    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    fn fused<S: Simd>(
        simd: S,
        a: Self::Vector<S>,
        b: Self::Vector<S>,
        sum: Self::Vector<S>,
    ) -> Self::Vector<S>;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Self::Vector<S>>() / size_of::<Self>()
    }
}

macro_rules! vectors {
    ($real:ident, $dtype:ident, $vector:ident, $splat:ident, $fused:ident) => {
        impl Vectors for $real {
            const SUMS: DType = DType::$dtype;

            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$vector {
                simd.$splat(value)
            }

            #[inline(always)]
            fn fused<S: Simd>(
                simd: S,
                a: S::$vector,
                b: S::$vector,
                sum: S::$vector,
            ) -> S::$vector {
                simd.$fused(a, b, sum)
            }
        }
    };
}

vectors!(f32, F32, f32s, splat_f32s, mul_add_f32s);
vectors!(f64, F64, f64s, splat_f64s, mul_add_f64s);

#[derive(Clone, Copy)]
pub(super) struct Operands<T> {
    pub(super) depth: usize,
    pub(super) b: Strided<T>,
    pub(super) start: Option<Strided<T>>,
    pub(super) c: Strided<T>,
    /// How many tiles lie side by side in `start` and `c`. One call for all of them costs less.
    pub(super) panels: usize,
    /// Elements from one's `b` to the next one's.
    pub(super) between_panels: usize,
}

/// What a tile fetches as it goes: nothing, or the rows of `b` just ahead and these runs. Without
/// any runs, it fetches its own `c`.
pub(super) type Fetch<'a> = Option<&'a [*const u8]>;

/// A [`tile`] whose `a` has contiguous columns, or is a single row.
///
/// # Safety
/// As for [`tile`].
#[inline(always)]
pub(super) unsafe fn tile_of_columns<
    T: Vectors,
    S: Simd,
    const ROWS: usize,
    const VECTORS: usize,
>(
    simd: S,
    a: Strided<T>,
    operands: Operands<T>,
    ahead: Fetch<'_>,
) {
    let rows = std::array::from_fn(|row| a.first.wrapping_add(row).cast_const());
    // SAFETY: these are the caller's operands.
    unsafe {
        tile::<T, S, ROWS, VECTORS>(simd, rows, |step| step as isize * a.column, operands, ahead)
    }
}

/// A [`tile`] whose `a` has contiguous rows or contiguous columns.
///
/// # Safety
/// As for [`tile`].
#[inline(always)]
pub(super) unsafe fn tile_of<T: Vectors, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: Strided<T>,
    operands: Operands<T>,
    ahead: Fetch<'_>,
) {
    if a.column != 1 {
        // SAFETY: these are the caller's operands.
        return unsafe { tile_of_columns::<T, S, ROWS, VECTORS>(simd, a, operands, ahead) };
    }
    // Hidden, each row's address gets a register, and is not worked out again at every step.
    let rows = std::hint::black_box(std::array::from_fn(|row| a.at(row, 0).cast_const()));
    // SAFETY: these are the caller's operands.
    unsafe { tile::<T, S, ROWS, VECTORS>(simd, rows, |step| step as isize, operands, ahead) }
}

/// `c = start + a × b`, for `ROWS` rows and `VECTORS` vectors of columns per panel. Element (i, k)
/// of `a` lies at `a[i] + along(k)`.
///
/// # Safety
/// The operands must be valid for those extents and `depth`, and all but `a` have contiguous rows.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
pub(super) unsafe fn tile<T: Vectors, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: [*const T; ROWS],
    along: impl Fn(usize) -> isize,
    Operands { depth, mut b, start, c, panels, between_panels }: Operands<T>,
    ahead: Fetch<'_>,
) {
    let vector = |matrix: Strided<T>, row: usize, index: usize| {
        matrix.at(row, 0).cast::<T::Vector<S>>().wrapping_add(index)
    };
    let zero = T::splat(simd, T::zeroed());
    let per_line = (64 / size_of::<T::Vector<S>>()).max(1);
    let (fetches, ahead) = (ahead.is_some(), ahead.unwrap_or_default());
    let steps_per_run = if ahead.is_empty() { 0 } else { depth / (ahead.len() + 1) };
    for panel in 0..panels {
        let (mut sums, left) = ([[zero; VECTORS]; ROWS], panel * VECTORS);
        if fetches && ahead.is_empty() {
            for row in 0..ROWS {
                for index in 0..VECTORS.div_ceil(per_line) {
                    let when = if has_wide_tiles::<S>() { Prefetch::Later } else { Prefetch::Soon };
                    prefetch(vector(c, row, left + index * per_line), when);
                }
            }
        }
        // SAFETY: every access is inside the extents that the caller vouches for.
        unsafe {
            if let Some(start) = start {
                for row in 0..ROWS {
                    for index in 0..VECTORS {
                        sums[row][index] = vector(start, row, left + index).read_unaligned();
                    }
                }
            }
            for part in 0..=ahead.len() {
                let first = part * steps_per_run;
                let end = match ahead.get(part) {
                    Some(&run) => {
                        fetch(run);
                        first + steps_per_run
                    }
                    None => depth,
                };
                for step in first..end {
                    let mut across = [zero; VECTORS];
                    for index in 0..VECTORS {
                        across[index] = vector(b, step, index).read_unaligned();
                    }
                    for index in 0..if fetches { VECTORS.div_ceil(per_line) } else { 0 } {
                        prefetch(vector(b, step + LOOK_AHEAD, index * per_line), Prefetch::Soon);
                    }
                    let along = along(step);
                    for row in 0..ROWS {
                        let down = T::splat(simd, a[row].offset(along).read());
                        for index in 0..VECTORS {
                            sums[row][index] =
                                T::fused(simd, down, across[index], sums[row][index]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for index in 0..VECTORS {
                    vector(c, row, left + index).write_unaligned(sums[row][index]);
                }
            }
        }
        b.first = b.first.wrapping_add(between_panels);
    }
}
