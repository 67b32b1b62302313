use dist_core::{Buffer, Error, Float, Real, Result, Weights, bf16, f16};

use crate::Precision;

#[derive(Debug)]
enum Storage {
    Master,
    BF16(Buffer<bf16>),
    F16(Buffer<f16>),
}

/// The 16-bit copy of a flat slice of master weights, which the forward and backward passes read.
/// Under [`Precision::F32`] it holds nothing, and lends the master weights themselves.
///
/// Values flow only from the master to the copy, so the copy is never saved or loaded. Call
/// [`WorkingCopy::refresh`] whenever the master changes: after each step, and after each load.
#[derive(Debug)]
pub struct WorkingCopy {
    len: usize,
    storage: Storage,
}

impl WorkingCopy {
    /// Creates a copy of `master` that is rounded to `precision`. It fails if the precision is
    /// 16-bit and `master` is not f32.
    pub fn new<T: Real>(precision: Precision, master: &[T]) -> Result<Self> {
        let len = master.len();
        let storage = match precision {
            Precision::F32 => Storage::Master,
            Precision::BF16 => Storage::BF16(Buffer::zeros(len)?),
            Precision::F16 => Storage::F16(Buffer::zeros(len)?),
        };
        let mut copy = Self { len, storage };
        copy.refresh(master)?;
        Ok(copy)
    }

    /// Rounds `master` into the copy. It fails if `master` has another length than at first, or if
    /// the copy is 16-bit and `master` is not f32.
    pub fn refresh<T: Real>(&mut self, master: &[T]) -> Result<()> {
        Error::expect_equal("number of master weights", self.len, master.len())?;
        match &mut self.storage {
            Storage::Master => {}
            Storage::BF16(copy) => {
                Precision::BF16.check_model::<T>()?;
                bf16::narrow(bytemuck::cast_slice(master), copy);
            }
            Storage::F16(copy) => {
                Precision::F16.check_model::<T>()?;
                f16::narrow(bytemuck::cast_slice(master), copy);
            }
        }
        Ok(())
    }

    /// The weights to compute with: the copy as last refreshed, or `master` if there is no copy.
    pub fn weights<'a, T: Real>(&'a self, master: &'a [T]) -> Weights<'a, T> {
        match &self.storage {
            Storage::Master => Weights::Full(master),
            Storage::BF16(copy) => Weights::BF16(copy),
            Storage::F16(copy) => Weights::F16(copy),
        }
    }
}
