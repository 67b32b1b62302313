//! All of [`candle_nn::ops`], with a backward pass for each.

use candle_core::shape::Dim;
use candle_core::{D, Module, Result, Tensor, bail};
pub use candle_nn::ops::*;

pub use super::dropout::{Dropout, dropout};
use super::layer_norm::LayerNorm;
pub use super::sdpa::sdpa;
use crate::kernels::{self, rows};

/// Applies an RMS norm over the last axis: it divides each row by its root mean square, and
/// multiplies it by the gain `alpha`. `eps` is added to the mean square.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::rms_norm(alpha.clone(), eps.into()).forward(xs)
}

/// Applies a layer norm over the last axis: it gives each row a mean of 0 and a variance of 1,
/// multiplies it by the gain `alpha` and adds the bias `beta`. `eps` is added to the variance.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    LayerNorm::new(alpha.clone(), beta.clone(), eps.into()).forward(xs)
}

/// Returns the softmax of `xs` along its last axis. Unlike candle's, it has a backward pass.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// Returns the softmax of `xs` along `dim`. Along the last axis it is fused on the CPU.
pub fn softmax<T: Dim>(xs: &Tensor, dim: T) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    if dim + 1 < xs.rank() || !kernels::can_run(&[xs]) {
        return candle_nn::ops::softmax(xs, dim);
    }
    kernels::apply(rows::Softmax { width: xs.dim(dim)? }, &[xs], xs.shape())
}

/// Applies the SiLU (swish) activation, x × sigmoid(x), to each element.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    if kernels::can_run(&[xs]) { kernels::apply(rows::Silu, &[xs], xs.shape()) } else { xs.silu() }
}

/// Returns the largest value of each square of `size` × `size` in
/// `[batch, channels, height, width]`, like PyTorch's `max_pool2d` with a stride of `size`. It
/// fails if no such square fits.
///
/// It replaces `Tensor::max_pool2d`, whose gradient is too small by a factor of `size`².
pub fn max_pool2d(xs: &Tensor, size: usize) -> Result<Tensor> {
    let (batch, channels, height, width) = xs.dims4()?;
    if !(1..=height.min(width)).contains(&size) {
        bail!("max_pool2d: squares of {size} do not fit the shape {:?}", xs.shape())
    }
    let rows = height / size;
    let columns = width / size;
    let covered = xs.narrow(2, 0, rows * size)?.narrow(3, 0, columns * size)?;
    let squares =
        covered.reshape((batch * channels * rows, size, columns, size))?.transpose(1, 2)?;
    let squares = squares.reshape((batch, channels, rows, columns, size * size))?;
    // Unlike `max`, this gives the gradient to only one of several equal values.
    squares.gather(&squares.argmax_keepdim(4)?, 4)?.squeeze(4)
}
