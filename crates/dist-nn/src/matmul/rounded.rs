//! The product whose operands are rounded to bf16, and whose sums are `f32`.
//!
//! The product of two bf16 values is exact in `f32`. So a processor's bf16 instruction gives the
//! bits of the usual chain of multiply-adds on the rounded values, with one exception: it flushes
//! subnormal numbers to zero. Here none can arise. Operands and starts below [`LEAST`] count as
//! zero on every processor, which makes every term and every sum a multiple of 2⁻¹²⁶.

use bytemuck::cast;
use dist_core::kernels::vectorize;
use dist_core::{BufferPool, DType, Float, Real, Result};
use ndarray::{ArrayView2, ArrayViewMut2, s};
use pulp::Arch;

use super::Start;
use super::blocked::{self, Product};
#[cfg(target_arch = "x86_64")]
use super::pairs;
use crate::arguments::matrix;

/// 2⁻⁵⁶, whose last place as a bf16 is 2⁻⁶³.
const LEAST: f32 = 1.0 / (1u64 << 56) as f32;
/// The extents of the blocks that are rounded at a time, and then multiplied while in cache.
const ROWS: usize = 512;
const COLUMNS: usize = 256;
/// The same along the chains, in 32-bit words.
const WORDS: usize = 384;

/// `c = start + a × b` on this thread. `T` must be `f32`, the rows of `c` contiguous, and the rows
/// or the columns of `a` and of `b`.
pub(super) fn product<T: Real, B: Float>(
    (set, buffers): (Arch, &BufferPool),
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, B>,
    mut c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
) -> Result<()> {
    let (rows, columns) = c.dim();
    let depth = a.ncols();
    let per_word = steps_per_word(set);
    // Equal blocks, since a short last one would pass over all of `c` for little work.
    let blocks = depth.div_ceil(WORDS * per_word).max(1);
    let words = depth.div_ceil(blocks * per_word).max(1);
    let mut room_of_a = buffers.take::<T>(rows.min(ROWS) * words)?;
    let mut room_of_b = buffers.take::<T>(columns.min(COLUMNS) * words)?;
    let mut bias = buffers.take::<T>(if let Start::Bias(_) = start { columns } else { 0 })?;
    match start {
        Start::Zero => {}
        Start::Keep => c.rows_mut().into_iter().flat_map(|row| row.into_slice()).for_each(flush),
        Start::Bias(given) => {
            bias.copy_from_slice(&given[..columns]);
            flush(&mut bias);
        }
    }
    for first_row in (0..rows).step_by(ROWS) {
        let rows = first_row..rows.min(first_row + ROWS);
        for first_step in (0..depth.max(1)).step_by(words * per_word) {
            let steps = first_step..depth.min(first_step + words * per_word);
            let a = rounded(a.slice(s![rows.clone(), steps.clone()]), per_word, &mut room_of_a);
            for first_column in (0..columns).step_by(COLUMNS) {
                let columns = first_column..columns.min(first_column + COLUMNS);
                let b = b.slice(s![steps.clone(), columns.clone()]);
                let b = rounded(b.t(), per_word, &mut room_of_b).reversed_axes();
                let start = match start {
                    Start::Zero if first_step == 0 => Start::Zero,
                    Start::Bias(_) if first_step == 0 => Start::Bias(&bias[first_column..]),
                    _ => Start::Keep,
                };
                let c = c.slice_mut(s![rows.clone(), columns]);
                match per_word {
                    #[cfg(target_arch = "x86_64")]
                    2 => pairs::run(Product::new(a, b, c, start), set),
                    _ => blocked::run_f32(Product::new(a, b, c, start), set),
                }
            }
        }
    }
    Ok(())
}

fn steps_per_word(set: Arch) -> usize {
    #[cfg(target_arch = "x86_64")]
    if pairs::are_used_on(set) {
        return 2;
    }
    let _ = set;
    1
}

fn flush<T: Real>(values: &mut [T]) {
    let least = T::of(LEAST.into());
    vectorize(
        #[inline(always)]
        || values.iter_mut().for_each(|it| *it = if it.abs() < least { T::zero() } else { *it }),
    );
}

/// The bits of the `f32` that equals `value` rounded to the nearest bf16, with ties to even.
#[inline(always)]
fn round<B: Float>(value: B) -> u32 {
    let bits: u32 = match B::DTYPE {
        DType::F32 => cast(value),
        DType::BF16 => u32::from(cast::<B, u16>(value)) << 16,
        _ => (value.to_wide().as_f64() as f32).to_bits(),
    };
    let wide = f32::from_bits(bits);
    let nearest = match B::DTYPE {
        DType::BF16 => bits,
        _ if wide.is_nan() => f32::NAN.to_bits(),
        _ => bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000,
    };
    if wide.abs() < LEAST { 0 } else { nearest }
}

/// Rounds `from`, whose rows are chains, into `room`. With two steps to a word the result has half
/// the columns, and an odd last step is paired with zero. Its contiguous axis is that of `from`.
fn rounded<'a, T: Real, B: Float>(
    from: ArrayView2<'_, B>,
    per_word: usize,
    room: &'a mut [T],
) -> ArrayView2<'a, T> {
    const CONTIGUOUS: &str = "an operand has contiguous rows or columns";
    let (chains, depth) = from.dim();
    let words = depth.div_ceil(per_word);
    let room = &mut room[..chains * words];
    if room.is_empty() {
        return ArrayView2::from_shape((chains, words), room).expect("there are no elements");
    }
    let has_contiguous_chains = from.strides()[1] == 1 || depth == 1 && from.strides()[0] != 1;
    vectorize(
        #[inline(always)]
        || {
            let room = bytemuck::cast_slice_mut::<T, u32>(room);
            if has_contiguous_chains {
                for (to, from) in room.chunks_exact_mut(words).zip(from.rows()) {
                    let from = from.to_slice().expect(CONTIGUOUS);
                    if per_word == 1 { round_each(from, to) } else { pair_neighbours(from, to) }
                }
                return;
            }
            let mut steps = from.columns().into_iter().map(|it| it.to_slice().expect(CONTIGUOUS));
            for to in room.chunks_exact_mut(chains) {
                let first = steps.next().unwrap_or_default();
                match if per_word == 2 { steps.next() } else { None } {
                    Some(second) => pair_lines(first, second, to),
                    None => round_each(first, to),
                }
            }
        },
    );
    if has_contiguous_chains { matrix(room, words) } else { matrix(room, chains).reversed_axes() }
}

#[inline(always)]
fn round_each<B: Float>(from: &[B], to: &mut [u32]) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = round(from);
    }
}

#[inline(always)]
fn pair_neighbours<B: Float>(from: &[B], to: &mut [u32]) {
    let (pairs, odd) = from.as_chunks::<2>();
    for (to, &[first, second]) in to.iter_mut().zip(pairs) {
        *to = round(first) | round(second) >> 16;
    }
    round_each(odd, &mut to[pairs.len()..]);
}

#[inline(always)]
fn pair_lines<B: Float>(first: &[B], second: &[B], to: &mut [u32]) {
    for (to, (&first, &second)) in to.iter_mut().zip(first.iter().zip(second)) {
        *to = round(first) | round(second) >> 16;
    }
}

#[cfg(test)]
mod tests {
    use dist_core::kernels::instruction_sets;
    use dist_core::{RandomKey, bf16};
    use ndarray::{Array2, ShapeBuilder};

    use super::*;

    fn flushed(value: f32) -> f32 {
        if value.abs() < 2f32.powi(-56) { 0.0 } else { value }
    }

    fn reference(a: &Array2<f32>, b: &Array2<f32>, start: &Array2<f32>) -> Array2<u32> {
        let [a, b] = [a, b].map(|it| it.mapv(|value| bf16::from_f32(flushed(value)).to_f32()));
        Array2::from_shape_fn((a.nrows(), b.ncols()), |(i, j)| {
            let start = flushed(start[(i % start.nrows(), j)]);
            (0..a.ncols()).fold(start, |sum, k| a[(i, k)].mul_add(b[(k, j)], sum)).to_bits()
        })
    }

    /// At the smaller scale half the operands are flushed, and the sums are the least that can arise.
    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_chain_of_rounded_values() {
        let buffers = BufferPool::default();
        let shapes = [(1, 1, 1), (3, 0, 5), (13, 37, 70), (515, 3, 2), (2, 771, 3), (1, 8, 259)];
        for (rows, depth, columns) in shapes {
            for (layout, scale) in [(0, 1.0), (1, 1.0), (2, 2e-17), (3, 1.0), (1, 2e-17)] {
                let random = |shape: (usize, usize), column_major, scale: f64, name| {
                    let key = RandomKey::new(3).named(name);
                    let value = |(i, j)| (scale * key.at(i as u64).normal(j as u64)) as f32;
                    Array2::from_shape_fn(shape.set_f(column_major), value)
                };
                let a = random((rows, depth), layout & 1 != 0, scale, "a");
                let b = random((depth, columns), layout & 2 != 0, scale, "b");
                let narrow = b.mapv(bf16::from_f32);
                let bias = random((1, columns), false, scale * scale * 1e-6, "bias");
                let kept = random((rows, columns), false, scale * scale, "kept");
                for (name, set) in instruction_sets() {
                    let case = format!("{name}, {rows} x {depth} x {columns}, layout {layout}");
                    let mut c = Array2::from_elem((rows, columns), f32::NAN);
                    let start = Start::Bias(bias.as_slice().unwrap());
                    product((set, &buffers), a.view(), b.view(), c.view_mut(), start).unwrap();
                    assert_eq!(c.mapv(f32::to_bits), reference(&a, &b, &bias), "{case}");
                    let mut c = kept.clone();
                    product((set, &buffers), a.view(), narrow.view(), c.view_mut(), Start::Keep)
                        .unwrap();
                    let expected = reference(&a, &narrow.mapv(bf16::to_f32), &kept);
                    assert_eq!(c.mapv(f32::to_bits), expected, "bf16, {case}");
                }
            }
        }
    }

    /// An overflow must reach the loss scaler.
    #[test]
    fn values_that_are_not_finite_stay_so() {
        let nan_that_would_round_to_zero = f32::from_bits(u32::MAX);
        for value in [f32::INFINITY, f32::NAN, nan_that_would_round_to_zero] {
            for (name, set) in instruction_sets() {
                let a = ndarray::array![[1.0, value, 2.0]];
                let b = Array2::<f32>::ones((3, 1));
                let mut c = Array2::zeros((1, 1));
                let with = (set, &BufferPool::default());
                product(with, a.view(), b.view(), c.view_mut(), Start::Zero).unwrap();
                assert!(!c[(0, 0)].is_finite(), "{name}");
            }
        }
    }
}
