//! Llama in nothing but candle's own operations: its `_slow` forms, or wherever asked, its fused ones.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::ops::{rms_norm, rms_norm_slow, softmax, softmax_last_dim};
use candle_nn::rotary_emb::{rope, rope_slow};
use candle_nn::{Init, VarBuilder, embedding, linear_no_bias, loss::cross_entropy};

use crate::llama::Config;

/// Which operations are fused, and so have no backward pass.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fused {
    pub(crate) block_norms: bool,
    pub(crate) last_norm: bool,
    pub(crate) rope: bool,
    pub(crate) softmax: bool,
}

/// The mean loss of each next token in `tokens`, `[batch, length + 1]`. The weights are looked up in
/// `vars` as they are needed, and the head is tied.
pub(crate) fn loss(
    config: &Config,
    vars: &VarBuilder,
    fused: Fused,
    tokens: &Tensor,
) -> Result<Tensor> {
    let batch = tokens.dim(0)?;
    let length = tokens.dim(1)? - 1;
    let head_width = config.head_width();
    let (cos, sin) = config.angles(length, vars.device())?;
    let future = Tensor::tril2(length, vars.dtype(), vars.device())?.log()?;
    let norm = |x: &Tensor, vars: VarBuilder, is_fused: bool| {
        let gain = vars.get_with_hints(config.hidden_size, "weight", Init::Const(1.0))?;
        let norm = if is_fused { rms_norm } else { rms_norm_slow };
        norm(x, &gain, config.rms_norm_eps as f32)
    };
    let turn =
        |x: Tensor| if fused.rope { rope(&x, &cos, &sin) } else { rope_slow(&x, &cos, &sin) };

    let table = embedding(config.vocab_size, config.hidden_size, vars.pp("model.embed_tokens"))?;
    let mut x = table.forward(&tokens.narrow(1, 0, length)?)?;
    for index in 0..config.num_hidden_layers {
        let vars = vars.pp("model.layers").pp(index);
        let linear = |x: &Tensor, outputs: usize, name: &str| {
            linear_no_bias(x.dim(D::Minus1)?, outputs, vars.pp(name))?.forward(x)
        };
        let normal = norm(&x, vars.pp("input_layernorm"), fused.block_norms)?;
        let heads = |count: usize, name: &str| {
            let rows = linear(&normal, count * head_width, name)?;
            rows.reshape((batch, length, count, head_width))?.transpose(1, 2)?.contiguous()
        };
        let repeat = |x: Tensor| {
            let copies = vec![x; config.num_attention_heads / config.num_key_value_heads];
            Tensor::cat(&copies, 2)?.reshape((batch, (), length, head_width))
        };
        let queries = turn(heads(config.num_attention_heads, "self_attn.q_proj")?)?;
        let keys = repeat(turn(heads(config.num_key_value_heads, "self_attn.k_proj")?)?)?;
        let values = repeat(heads(config.num_key_value_heads, "self_attn.v_proj")?)?;
        let scores =
            (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?.broadcast_add(&future)?;
        let weights = if fused.softmax { softmax_last_dim(&scores)? } else { softmax(&scores, 3)? };
        let attended = weights.matmul(&values)?.transpose(1, 2)?.reshape(x.shape())?;
        x = (linear(&attended, config.hidden_size, "self_attn.o_proj")? + x)?;

        let normal = norm(&x, vars.pp("post_attention_layernorm"), fused.block_norms)?;
        let gate = linear(&normal, config.intermediate_size, "mlp.gate_proj")?.silu()?;
        let inner = (gate * linear(&normal, config.intermediate_size, "mlp.up_proj")?)?;
        x = (linear(&inner, config.hidden_size, "mlp.down_proj")? + x)?;
    }
    let hidden = norm(&x, vars.pp("model.norm"), fused.last_norm)?.flatten_to(1)?;
    cross_entropy(
        &hidden.matmul(&table.embeddings().t()?)?,
        &tokens.narrow(1, 1, length)?.flatten_all()?,
    )
}
