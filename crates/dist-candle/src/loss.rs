use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use dist_core::{Error, LossSum, Result};

use crate::host::{External, read};

/// A micro-batch's mean loss, as candle's loss functions return it.
///
/// Convert it from the tensor alone if every sample counts the same. Otherwise convert it from a
/// pair of the tensor and what it was divided by, such as the tokens that are not padding.
#[derive(Clone, Debug)]
pub struct MeanLoss {
    pub(crate) mean: Tensor,
    weight: Option<f64>,
}

impl From<Tensor> for MeanLoss {
    fn from(mean: Tensor) -> Self {
        Self { mean, weight: None }
    }
}

impl From<(Tensor, f64)> for MeanLoss {
    fn from((mean, weight): (Tensor, f64)) -> Self {
        Self { mean, weight: Some(weight) }
    }
}

impl MeanLoss {
    pub(crate) fn sum(&self, samples: usize) -> Result<LossSum> {
        let weight = self.weight.unwrap_or(samples as f64);
        read(&self.mean, |values| match values {
            // The mean of nothing is NaN, and counts for nothing.
            [_] if weight == 0.0 => Ok(LossSum::default()),
            &[mean] => Ok(LossSum { sum: f64::from(mean) * weight, weight }),
            _ => Err(Error::mismatch(
                "the loss",
                "one number",
                format_args!("{:?}", self.mean.dims()),
            )),
        })
    }

    /// The gradients of `loss_factor` × `sum`.
    pub(crate) fn backward(&self, sum: LossSum, loss_factor: f32) -> Result<GradStore> {
        if sum.weight == 0.0 {
            return Ok(GradStore::default());
        }
        let wide = self.mean.to_dtype(DType::F32);
        wide.and_then(|mean| (mean * (f64::from(loss_factor) * sum.weight))?.backward()).external()
    }
}
