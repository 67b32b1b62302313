//! Layer norm and RMS norm as modules, with the names and first values of candle's.

use candle_core::{D, Module, Result, Tensor, bail};
pub use candle_nn::LayerNormConfig;
use candle_nn::VarBuilder;

use crate::kernels::{self, norm::Norm};

/// Layer normalization over the last axis, like `torch.nn.LayerNorm`. It is
/// [`candle_nn::LayerNorm`] with a backward pass.
#[derive(Clone, Debug)]
pub struct LayerNorm(candle_nn::LayerNorm);

impl LayerNorm {
    /// Creates a layer norm with the gain `weight` and this `bias`. `eps` is added to the variance.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }

    /// Creates a layer norm with the gain `weight` and no bias. `eps` is added to the variance.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
    }

    /// Creates an RMS norm with the gain `weight`: it subtracts no mean and has no bias.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, eps))
    }

    /// Returns the gain, which multiplies each normalized row.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// Returns the bias that is added after the gain, if the norm has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    /// Returns the ε that is added to the variance before its root is taken.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// Returns whether the norm subtracts each row's mean, which an RMS norm does not.
    pub fn remove_mean(&self) -> bool {
        self.0.remove_mean()
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let width = x.dim(D::Minus1)?;
        let inputs = Vec::from_iter([x, self.weight()].into_iter().chain(self.bias()));
        if let Some(other) = inputs[1..].iter().find(|weight| weight.dims() != [width]) {
            bail!("a norm over {:?} has a weight of the shape {:?}", x.shape(), other.shape())
        }
        if kernels::can_run(&inputs) {
            let kernel =
                Norm { width, epsilon: self.eps() as f32, removes_mean: self.remove_mean() };
            return kernels::apply(kernel, &inputs, x.shape());
        }
        // candle's module takes its fused path only if it has a bias.
        let normal = match self.remove_mean() {
            true => Self::new_no_bias(self.weight().clone(), self.eps()).0.forward(x)?,
            false => self.0.forward(x)?,
        };
        match self.bias().filter(|_| self.remove_mean()) {
            Some(bias) => normal.broadcast_add(bias),
            None => Ok(normal),
        }
    }
}

/// Creates a layer norm over a last axis of `size`, whose `weight` and `bias` come from `vb`.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm)
}

/// Creates a layer norm with no bias over a last axis of `size`, whose `weight` comes from `vb`.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm)
}

/// RMS normalization over the last axis, like `torch.nn.RMSNorm`. It is [`candle_nn::RmsNorm`] with
/// a backward pass.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// Creates an RMS norm with the gain `weight`. `eps` is added to the mean square.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// Converts the RMS norm to a [`LayerNorm`] that subtracts no mean, and so computes the same.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// Returns the gain, which multiplies each normalized row.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// Returns the ε that is added to the mean square before its root is taken.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// Normalizes `x`, exactly as `forward` does. It is here for code written for candle, where
    /// only this method has a backward pass.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// Creates an RMS norm over a last axis of `size`, whose `weight` comes from `vb`.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, vb).map(|norm| RmsNorm(LayerNorm(norm.into_inner())))
}
