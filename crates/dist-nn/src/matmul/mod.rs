//! The matrix product.
//!
//! Each element of the result is one chain of fused multiply-adds, in order along the inner axis.
//! Tiles, threads and vector widths only choose which chains advance together, so none of them
//! can change a bit.

mod ahead;
mod blocked;
mod gathered;
mod pack;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod rounded;
mod single_row;
mod tile;
mod transpose;
mod widen;

use dist_core::kernels::instruction_set;
use dist_core::{Context, DType, Error, Float, Real, Result, ThreadPool, Weights};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};

pub(crate) use self::gathered::{Gathered, ROW_MULTIPLE, gathered_product};
pub(crate) use self::pack::copy_padded;
use crate::arguments::matrix;

/// Multiply-adds below which waking another thread costs more than it saves.
const MIN_WORK_PER_THREAD: usize = 1 << 20;
/// Fewer rows than this take as long, since `b` must still come from memory.
const FEW_ROWS: usize = 8;
/// Threads share out columns in multiples of this, which fills the widest tile.
const COLUMNS: usize = 64;

/// What each chain of multiply-adds starts from.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a, T> {
    Zero,
    /// One value per column.
    Bias(&'a [T]),
    /// What the result already holds.
    Keep,
}

/// Overwrites `c` with the matrix product `a` × `b`. The views may have any strides. It fails if
/// the three shapes do not agree.
///
/// ```
/// use dist_core::ndarray::{Array2, array};
///
/// let a = array![[1.0f32, 2.0], [3.0, 4.0]];
/// let mut c = Array2::zeros((2, 2));
/// dist_nn::matmul(&dist_core::ThreadPool::new(2)?, a.view(), a.t(), c.view_mut())?;
/// assert_eq!(c, array![[5.0, 11.0], [11.0, 25.0]]);
/// # Ok::<(), dist_core::Error>(())
/// ```
pub fn matmul<T: Real>(
    threads: &ThreadPool,
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, T>,
    mut c: ArrayViewMut2<'_, T>,
) -> Result<()> {
    Error::expect_equal("matmul: rows of b, against the columns of a", a.ncols(), b.nrows())?;
    Error::expect_equal("matmul: shape of c", (a.nrows(), b.ncols()), c.dim())?;
    if has_contiguous_rows(&c) {
        return threaded_product(threads, a, b, c, Start::Zero);
    }
    if c.strides()[0] == 1 {
        return threaded_product(threads, b.t(), a.t(), c.reversed_axes(), Start::Zero);
    }
    let mut contiguous = Array2::zeros(c.dim());
    threaded_product(threads, a, b, contiguous.view_mut(), Start::Zero)?;
    c.assign(&contiguous);
    Ok(())
}

fn has_contiguous_rows<T>(c: &ArrayViewMut2<'_, T>) -> bool {
    c.strides()[1] == 1 || c.ncols() == 1 || c.is_empty()
}

/// [`layer_product`] whose `b` is `weights` with this many `columns`, or their transpose.
/// Weights in 16 bits need `T` to be `f32`.
pub(crate) fn product_with_weights<T: Real>(
    context: &Context<'_>,
    a: ArrayView2<'_, T>,
    (weights, columns, is_transposed): (Weights<'_, T>, usize, bool),
    c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
) -> Result<()> {
    fn oriented<B>(values: &[B], columns: usize, is_transposed: bool) -> ArrayView2<'_, B> {
        let matrix = matrix(values, columns);
        if is_transposed { matrix.reversed_axes() } else { matrix }
    }
    match (weights, T::DTYPE) {
        (Weights::Full(b), _) => {
            layer_product(context, a, oriented(b, columns, is_transposed), c, start)
        }
        (Weights::BF16(b), DType::F32) => {
            layer_product(context, a, oriented(b, columns, is_transposed), c, start)
        }
        (Weights::F16(b), DType::F32) => {
            layer_product(context, a, oriented(b, columns, is_transposed), c, start)
        }
        _ => Err(Error::mismatch("type of a layer's weights", T::DTYPE, weights.dtype())),
    }
}

/// The product of a linear layer: [`threaded_product`], on operands that are rounded to bf16 if
/// the context allows that. Both must have contiguous rows or columns.
pub(crate) fn layer_product<T: Real, B: Float>(
    context: &Context<'_>,
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, B>,
    c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
) -> Result<()> {
    if !context.bf16_products || T::DTYPE != DType::F32 {
        return threaded_product(context.threads, a, b, c, start);
    }
    share_out(context.threads, a, b, c, start, |a, b, c, start| {
        rounded::product((instruction_set(), context.buffers), a, b, c, start)
    })
}

/// [`product`] on all threads.
fn threaded_product<T: Real, B: Float>(
    threads: &ThreadPool,
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, B>,
    c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
) -> Result<()> {
    share_out(threads, a, b, c, start, |a, b, c, start| {
        product(a, b, c, start);
        Ok(())
    })
}

/// Gives each thread some rows of `c` to `multiply`, or some of its columns if it has few rows.
fn share_out<T: Real, B: Float>(
    threads: &ThreadPool,
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, B>,
    mut c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
    multiply: impl Fn(ArrayView2<T>, ArrayView2<B>, ArrayViewMut2<T>, Start<T>) -> Result<()> + Sync,
) -> Result<()> {
    let work = b.len().saturating_mul(c.nrows().max(FEW_ROWS));
    let tasks = (work / MIN_WORK_PER_THREAD).min(threads.threads());
    if tasks <= 1 {
        return multiply(a, b, c, start);
    }
    if c.nrows() < FEW_ROWS {
        let columns = c.ncols().div_ceil(tasks).next_multiple_of(COLUMNS);
        let blocks =
            b.axis_chunks_iter(Axis(1), columns).zip(c.axis_chunks_iter_mut(Axis(1), columns));
        return threads.try_for_each(blocks.enumerate(), |(index, (b, c))| match start {
            Start::Bias(bias) => multiply(a, b, c, Start::Bias(&bias[index * columns..])),
            _ => multiply(a, b, c, start),
        });
    }
    let rows = c.nrows().div_ceil(tasks);
    let blocks = a.axis_chunks_iter(Axis(0), rows).zip(c.axis_chunks_iter_mut(Axis(0), rows));
    threads.try_for_each(blocks, |(a, c)| multiply(a, b, c, start))
}

/// `c = start + a × b` on this thread. The shapes must agree, and the rows of `c` be contiguous.
/// `b` is in `T`, or if that is `f32`, it may be in 16 bits with contiguous rows or columns.
pub(crate) fn product<T: Real, B: Float>(
    a: ArrayView2<'_, T>,
    b: ArrayView2<'_, B>,
    c: ArrayViewMut2<'_, T>,
    start: Start<'_, T>,
) {
    // The kernels are large: going through two plain functions compiles them in this crate only.
    match T::DTYPE {
        DType::F32 => blocked::run_f32(blocked::Product::new(a, b, c, start), instruction_set()),
        _ => blocked::run_f64(blocked::Product::new(a, b, c, start), instruction_set()),
    }
}
