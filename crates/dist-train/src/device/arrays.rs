//! The engine's operations on a framework's arrays.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dist_core::device::{Accelerator, Array, Operation};
use dist_core::{DType, Error, Float, Real, Result};

use super::{View, ViewMut};
use crate::rules::{AdamW, Sgd, Update, UpdateRule};

/// The runs whose squares are summed in one go. Their digits then add up to less than 2²⁴.
const RUNS: usize = 1 << 13;
/// A sum of squares is cut into digits of this many bits, from 2⁻¹²⁰ up to the largest f32.
const DIGIT_BITS: i32 = 8;
const DIGITS: i32 = 31;

/// A flat array on an accelerator.
#[derive(Debug)]
pub(crate) struct ArrayBuffer {
    pub(super) dtype: DType,
    /// `None` if it is empty, which some devices cannot allocate.
    pub(super) array: Option<Array>,
}

impl ArrayBuffer {
    pub(super) fn of(array: Array) -> Self {
        Self { dtype: array.dtype(), array: Some(array) }
    }
}

impl View<'_, ArrayBuffer> {
    /// `None` if it has no elements.
    pub(super) fn array(&self) -> Result<Option<Array>> {
        let whole = self.buffer.array.as_ref().filter(|_| !self.range.is_empty());
        whole.map(|whole| whole.share().narrow(self.range.clone())).transpose()
    }
}

impl ViewMut<'_, ArrayBuffer> {
    /// Overwrites the elements with the first of `values`, unless there are none.
    pub(super) fn write(self, values: impl FnOnce() -> Result<Array>) -> Result<()> {
        let ArrayBuffer { dtype, array } = self.buffer;
        let Some(array) = array.as_mut().filter(|_| !self.range.is_empty()) else { return Ok(()) };
        array.write(self.range.start, values()?.narrow(0..self.range.len())?.cast(*dtype)?)
    }
}

/// An accelerator, and a count of the bytes that have come from it.
#[derive(Clone)]
pub(super) struct Arrays {
    pub(super) accelerator: Arc<dyn Accelerator>,
    pub(super) downloaded: Arc<AtomicU64>,
}

impl Arrays {
    pub(super) fn zeros(&self, dtype: DType, len: usize) -> Result<ArrayBuffer> {
        let array = (len > 0).then(|| self.accelerator.zeros(dtype, len)).transpose()?;
        Ok(ArrayBuffer { dtype, array })
    }

    pub(super) fn clear(&self, values: ViewMut<'_, ArrayBuffer>) -> Result<()> {
        let dtype = values.buffer.dtype;
        let len = values.range.len();
        values.write(|| self.accelerator.zeros(dtype, len))
    }

    pub(super) fn count(&self, bytes: usize) {
        self.downloaded.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub(super) fn read<E: Float>(&self, array: Array) -> Result<Vec<E>> {
        Error::expect_equal("type of a buffer's elements", E::DTYPE, array.dtype())?;
        self.count(array.bytes());
        let mut values = Vec::new();
        array.read(&mut |bytes| {
            values = bytemuck::pod_collect_to_vec(bytes);
            Ok(())
        })?;
        Ok(values)
    }

    pub(super) fn download<E: Float>(
        &self,
        from: View<'_, ArrayBuffer>,
    ) -> Result<Cow<'static, [E]>> {
        from.array()?.map_or(Ok(Vec::new()), |array| self.read(array)).map(Cow::Owned)
    }

    pub(super) fn upload<E: Float>(&self, values: &[E]) -> Result<Array> {
        self.accelerator.upload(E::DTYPE, bytemuck::cast_slice(values))
    }

    /// [`Device::sum_squares`](super::Device::sum_squares). The views are packed into the rows of a
    /// matrix, one run to a row, so that a model's many small tensors take few operations.
    pub(super) fn sum_squares(
        &self,
        views: &[View<'_, ArrayBuffer>],
        run: usize,
        each: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let pieces = views.iter().flat_map(|view| {
            let len = view.range.len();
            (0..len)
                .step_by(RUNS * run)
                .map(move |start| view.slice(start..len.min(start + RUNS * run)))
        });
        let mut pieces = pieces.peekable();
        let rows_of = |piece: &View<'_, ArrayBuffer>| piece.range.len().div_ceil(run);
        while pieces.peek().is_some() {
            let mut placed = Vec::new();
            let mut rows = 0;
            while let Some(piece) = pieces.next_if(|piece| rows + rows_of(piece) <= RUNS) {
                placed.push((rows * run, piece.array()?));
                rows += rows_of(&piece);
            }
            let mut matrix = self.accelerator.zeros(DType::F32, rows * run)?;
            for (start, piece) in placed {
                piece.map_or(Ok(()), |piece| matrix.write(start, piece))?;
            }
            self.add_exactly(sum_by_halves(matrix.reshape(&[rows, run])?.squared()?)?, each)?;
        }
        Ok(())
    }

    /// Calls `each` with a few numbers whose exact total is that of `terms`, which are not
    /// negative.
    ///
    /// Each term is cut into digits of base 256. Those are small integers, so the device adds them
    /// exactly in any order, and only one total for each place has to come to the host.
    fn add_exactly(&self, terms: Array, each: &mut dyn FnMut(f64)) -> Result<()> {
        let count = terms.len();
        let terms = terms.reshape(&[1, count])?;
        let base = 2f64.powi(DIGIT_BITS);
        let units = Vec::from_iter((0..DIGITS).map(|place| base.powi(place - DIGITS / 2)));
        let scales = Vec::from_iter(units.iter().map(|unit| unit.recip() as f32));
        let scales = self.upload(&scales)?.reshape(&[units.len(), 1])?;
        // An f32 this large is a multiple of the base, and the limit keeps it from overflowing.
        let limit = Operation::AtMost(2f32.powi(40));
        let whole = terms.share().times(scales)?.apply(limit)?.apply(Operation::Floor)?;
        let carried = whole.share().scale(base.recip())?.apply(Operation::Floor)?.scale(base)?;
        let totals = self.read::<f32>(whole.minus(carried)?.apply(Operation::SumRows)?)?;
        // That limit would hide a term that is not finite, which a plain sum shows.
        let plain = self.read::<f32>(terms.scale(1.0 / RUNS as f64)?.apply(Operation::SumRows)?)?;
        match plain.iter().all(|sum| sum.is_finite()) {
            true => {
                totals.iter().zip(units).for_each(|(&total, unit)| each(f64::from(total) * unit))
            }
            false => each(f64::NAN),
        }
        Ok(())
    }
}

/// The sum of each row, whose length is a power of two. A framework's own sum would add in an order
/// that depends on the number of rows, or on timing.
fn sum_by_halves(mut matrix: Array) -> Result<Array> {
    while let &[_, width] = matrix.shape()
        && width > 1
    {
        let left = matrix.share().narrow(0..width / 2)?;
        matrix = left.plus(matrix.narrow(width / 2..width)?)?;
    }
    Ok(matrix)
}

/// Takes the weights, the gradient and the state, changes that, and returns the new weights.
type ArrayRule<'a> = Box<dyn Fn(Array, Array, &mut [&mut Array]) -> Result<Array> + 'a>;

/// `rule` in operations on arrays, if it is one that has such a form.
pub(super) fn array_rule<'a, T: Real>(
    rule: &'a dyn UpdateRule<T>,
    update: &'a Update<'_>,
) -> Option<ArrayRule<'a>> {
    let rule = rule as &dyn Any;
    if let Some(adamw) = rule.downcast_ref::<AdamW>() {
        return Some(Box::new(|weights, gradient, state| {
            adamw.apply_to_arrays(update, weights, gradient, state)
        }));
    }
    let sgd = rule.downcast_ref::<Sgd>()?;
    Some(Box::new(|weights, gradient, state| sgd.apply_to_arrays(update, weights, gradient, state)))
}
