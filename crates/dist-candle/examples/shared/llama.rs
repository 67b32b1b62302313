//! Llama, as SmolLM2 uses it, under the names that `transformers` gives its weights.

use candle_core::{Device, Module, Result, Tensor, bail};
use dist_candle::nn::loss::linear_cross_entropy;
use dist_candle::nn::ops::{sdpa, silu};
use dist_candle::nn::rotary_emb::rope;
use dist_candle::nn::{
    Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm,
};
use serde::Deserialize;

/// What is read of `config.json`.
#[derive(Clone, Deserialize)]
pub(crate) struct Config {
    pub(crate) model_type: String,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) num_key_value_heads: usize,
    pub(crate) rms_norm_eps: f64,
    pub(crate) rope_theta: f32,
    pub(crate) rope_scaling: Option<serde_json::Value>,
    pub(crate) tie_word_embeddings: bool,
}

impl Config {
    pub(crate) fn head_width(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    /// The cosines and sines that RoPE turns the first `length` positions by.
    pub(crate) fn angles(&self, length: usize, device: &Device) -> Result<(Tensor, Tensor)> {
        let half = self.head_width() / 2;
        let frequency = |pair: usize| self.rope_theta.powf(pair as f32 / half as f32).recip();
        let angles = (0..length * half).map(|at| (at / half) as f32 * frequency(at % half));
        let angles = Tensor::from_iter(angles, device)?.reshape((length, half))?;
        Ok((angles.cos()?, angles.sin()?))
    }
}

struct Block {
    attention_norm: RmsNorm,
    queries: Linear,
    keys: Linear,
    values: Linear,
    mix: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(config: &Config, vars: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let key_width = config.num_key_value_heads * config.head_width();
        let norm = |name| rms_norm(width, config.rms_norm_eps, vars.pp(name));
        let linear = |inputs, outputs, name| linear_no_bias(inputs, outputs, vars.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            queries: linear(width, width, "self_attn.q_proj")?,
            keys: linear(width, key_width, "self_attn.k_proj")?,
            values: linear(width, key_width, "self_attn.v_proj")?,
            mix: linear(width, width, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(width, inner, "mlp.gate_proj")?,
            up: linear(width, inner, "mlp.up_proj")?,
            down: linear(inner, width, "mlp.down_proj")?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let head_width = 2 * cos.dim(1)?;
        let normal = x.apply(&self.attention_norm)?;
        let heads =
            |layer| normal.apply(layer)?.reshape((batch, length, (), head_width))?.transpose(1, 2);
        let queries = rope(&heads(&self.queries)?, cos, sin)?;
        let keys = rope(&heads(&self.keys)?, cos, sin)?;
        let scale = (head_width as f32).sqrt().recip();
        let attended = sdpa(&queries, &keys, &heads(&self.values)?, None, true, scale, 1.0)?;
        let x = (x + attended.transpose(1, 2)?.reshape(x.shape())?.apply(&self.mix)?)?;

        let normal = x.apply(&self.mlp_norm)?;
        x + (silu(&normal.apply(&self.gate)?)? * normal.apply(&self.up)?)?.apply(&self.down)?
    }
}

pub(crate) struct Llama {
    config: Config,
    tokens: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Tensor,
}

impl Llama {
    pub(crate) fn new(config: &Config, vars: VarBuilder) -> Result<Self> {
        if config.model_type != "llama" || config.rope_scaling.is_some() {
            bail!("this example takes the model type `llama`, with no rope_scaling")
        }
        let table = (config.vocab_size, config.hidden_size);
        let tokens = embedding(table.0, table.1, vars.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => tokens.embeddings().clone(),
            false => vars.get(table, "lm_head.weight")?,
        };
        let block = |index| Block::new(config, vars.pp("model.layers").pp(index));
        Ok(Self {
            config: config.clone(),
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: rms_norm(config.hidden_size, config.rms_norm_eps, vars.pp("model.norm"))?,
            tokens,
            head,
        })
    }

    /// The mean loss of the tokens that have one, and their number. Each sample is its tokens, and
    /// for each whether predicting it counts.
    pub(crate) fn loss(&self, samples: &[(Vec<u32>, Vec<bool>)]) -> Result<(Tensor, f64)> {
        let device = self.head.device();
        let length = samples.iter().map(|(tokens, _)| tokens.len()).max().unwrap_or(1) - 1;
        // Padding comes last, where no token with a loss can attend to it.
        let mut inputs = vec![0; samples.len() * length];
        let mut rows = Vec::new();
        let mut targets = Vec::new();
        for (sample, (tokens, has_loss)) in samples.iter().enumerate() {
            for next in 1..tokens.len() {
                let row = sample * length + next - 1;
                inputs[row] = tokens[next - 1];
                if has_loss[next] {
                    rows.push(row as u32);
                    targets.push(tokens[next]);
                }
            }
        }
        let count = targets.len() as f64;

        let (cos, sin) = self.config.angles(length, device)?;
        let mut x =
            self.tokens.forward(&Tensor::from_vec(inputs, (samples.len(), length), device)?)?;
        for block in &self.blocks {
            x = block.forward(&x, &cos, &sin)?;
        }
        let hidden =
            x.flatten_to(1)?.index_select(&Tensor::new(rows, device)?, 0)?.apply(&self.norm)?;
        Ok((linear_cross_entropy(&hidden, &self.head, &Tensor::new(targets, device)?)?, count))
    }
}
