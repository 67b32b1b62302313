//! Scaled dot-product attention.

use candle_core::{D, DType, Result, Tensor, bail};

use crate::kernels;
use crate::kernels::attention::{Attention, Mask};

/// Computes softmax(`q` × `k`ᵀ × `scale` + `mask`) × `v`, like PyTorch's
/// `scaled_dot_product_attention`. candle's own runs only on Metal, and only forward.
///
/// | argument | shape, or meaning |
/// |---|---|
/// | `q` | `[batch, heads, queries, width]` |
/// | `k`, `v` | `[batch, key heads, keys, width]`. Their heads are not repeated to match `q`'s, and `v` may have another width |
/// | `mask` | floats that are added to the scores, and broadcast to `[batch, heads, queries, keys]`. A query that sees no key gives zeros |
/// | `do_causal` | whether each query sees only the keys up to its own position. The queries are the last positions |
/// | `softcapping` | 1 for none, and otherwise the bound that tanh keeps the scores within |
///
/// On the CPU it keeps no scores for the backward pass, unless they are capped or the mask is
/// trained.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let (batch, heads, queries, width) = q.dims4()?;
    let (_, key_heads, keys, value_width) = v.dims4()?;
    let heads_fit = key_heads > 0 && heads % key_heads == 0;
    if !heads_fit || k.dims() != [batch, key_heads, keys, width] || v.dim(0)? != batch {
        bail!(
            "sdpa: q {:?}, k {:?} and v {:?} do not fit together",
            q.shape(),
            k.shape(),
            v.shape()
        )
    }
    if do_causal && queries > keys {
        bail!("sdpa: causal attention has {queries} queries, and only {keys} keys")
    }
    if !(softcapping.is_finite() && softcapping > 0.0) {
        bail!("sdpa: softcapping is {softcapping}; give a bound above 0, or 1 for none")
    }
    if let Some(mask) = mask {
        if !mask.dtype().is_float() {
            bail!(
                "sdpa: the mask is {:?}; give floats to add, 0 to see and -inf to hide",
                mask.dtype()
            )
        }
        mask.broadcast_as((batch, heads, queries, keys))?;
    }
    let mut attention = Attention {
        heads,
        heads_per_group: heads / key_heads,
        queries,
        keys,
        width,
        value_width,
        scale,
        is_causal: do_causal,
        mask: None,
    };
    if softcapping != 1.0 || mask.is_some_and(Tensor::track_op) || !kernels::can_run(&[q, k, v]) {
        return composed(&attention, [q, k, v], mask, softcapping.into());
    }
    attention.mask = mask.map(|mask| plain_mask(mask, keys)).transpose()?;
    kernels::apply(attention, &[q, k, v], (batch, heads, queries, value_width))
}

/// A copy of `mask` that has each key's element, and stays broadcast along the other axes.
fn plain_mask(mask: &Tensor, keys: usize) -> Result<Mask> {
    let mut dims = [1; 4];
    dims[4 - mask.rank()..].copy_from_slice(mask.dims());
    dims[3] = keys;
    let values = mask.broadcast_as(&dims)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    let stride = |axis: usize| if dims[axis] == 1 { 0 } else { dims[axis + 1..].iter().product() };
    Ok(Mask { values, strides: [0, 1, 2].map(stride) })
}

fn composed(
    attention: &Attention,
    [q, k, v]: [&Tensor; 3],
    mask: Option<&Tensor>,
    cap: f64,
) -> Result<Tensor> {
    let &Attention { heads, heads_per_group, queries, keys, width, value_width, .. } = attention;
    let batch = q.dim(0)?;
    let wide = if q.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let plain = |tensor: &Tensor| tensor.to_dtype(wide)?.contiguous();
    // The heads of a group stand one below the other, so the keys need not be repeated.
    let grouped = |columns| (batch, heads / heads_per_group, heads_per_group * queries, columns);
    let scores = plain(q)?.reshape(grouped(width))?.matmul(&plain(k)?.t()?)?;
    let mut scores = (scores.reshape((batch, heads, queries, keys))? * f64::from(attention.scale))?;
    if cap != 1.0 {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    if let Some(mask) = mask {
        scores = scores.broadcast_add(&mask.to_dtype(wide)?)?;
    }
    if attention.is_causal {
        let hidden = |index: usize| index % keys > keys - queries + index / keys;
        let future = (0..queries * keys).map(|it| if hidden(it) { f32::NEG_INFINITY } else { 0.0 });
        let future = Tensor::from_iter(future, q.device())?.reshape((queries, keys))?;
        scores = scores.broadcast_add(&future.to_dtype(wide)?)?;
    }
    // The two bounds change only a row that sees no key, which would otherwise be NaN.
    let shift = scores.detach().max_keepdim(D::Minus1)?.maximum(f32::MIN)?;
    let weights = scores.broadcast_sub(&shift)?.exp()?;
    let probabilities = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?.maximum(0.5)?)?;
    let output = probabilities.reshape(grouped(keys))?.matmul(&plain(v)?)?;
    output.reshape((batch, heads, queries, value_width))?.to_dtype(q.dtype())
}
