use std::ops::Range;

use half::{bf16, f16};

use crate::{DType, Error, Float, Real, Result};

/// A borrowed slice of weights, held either in the model's type `T` or in 16 bits.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Weights<'a, T = f32> {
    /// The weights are in full precision, the type that the model computes in.
    Full(&'a [T]),
    /// The weights are held in bf16.
    BF16(&'a [bf16]),
    /// The weights are held in f16.
    F16(&'a [f16]),
}

impl<T: Real> Weights<'_, T> {
    /// Returns the type that the weights are held in.
    pub fn dtype(self) -> DType {
        match self {
            Self::Full(_) => T::DTYPE,
            Self::BF16(_) => DType::BF16,
            Self::F16(_) => DType::F16,
        }
    }

    /// Returns the number of weights in the slice.
    pub fn len(self) -> usize {
        match self {
            Self::Full(values) => values.len(),
            Self::BF16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }

    /// Returns whether the slice has no weights.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Returns a range of the weights, such as those of one parameter.
    ///
    /// # Panics
    /// If `range` is out of bounds, as indexing a slice does.
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Full(values) => Self::Full(&values[range]),
            Self::BF16(values) => Self::BF16(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
        }
    }

    /// Writes the weights' exact values to `wide`, as when 16-bit weights are loaded into the
    /// master copy. It fails if the lengths differ, or if the weights are 16-bit and `T` is not
    /// f32.
    pub fn widen_into(self, wide: &mut [T]) -> Result<()> {
        Error::expect_equal("room for the widened weights", self.len(), wide.len())?;
        match self {
            Self::Full(values) => wide.copy_from_slice(values),
            _ if T::DTYPE != DType::F32 => {
                let what = format_args!("master weights of {} training", self.dtype());
                return Err(Error::mismatch(what, "f32", T::DTYPE));
            }
            Self::BF16(values) => bf16::widen(values, bytemuck::cast_slice_mut(wide)),
            Self::F16(values) => f16::widen(values, bytemuck::cast_slice_mut(wide)),
        }
        Ok(())
    }
}
