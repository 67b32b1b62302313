//! Rotary position embeddings with a backward pass.
//!
//! `cos` and `sin` are `[positions, width ÷ 2]`, or have the batch as a further first axis. They
//! may have more positions than the input, which need not be contiguous.

use candle_core::{D, Result, Tensor, bail};
pub use candle_nn::rotary_emb::{rope_i_slow, rope_slow};

use crate::kernels::{self, rope::Rope};

/// Applies rotary position embeddings to `xs`, `[batch, heads, positions, width]`. It pairs the two
/// halves of each row, as Llama does. `cos` and `sin` are `[positions, width ÷ 2]`, or have the
/// batch as a further first axis.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, heads, positions, width) = xs.dims4()?;
    let rope = Rope { width, heads, positions, has_heads_first: true, is_interleaved: false };
    rotate(rope, xs, cos, sin)
}

/// Applies interleaved rotary position embeddings to `xs`, `[batch, heads, positions, width]`. It
/// pairs neighbouring elements of each row. `cos` and `sin` are `[positions, width ÷ 2]`, or have
/// the batch as a further first axis.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, heads, positions, width) = xs.dims4()?;
    let rope = Rope { width, heads, positions, has_heads_first: true, is_interleaved: true };
    rotate(rope, xs, cos, sin)
}

/// Applies rotary position embeddings as [`rope`] does, to `xs` of the shape
/// `[batch, positions, heads, width]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (_, positions, heads, width) = xs.dims4()?;
    let rope = Rope { width, heads, positions, has_heads_first: false, is_interleaved: false };
    rotate(rope, xs, cos, sin)
}

fn rotate(rope: Rope, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let batch = xs.dim(0)?;
    let fits = match *cos.dims() {
        [positions, half] => positions >= rope.positions && 2 * half == rope.width,
        [samples, positions, half] => {
            samples == batch && positions >= rope.positions && 2 * half == rope.width
        }
        _ => false,
    };
    if !fits || cos.dims() != sin.dims() {
        bail!("rope: cos {:?} and sin {:?} do not fit {:?}", cos.shape(), sin.shape(), xs.shape())
    }
    let cos = cos.narrow(D::Minus2, 0, rope.positions)?;
    let sin = sin.narrow(D::Minus2, 0, rope.positions)?;
    if kernels::can_run(&[xs, &cos, &sin]) && !cos.track_op() && !sin.track_op() {
        return kernels::apply(rope, &[xs, &cos, &sin], xs.shape());
    }
    composed(&rope, xs, &cos, &sin)
}

fn composed(rope: &Rope, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let half = rope.width / 2;
    // The two members of each pair get an axis of their own.
    let (row, pair_axis) = if rope.is_interleaved { ([half, 2], 4) } else { ([2, half], 3) };
    let pairs = xs.reshape([&xs.dims()[..3], &row].concat())?;
    let first = pairs.get_on_dim(pair_axis, 0)?;
    let second = pairs.get_on_dim(pair_axis, 1)?;
    let head_axis = cos.rank() - if rope.has_heads_first { 2 } else { 1 };
    let cos = cos.unsqueeze(head_axis)?.to_dtype(xs.dtype())?;
    let sin = sin.unsqueeze(head_axis)?.to_dtype(xs.dtype())?;
    let turned = [
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (first.broadcast_mul(&sin)? + second.broadcast_mul(&cos)?)?,
    ];
    Tensor::stack(&turned, pair_axis)?.reshape(xs.shape())
}
