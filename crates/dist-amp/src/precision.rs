use std::fmt;
use std::str::FromStr;

use dist_core::{BufferPool, DType, Error, Float, Real, Result, Tensor, bf16, f16};
use serde::{Deserialize, Serialize};

/// The type in which weights, activations and activation gradients are held between computations.
/// Arithmetic, weight gradients and master weights are always in full precision.
///
/// It prints as `f32`, `bf16` or `f16`, and parses from those in any letter case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[non_exhaustive]
pub enum Precision {
    /// Full precision, the default: nothing is rounded or copied. An `f64` model stays in `f64`.
    #[default]
    F32,
    /// bfloat16, which has the range of f32 and 8 significant bits. It needs no loss scaling.
    BF16,
    /// IEEE half precision, which has 11 significant bits between 6·10⁻⁵ and 65,504. It needs a
    /// [`LossScaler`](crate::LossScaler).
    F16,
}

impl Precision {
    /// The element type of the tensors that [`Precision::narrow`] makes of f32 ones.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::BF16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    /// Rounds the f32 tensors to this precision, as the gradients of a loss must be. The others
    /// pass through.
    pub fn narrow(self, pool: &BufferPool, mut tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        for tensor in &mut tensors {
            self.narrow_tensor(pool, tensor)?;
        }
        Ok(tensors)
    }

    /// Turns the tensors of this precision into f32, as the inputs of a loss must be. The others
    /// pass through.
    pub fn widen(self, pool: &BufferPool, mut tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        for tensor in &mut tensors {
            self.widen_tensor(pool, tensor)?;
        }
        Ok(tensors)
    }

    /// Returns whether the tensor changed its type.
    pub(crate) fn narrow_tensor(self, pool: &BufferPool, tensor: &mut Tensor) -> Result<bool> {
        *tensor = match (self, tensor.dtype()) {
            (Self::BF16, DType::F32) => converted(pool, tensor, bf16::narrow)?,
            (Self::F16, DType::F32) => converted(pool, tensor, f16::narrow)?,
            _ => return Ok(false),
        };
        Ok(true)
    }

    pub(crate) fn widen_tensor(self, pool: &BufferPool, tensor: &mut Tensor) -> Result<()> {
        *tensor = match (self, tensor.dtype()) {
            (Self::BF16, DType::BF16) => converted(pool, tensor, bf16::widen)?,
            (Self::F16, DType::F16) => converted(pool, tensor, f16::widen)?,
            _ => return Ok(()),
        };
        Ok(())
    }

    /// Whether `tensor` is f32 and would come back from this precision with the same bits.
    pub(crate) fn holds_exactly(self, tensor: &Tensor) -> bool {
        match (self, tensor.dtype() == DType::F32) {
            (Self::BF16, true) => tensor.as_slice().is_ok_and(survives::<bf16>),
            (Self::F16, true) => tensor.as_slice().is_ok_and(survives::<f16>),
            _ => false,
        }
    }

    /// Fails unless a model that computes in `T` can be held in this precision.
    pub fn check_model<T: Real>(self) -> Result<()> {
        if self == Self::F32 || T::DTYPE == DType::F32 {
            return Ok(());
        }
        Err(Error::mismatch(format_args!("master weights of {self} training"), "f32", T::DTYPE))
    }
}

fn converted<From: Float, To: Float>(
    pool: &BufferPool,
    tensor: &Tensor,
    convert: fn(&[From], &mut [To]),
) -> Result<Tensor> {
    let mut result = Tensor::scratch::<To>(pool, tensor.shape())?;
    convert(tensor.as_slice()?, result.as_slice_mut()?);
    Ok(result)
}

fn survives<H: Float<Wide = f32>>(values: &[f32]) -> bool {
    const CHUNK: usize = 512;
    let (mut narrow, mut wide) = ([H::default(); CHUNK], [0.0; CHUNK]);
    values.chunks(CHUNK).all(|chunk| {
        let (narrow, wide) = (&mut narrow[..chunk.len()], &mut wide[..chunk.len()]);
        H::narrow(chunk, narrow);
        H::widen(narrow, wide);
        bytemuck::cast_slice::<f32, u32>(chunk) == bytemuck::cast_slice::<f32, u32>(wide)
    })
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dtype().fmt(f)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = |precision: &Self| precision.dtype().name().eq_ignore_ascii_case(text);
        let unknown = || Error::mismatch("precision", "f32, bf16 or f16", format!("{text:?}"));
        [Self::F32, Self::BF16, Self::F16].into_iter().find(named).ok_or_else(unknown)
    }
}

impl TryFrom<String> for Precision {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
