//! The product whose left side is picked out of a slice, as a convolution picks from its image.

use dist_core::kernels::instruction_set;
use dist_core::{DType, Real};
use pulp::{Simd, WithSimd};

use super::Start;
use super::tile::{Operands, Strided, Vectors, tile};

/// The rows of `b` and `c` are padded to a multiple of this, which is whole vectors of any kind.
pub(crate) const ROW_MULTIPLE: usize = 16;
/// The most rows of `b` that are in use at once. They stay in the first-level cache, beside the
/// lines of `a` that neighbouring rows share.
const DEPTH: usize = 72;

/// The matrix whose element (i, j) is `values[rows[i] + columns[j]]`.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a, T> {
    pub(crate) values: &'a [T],
    pub(crate) rows: &'a [usize],
    pub(crate) columns: &'a [usize],
}

/// `c = start + a × b` on this thread, for row-major `b` and `c` with `width` columns.
pub(crate) fn gathered_product<T: Real>(
    a: Gathered<'_, T>,
    b: &[T],
    c: &mut [T],
    width: usize,
    start: Start<'_, T>,
) {
    match T::DTYPE {
        DType::F32 => run_f32(Product::new(a, b, c, width, start)),
        _ => run_f64(Product::new(a, b, c, width, start)),
    }
}

fn run_f32(product: Product<'_, f32>) {
    instruction_set().dispatch(product);
}

fn run_f64(product: Product<'_, f64>) {
    instruction_set().dispatch(product);
}

/// A product whose pointers are valid for its extents, for as long as it lives.
struct Product<'a, T> {
    values: *const T,
    rows: &'a [usize],
    steps: &'a [usize],
    width: usize,
    b: Strided<T>,
    c: Strided<T>,
    start: Option<Strided<T>>,
}

impl<'a, T: Real> Product<'a, T> {
    /// `U` is `T` under the name that generic code knows it by.
    fn new<U: Real>(
        a: Gathered<'a, U>,
        b: &'a [U],
        c: &'a mut [U],
        width: usize,
        start: Start<'a, U>,
    ) -> Self {
        let [last_row, last_step] = [a.rows, a.columns].map(|offsets| offsets.iter().max());
        let last = last_row.zip(last_step).and_then(|(row, step)| row.checked_add(*step));
        assert!(last.is_some_and(|last| last < a.values.len()));
        assert!(T::DTYPE == U::DTYPE && width.is_multiple_of(ROW_MULTIPLE));
        assert!(a.columns.len().checked_mul(width) == Some(b.len()));
        assert!(a.rows.len().checked_mul(width) == Some(c.len()));
        let matrix = |first: *const U| Strided::row_major(first.cast::<T>().cast_mut(), width);
        let (b, c) = (matrix(b.as_ptr()), matrix(c.as_mut_ptr()));
        let start = match start {
            Start::Zero => None,
            Start::Keep => Some(c),
            Start::Bias(bias) => Some(Strided { row: 0, ..matrix(bias[..width].as_ptr()) }),
        };
        Self {
            values: a.values.as_ptr().cast(),
            rows: a.rows,
            steps: a.columns,
            width,
            b,
            c,
            start,
        }
    }
}

impl<T: Vectors + Real> WithSimd for Product<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let mut column = 0;
        if S::REGISTER_COUNT >= 32 {
            self.panels::<S, 6, 4>(simd, &mut column);
            self.panels::<S, 8, 2>(simd, &mut column);
        } else {
            self.panels::<S, 6, 2>(simd, &mut column);
        }
        self.panels::<S, 8, 1>(simd, &mut column);
    }
}

impl<T: Vectors + Real> Product<'_, T> {
    /// Multiplies as many panels of `VECTORS` vectors as there are from `column` on.
    #[inline(always)]
    fn panels<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        column: &mut usize,
    ) {
        while *column + VECTORS * T::lanes::<S>() <= self.width {
            for (first_step, steps) in (0..).step_by(DEPTH).zip(self.steps.chunks(DEPTH)) {
                let start = if first_step == 0 { self.start } else { Some(self.c) };
                let operands = |row: usize| Operands {
                    depth: steps.len(),
                    b: self.b.from(first_step, *column),
                    start: start.map(|start| start.from(row, *column)),
                    c: self.c.from(row, *column),
                    panels: 1,
                    between_panels: 0,
                };
                let (strips, rest) = self.rows.as_chunks::<ROWS>();
                for (row, strip) in (0..).step_by(ROWS).zip(strips) {
                    self.strip::<S, ROWS, VECTORS>(simd, *strip, steps, operands(row));
                }
                let (fours, singles) = rest.as_chunks::<4>();
                if let [four] = fours {
                    self.strip::<S, 4, VECTORS>(simd, *four, steps, operands(strips.len() * ROWS));
                }
                for (row, &offset) in (self.rows.len() - singles.len()..).zip(singles) {
                    self.strip::<S, 1, VECTORS>(simd, [offset], steps, operands(row));
                }
            }
            *column += VECTORS * T::lanes::<S>();
        }
    }

    #[inline(always)]
    fn strip<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        offsets: [usize; ROWS],
        steps: &[usize],
        operands: Operands<T>,
    ) {
        let rows = offsets.map(|offset| self.values.wrapping_add(offset));
        // SAFETY: `new` has checked that every row's offset plus every step's lies in the values,
        // and that `b`, `c` and the start have these rows. The panel ends within their width.
        unsafe {
            let step = |step: usize| *steps.get_unchecked(step) as isize;
            tile::<T, S, ROWS, VECTORS>(simd, rows, step, operands, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use dist_core::RandomKey;
    use dist_core::kernels::instruction_sets;

    use super::*;

    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_chain() {
        let (key, width) = (RandomKey::new(2), 7 * ROW_MULTIPLE);
        let random = |name, len: usize| {
            Vec::from_iter((0..len as u64).map(|at| key.named(name).normal(at) as f32))
        };
        let offsets =
            |len: u64| Vec::from_iter((0..len).map(|at| key.at(len).below(at, 500) as usize));
        let (values, rows, columns) = (random("a", 1000), offsets(23), offsets(DEPTH as u64 + 9));
        let (b, bias) = (random("b", columns.len() * width), random("bias", width));
        let element = |at: usize| {
            let terms = columns.iter().zip(b[at % width..].iter().step_by(width));
            terms.fold(bias[at % width], |sum, (step, b)| {
                values[rows[at / width] + step].mul_add(*b, sum)
            })
        };
        let expected = Vec::from_iter((0..rows.len() * width).map(element));
        for (_, set) in instruction_sets() {
            let mut c = vec![f32::NAN; expected.len()];
            let a = Gathered { values: &values, rows: &rows, columns: &columns };
            set.dispatch(Product::<f32>::new(a, &b, &mut c, width, Start::Bias(&bias)));
            assert_eq!(c, expected, "{set:?}");
        }
    }
}
