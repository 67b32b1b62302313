//! Body: the factors P and Q of M ≈ P·Qᵀ in the wide type, each stored column after column.
//!
//! M is rows × columns, P is rows × rank and orthonormal, and Q is columns × rank. The arithmetic
//! is in a fixed order, so that ranks on different processors get the same bits from one P and Q.

use dist_core::{Float, RandomKey, Real, Result, element_count, kernels};

use super::{narrow_back, wide_room, widened};
use crate::Call;
use crate::wire::{Reader, put_values};

/// Steps of power iteration for a tensor compressed alone, with no earlier Q to start from.
const COLD_ITERATIONS: usize = 2;
const LANES: usize = 16;

/// The sizes of a matrix and of its factors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factoring {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) rank: usize,
}

impl Factoring {
    /// `None` unless `shape` has elements, and at least `rank` rows and columns.
    pub(crate) fn new(shape: &[usize], rank: usize) -> Option<Self> {
        let (&rows, rest) = shape.split_first()?;
        let columns = element_count(shape).and(element_count(rest)).ok()?;
        (1..=rows.min(columns)).contains(&rank).then_some(Self { rows, columns, rank })
    }

    pub(crate) fn p_len(self) -> usize {
        self.rows * self.rank
    }

    pub(crate) fn q_len(self) -> usize {
        self.columns * self.rank
    }

    /// Makes `q` a start for an iteration: orthonormal, with random columns for those that have
    /// none to offer. A column of zeros would otherwise stay so for ever.
    pub(crate) fn prepare_q<W: Real>(self, key: RandomKey, q: &mut [W]) {
        for (column, number) in q.chunks_mut(self.columns).zip(0..) {
            if !kernels::sum_squares(column).is_normal() {
                for (value, at) in column.iter_mut().zip(0..) {
                    *value = W::of(key.at(number).uniform(at) - 0.5);
                }
            }
        }
        orthonormalize(q, self.columns);
    }

    /// P = M·Q.
    pub(crate) fn find_p<W: Real>(self, matrix: &[W], q: &[W], p: &mut [W]) {
        kernels::vectorize(
            #[inline(always)]
            move || {
                for (at, row) in matrix.chunks(self.columns).enumerate() {
                    for (p, q) in p.chunks_mut(self.rows).zip(q.chunks(self.columns)) {
                        p[at] = dot(row, q);
                    }
                }
            },
        );
    }

    /// Makes `p` orthonormal, and then Q = Mᵀ·P.
    pub(crate) fn find_q<W: Real>(self, matrix: &[W], p: &mut [W], q: &mut [W]) {
        orthonormalize(p, self.rows);
        q.fill(W::zero());
        kernels::vectorize(
            #[inline(always)]
            move || {
                for (at, row) in matrix.chunks(self.columns).enumerate() {
                    for (p, q) in p.chunks(self.rows).zip(q.chunks_mut(self.columns)) {
                        add_multiple(q, p[at], row);
                    }
                }
            },
        );
    }

    /// M += `sign` × P·Qᵀ.
    pub(crate) fn add_product<W: Real>(self, sign: W, p: &[W], q: &[W], matrix: &mut [W]) {
        kernels::vectorize(
            #[inline(always)]
            move || {
                for (at, row) in matrix.chunks_mut(self.columns).enumerate() {
                    for (p, q) in p.chunks(self.rows).zip(q.chunks(self.columns)) {
                        add_multiple(row, sign * p[at], q);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn dot<W: Real>(left: &[W], right: &[W]) -> W {
    let mut lanes = [W::zero(); LANES];
    let (left, left_tail) = left.as_chunks::<LANES>();
    let (right, right_tail) = right.as_chunks::<LANES>();
    for (left, right) in left.iter().zip(right) {
        for ((lane, &left), &right) in lanes.iter_mut().zip(left).zip(right) {
            *lane += left * right;
        }
    }
    let tail = left_tail.iter().zip(right_tail).map(|(&left, &right)| left * right);
    lanes.into_iter().chain(tail).sum()
}

#[inline(always)]
fn add_multiple<W: Real>(sum: &mut [W], factor: W, term: &[W]) {
    sum.iter_mut().zip(term).for_each(|(sum, &term)| *sum += factor * term);
}

/// Gram-Schmidt on columns of `len` values. One that depends on those before it becomes zeros.
fn orthonormalize<W: Real>(factor: &mut [W], len: usize) {
    for start in (0..factor.len()).step_by(len) {
        let (done, column) = factor[..start + len].split_at_mut(start);
        let before = kernels::sum_squares(column).sqrt();
        // Twice, since one pass leaves a nearly dependent column far from orthogonal.
        for earlier in done.chunks(len).chain(done.chunks(len)) {
            add_multiple(column, -dot(column, earlier), earlier);
        }
        let norm = kernels::sum_squares(column).sqrt();
        if !norm.is_finite() {
            column.fill(W::nan());
        } else if norm <= before * W::epsilon().as_f64() {
            column.fill(W::zero());
        } else {
            column.iter_mut().for_each(|value| *value = W::of(value.as_f64() / norm));
        }
    }
}

/// Whether the factors take fewer bytes than the tensor.
pub(crate) fn shrinks<T: Float>(shape: &[usize], rank: usize) -> bool {
    Factoring::new(shape, rank).is_some_and(|sizes| {
        let factors = sizes.p_len() as u128 + sizes.q_len() as u128;
        let matrix = (sizes.rows * sizes.columns) as u128;
        factors * (size_of::<T::Wide>() as u128) < matrix * size_of::<T>() as u128
    })
}

/// The sizes of a tensor that [`shrinks`].
fn sizes_of(shape: &[usize], rank: usize) -> Factoring {
    Factoring { rows: shape[0], columns: shape[1..].iter().product(), rank }
}

/// The length of the scratch in which `len` values of `T` are widened.
fn scratch_len<T: Float>(len: usize) -> usize {
    if size_of::<T>() == size_of::<T::Wide>() { 0 } else { len }
}

pub(crate) fn encode<T: Float>(
    call: &Call<'_>,
    rank: usize,
    values: &[T],
    body: &mut Vec<u8>,
) -> Result<()> {
    let sizes = sizes_of(call.shape, rank);
    let mut scratch = call.buffers.take(scratch_len::<T>(values.len()))?;
    let matrix = widened(values, &mut scratch);
    let mut factors = call.buffers.zeros(sizes.p_len() + sizes.q_len())?;
    let (p, q) = factors.split_at_mut(sizes.p_len());
    for _ in 0..COLD_ITERATIONS {
        sizes.prepare_q(call.key, q);
        sizes.find_p(matrix, q, p);
        sizes.find_q(matrix, p, q);
    }
    put_values(body, &factors);
    Ok(())
}

pub(crate) fn decode<T: Float>(
    call: &Call<'_>,
    rank: usize,
    body: &mut Reader<'_>,
    values: &mut [T],
) -> Result<()> {
    let sizes = sizes_of(call.shape, rank);
    let mut factors = call.buffers.take(sizes.p_len() + sizes.q_len())?;
    body.fill(&mut factors)?;
    let (p, q) = factors.split_at(sizes.p_len());
    let mut scratch = call.buffers.take(scratch_len::<T>(values.len()))?;
    let matrix = wide_room(values, &mut scratch);
    matrix.fill(T::Wide::default());
    sizes.add_product(T::Wide::of(1.0), p, q, matrix);
    narrow_back(values, &scratch);
    Ok(())
}
