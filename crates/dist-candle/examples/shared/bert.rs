//! BERT, under the names that `transformers` gives its weights. It has dropout on the hidden states,
//! and none on the attention's probabilities.

use candle_core::{D, IndexOp, Result, Tensor, bail};
use dist_candle::nn::loss::cross_entropy;
use dist_candle::nn::ops::sdpa;
use dist_candle::nn::{
    Dropout, Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear,
};
use serde::Deserialize;

/// What is read of `config.json`.
#[derive(Deserialize)]
pub(crate) struct Config {
    model_type: String,
    hidden_act: String,
    vocab_size: usize,
    pub(crate) hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
    hidden_dropout_prob: f32,
}

/// The end of each half of a block: a linear layer, dropout, the residual and a norm.
struct Output {
    dense: Linear,
    dropout: Dropout,
    norm: LayerNorm,
}

impl Output {
    fn new(config: &Config, inputs: usize, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            dense: linear(inputs, config.hidden_size, vars.pp("dense"))?,
            dropout: Dropout::new(config.hidden_dropout_prob),
            norm: layer_norm(config.hidden_size, config.layer_norm_eps, vars.pp("LayerNorm"))?,
        })
    }

    fn forward(&self, x: &Tensor, residual: &Tensor, train: bool) -> Result<Tensor> {
        (x.apply(&self.dense)?.apply_t(&self.dropout, train)? + residual)?.apply(&self.norm)
    }
}

struct Block {
    head_width: usize,
    queries: Linear,
    keys: Linear,
    values: Linear,
    after_attention: Output,
    widen: Linear,
    output: Output,
}

impl Block {
    fn new(config: &Config, vars: VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let projection = |name| linear(width, width, vars.pp("attention.self").pp(name));
        Ok(Self {
            head_width: width / config.num_attention_heads,
            queries: projection("query")?,
            keys: projection("key")?,
            values: projection("value")?,
            after_attention: Output::new(config, width, vars.pp("attention.output"))?,
            widen: linear(width, config.intermediate_size, vars.pp("intermediate.dense"))?,
            output: Output::new(config, config.intermediate_size, vars.pp("output"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, train: bool) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads =
            |layer| x.apply(layer)?.reshape((batch, length, (), self.head_width))?.transpose(1, 2);
        let queries = heads(&self.queries)?;
        let keys = heads(&self.keys)?;
        let scale = (self.head_width as f32).sqrt().recip();
        let attended = sdpa(&queries, &keys, &heads(&self.values)?, Some(mask), false, scale, 1.0)?;
        let attended = attended.transpose(1, 2)?.reshape(x.shape())?;
        let x = self.after_attention.forward(&attended, x, train)?;
        self.output.forward(&x.apply(&self.widen)?.gelu_erf()?, &x, train)
    }
}

pub(crate) struct Bert {
    words: Embedding,
    positions: Tensor,
    token_types: Tensor,
    norm: LayerNorm,
    dropout: Dropout,
    blocks: Vec<Block>,
}

impl Bert {
    pub(crate) fn new(config: &Config, vars: VarBuilder) -> Result<Self> {
        if config.model_type != "bert" || config.hidden_act != "gelu" {
            bail!("this example takes the model type `bert`, with the activation `gelu`")
        }
        // A model that was saved with a head has the rest under this name.
        let has_head = vars.contains_tensor("bert.embeddings.word_embeddings.weight");
        let vars = if has_head { vars.pp("bert") } else { vars };
        let width = config.hidden_size;
        let tables = vars.pp("embeddings");
        let block = |index| Block::new(config, vars.pp("encoder.layer").pp(index));
        Ok(Self {
            words: embedding(config.vocab_size, width, tables.pp("word_embeddings"))?,
            positions: tables
                .get((config.max_position_embeddings, width), "position_embeddings.weight")?,
            token_types: tables
                .get((config.type_vocab_size, width), "token_type_embeddings.weight")?,
            norm: layer_norm(width, config.layer_norm_eps, tables.pp("LayerNorm"))?,
            dropout: Dropout::new(config.hidden_dropout_prob),
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
        })
    }

    /// For each text, the mean of its tokens' last hidden states.
    pub(crate) fn encode(&self, texts: &[&[u32]], train: bool) -> Result<Tensor> {
        let device = self.positions.device();
        let length = texts.iter().map(|text| text.len()).max().unwrap_or(0);
        let padded = texts.iter().flat_map(|text| (0..length).map(|at| text.get(at)));
        let tokens = Tensor::from_iter(padded.clone().map(|it| it.copied().unwrap_or(0)), device)?;
        let is_real = Tensor::from_iter(padded.map(|it| f32::from(it.is_some())), device)?;
        // The logarithm is 0 for a token, and −∞ for padding.
        let mask = is_real.log()?.reshape((texts.len(), 1, 1, length))?;

        let x = tokens.reshape((texts.len(), length))?.apply(&self.words)?;
        let x = x.broadcast_add(&self.token_types.get(0)?)?;
        let x = x.broadcast_add(&self.positions.narrow(0, 0, length)?)?;
        let mut x = x.apply(&self.norm)?.apply_t(&self.dropout, train)?;
        for block in &self.blocks {
            x = block.forward(&x, &mask, train)?;
        }
        let is_real = is_real.reshape((texts.len(), length, 1))?;
        x.broadcast_mul(&is_real)?.sum(1)?.broadcast_div(&is_real.sum(1)?)
    }
}

/// Each of the `pairs`, `[pairs, 2, width]`, has the embeddings of a query and of its passage. Every
/// query must pick its own passage from all of them, by their cosines.
pub(crate) fn in_batch_loss(pairs: &Tensor) -> Result<Tensor> {
    const SHARPNESS: f64 = 20.0;
    let units = pairs.broadcast_div(&pairs.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?)?;
    let scores = (units.i((.., 0))?.matmul(&units.i((.., 1))?.t()?)? * SHARPNESS)?;
    cross_entropy(&scores, &Tensor::arange(0, pairs.dim(0)? as u32, pairs.device())?)
}
