//! A convolutional network for 28 × 28 grey images, in burn's stock layers.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::{Device, Module, Tensor};
use burn::tensor::activation::relu;

#[derive(Module, Debug)]
pub(crate) struct Features {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    pool: MaxPool2d,
}

#[derive(Module, Debug)]
pub(crate) struct Classifier {
    hidden: Linear,
    head: Linear,
}

#[derive(Module, Debug)]
pub(crate) struct Cnn {
    pub(crate) features: Features,
    pub(crate) classifier: Classifier,
}

impl Features {
    pub(crate) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = relu(self.norm.forward(self.pool.forward(self.first.forward(images))));
        relu(self.pool.forward(self.second.forward(x))).flatten(1, 3)
    }
}

impl Classifier {
    pub(crate) fn forward(&self, features: Tensor<2>) -> Tensor<2> {
        self.head.forward(relu(self.hidden.forward(features)))
    }
}

impl Cnn {
    /// `width` is the first convolution's number of channels.
    pub(crate) fn new(width: usize, device: &Device) -> Self {
        let conv =
            |channels| Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same);
        let features = Features {
            first: conv([1, width]).with_bias(false).init(device),
            norm: BatchNormConfig::new(width).init(device),
            second: conv([width, 2 * width]).init(device),
            pool: MaxPool2dConfig::new([2, 2]).init(),
        };
        let hidden = LinearConfig::new(2 * width * 7 * 7, 8 * width).init(device);
        Self {
            features,
            classifier: Classifier { hidden, head: LinearConfig::new(8 * width, 10).init(device) },
        }
    }

    pub(crate) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.classifier.forward(self.features.forward(images))
    }
}
