//! A GPT over bytes, in burn's stock layers, with its head tied to the token embedding.

use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig};
use burn::prelude::{Device, Int, Module, Tensor};

#[derive(Module, Debug)]
pub(crate) struct Tables {
    pub(crate) tokens: Embedding,
    positions: Embedding,
}

#[derive(Module, Debug)]
pub(crate) struct Head {
    norm: LayerNorm,
    pub(crate) tokens: Embedding,
}

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    pub(crate) tables: Tables,
    pub(crate) blocks: Vec<TransformerEncoderLayer>,
    pub(crate) head: Head,
}

impl Tables {
    pub(crate) fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze()
    }
}

pub(crate) fn causal(block: &TransformerEncoderLayer, x: Tensor<3>) -> Tensor<3> {
    let [batch, length, _] = x.dims();
    let future = generate_autoregressive_mask(batch, length, &x.device());
    block.forward(x, None, Some(future))
}

impl Head {
    /// One row of logits per token.
    pub(crate) fn forward(&self, x: Tensor<3>) -> Tensor<2> {
        self.norm.forward(x).flatten(0, 1).matmul(self.tokens.weight.val().transpose())
    }
}

impl Gpt {
    pub(crate) fn new(
        layers: usize,
        width: usize,
        context: usize,
        dropout: f64,
        device: &Device,
    ) -> Self {
        let small = Initializer::Normal { mean: 0.0, std: 0.02 };
        let table =
            |rows| EmbeddingConfig::new(rows, width).with_initializer(small.clone()).init(device);
        let tables = Tables { tokens: table(256), positions: table(context) };
        let config = TransformerEncoderConfig::new(width, 4 * width, 4, layers);
        let blocks = config.with_norm_first(true).with_dropout(dropout).init(device).layers;
        let head =
            Head { norm: LayerNormConfig::new(width).init(device), tokens: tables.tokens.clone() };
        Self { tables, blocks, head }
    }
}
