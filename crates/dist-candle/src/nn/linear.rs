//! The linear layer, with the names and first values of candle's.

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::kernels;
use crate::lora::LowRank;

/// A linear layer, like `torch.nn.Linear`. It is [`candle_nn::Linear`] with a faster backward pass,
/// which spends nothing on a constant weight. One that is built by
/// [`Lora::builder`](crate::Lora::builder) may have an adapter.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<LowRank>,
}

impl Linear {
    /// Creates a linear layer from a `weight` of the shape `[outputs, inputs]`, and an optional
    /// bias.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, adapter: None }
    }

    /// Returns the layer's weight, `[outputs, inputs]`, without any LoRA adapter's part.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Returns the layer's bias, if it has one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

fn project(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let tensors = Vec::from_iter([x, weight].into_iter().chain(bias));
    // candle broadcasts weights and biases of other shapes.
    let is_plain = weight.rank() == 2 && bias.is_none_or(|it| it.dims() == &weight.dims()[..1]);
    if !(is_plain && kernels::can_run(&tensors)) {
        return candle_nn::Linear::new(weight.clone(), bias.cloned()).forward(x);
    }
    let (outputs, inputs) = weight.dims2()?;
    if x.dim(D::Minus1)? != inputs {
        bail!("a linear layer of {inputs} inputs was given the shape {:?}", x.shape())
    }
    let shape = [&x.dims()[..x.rank() - 1], &[outputs]].concat();
    kernels::apply(kernels::linear::Linear { inputs, outputs }, &tensors, shape)
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let output = project(x, &self.weight, self.bias())?;
        let Some(LowRank { down, up, scale }) = &self.adapter else { return Ok(output) };
        let narrow = (project(&x.to_dtype(down.dtype())?, down, None)? * *scale)?;
        &output + project(&narrow, up, None)?.to_dtype(output.dtype())?
    }
}

/// Creates a linear layer from `in_dim` to `out_dim` features, whose `weight` and `bias` come from
/// `vb`.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Creates a linear layer from `in_dim` to `out_dim` features with no bias, whose `weight` comes
/// from `vb`.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Creates a linear layer as [`linear()`] does if `bias` is true, and otherwise as
/// [`linear_no_bias`] does.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let adapter = LowRank::of_layer(in_dim, out_dim, &vb)?;
    let layer = candle_nn::linear_b(in_dim, out_dim, bias, vb)?;
    Ok(Linear { weight: layer.weight().clone(), bias: layer.bias().cloned(), adapter })
}
