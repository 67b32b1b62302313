//! A convolutional network for 28 × 28 grey images, in candle's stock layers.

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::{BatchNorm, BatchNormConfig, Conv2d, Conv2dConfig, Linear, VarBuilder};
// `Tensor::max_pool2d` would pass back a quarter of the gradient.
use dist_candle::nn::ops::max_pool2d;

#[derive(Clone)]
pub(crate) struct Cnn {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    hidden: Linear,
    head: Linear,
}

impl Cnn {
    /// `width` is the first convolution's number of channels.
    pub(crate) fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        let padded = Conv2dConfig { padding: 1, ..Default::default() };
        Ok(Self {
            first: candle_nn::conv2d_no_bias(1, width, 3, padded, vars.pp("first"))?,
            norm: candle_nn::batch_norm(width, BatchNormConfig::default(), vars.pp("norm"))?,
            second: candle_nn::conv2d(width, 2 * width, 3, padded, vars.pp("second"))?,
            hidden: candle_nn::linear(2 * width * 7 * 7, 8 * width, vars.pp("hidden"))?,
            head: candle_nn::linear(8 * width, 10, vars.pp("head"))?,
        })
    }

    pub(crate) fn features(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        let x = max_pool2d(&images.apply(&self.first)?, 2)?.apply_t(&self.norm, train)?.relu()?;
        max_pool2d(&x.apply(&self.second)?, 2)?.relu()?.flatten_from(1)
    }

    pub(crate) fn classify(&self, features: &Tensor) -> Result<Tensor> {
        features.apply(&self.hidden)?.relu()?.apply(&self.head)
    }
}

impl ModuleT for Cnn {
    fn forward_t(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        self.classify(&self.features(images, train)?)
    }
}
