//! Matrix products by dist-nn, in which each element is one chain of multiply-adds in order. So the
//! result may be cut among any number of threads.

use std::sync::LazyLock;

use candle_core::{Error, Result};
use dist_core::ThreadPool;
use dist_core::ndarray::{ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

/// Multiply-adds below which waking another thread costs more than it saves.
const MIN_WORK_PER_THREAD: usize = 1 << 20;

/// A pool of one runs its work on the caller's thread. That leaves the threads to rayon's current
/// pool, which candle uses too.
static CALLER: LazyLock<dist_core::Result<ThreadPool>> = LazyLock::new(|| ThreadPool::new(1));

pub(super) fn matrix(values: &[f32], columns: usize) -> Result<ArrayView2<'_, f32>> {
    ArrayView2::from_shape((values.len() / columns, columns), values).map_err(Error::wrap)
}

/// Overwrites the rows in `result` with `left` × `right`, on this thread.
pub(super) fn product(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    result: &mut [f32],
) -> Result<()> {
    multiply(left, right, shaped(left, right, result)?)
}

/// [`product`] on all threads.
pub(super) fn threaded_product(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    result: &mut [f32],
) -> Result<()> {
    let work = result.len().saturating_mul(left.ncols());
    let tasks = (work / MIN_WORK_PER_THREAD).clamp(1, rayon::current_num_threads());
    let mut result = shaped(left, right, result)?;
    if tasks == 1 {
        return multiply(left, right, result);
    }
    // Every task reads the whole of one factor, so the larger factor is the one to cut.
    let by_rows = left.nrows() >= right.ncols();
    let axis = Axis(usize::from(!by_rows));
    let each = result.len_of(axis).div_ceil(tasks);
    let factor = if by_rows { left.reborrow() } else { right.reborrow() };
    let parts = factor.axis_chunks_iter(axis, each).zip(result.axis_chunks_iter_mut(axis, each));
    Vec::from_iter(parts).into_par_iter().try_for_each(|(part, result)| match by_rows {
        true => multiply(part, right, result),
        false => multiply(left, part, result),
    })
}

fn shaped<'a>(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    result: &'a mut [f32],
) -> Result<ArrayViewMut2<'a, f32>> {
    ArrayViewMut2::from_shape((left.nrows(), right.ncols()), result).map_err(Error::wrap)
}

fn multiply(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    result: ArrayViewMut2<'_, f32>,
) -> Result<()> {
    let caller = CALLER.as_ref().map_err(Error::msg)?;
    dist_nn::matmul(caller, left, right, result).map_err(Error::wrap)
}
