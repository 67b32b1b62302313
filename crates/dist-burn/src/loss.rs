use burn::prelude::Tensor;
use burn::tensor::{FloatDType, Gradients};
use dist_core::{Error, LossSum, Result};

use crate::host::read;

/// A micro-batch's mean loss, as burn's loss modules return it.
///
/// Convert it from the tensor alone if every sample counts the same. Otherwise convert it from a
/// pair of the tensor and what it was divided by, such as the tokens that are not padding.
#[derive(Clone, Debug)]
pub struct MeanLoss(Tensor<1>, Option<f64>);

impl From<Tensor<1>> for MeanLoss {
    fn from(mean: Tensor<1>) -> Self {
        Self(mean, None)
    }
}

impl From<(Tensor<1>, f64)> for MeanLoss {
    fn from((mean, weight): (Tensor<1>, f64)) -> Self {
        Self(mean, Some(weight))
    }
}

impl MeanLoss {
    /// Whether it depends on a tensor that requires a gradient.
    pub(crate) fn is_tracked(&self) -> bool {
        self.0.is_tracked()
    }

    /// The summed loss, and the gradients of `loss_factor` × that if it depends on anything
    /// tracked.
    pub(crate) fn backward(
        self,
        samples: usize,
        loss_factor: f32,
    ) -> Result<(LossSum, Option<Gradients>)> {
        let (mean, weight) = (self.0, self.1.unwrap_or(samples as f64));
        Error::expect_equal("shape of the loss", [1], mean.dims())?;
        // The mean of nothing is NaN, and counts for nothing.
        if weight == 0.0 {
            return Ok((LossSum::default(), None));
        }
        let sum = read(mean.clone(), |value| Ok(f64::from(value[0]) * weight))?;
        let scaled = mean.cast(FloatDType::F32) * (f64::from(loss_factor) * weight);
        Ok((LossSum { sum, weight }, scaled.is_tracked().then(|| scaled.backward())))
    }
}
