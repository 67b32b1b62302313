//! GPT-2 over bytes, in candle's stock layers, with its head tied to the token embedding.

use candle_core::{Module, Result, Tensor};
use candle_nn::ops::{layer_norm_slow, softmax};
use candle_nn::{Embedding, Init, LayerNorm, Linear, VarBuilder, linear};

const HEADS: usize = 4;

#[derive(Clone)]
pub(crate) struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    mix: Linear,
    widen: Linear,
    narrow: Linear,
}

#[derive(Clone)]
pub(crate) struct Gpt {
    tokens: Embedding,
    positions: Tensor,
    pub(crate) blocks: Vec<Block>,
    norm: LayerNorm,
}

/// `LayerNorm::forward` takes a fused path that has no backward pass.
fn normalize(x: &Tensor, norm: &LayerNorm) -> Result<Tensor> {
    layer_norm_slow(x, norm.weight(), norm.bias().expect("the norms are affine"), 1e-5)
}

impl Block {
    fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        let norm = |name| candle_nn::layer_norm(width, 1e-5, vars.pp(name));
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?],
            qkv: linear(width, 3 * width, vars.pp("qkv"))?,
            mix: linear(width, width, vars.pp("mix"))?,
            widen: linear(width, 4 * width, vars.pp("widen"))?,
            narrow: linear(4 * width, width, vars.pp("narrow"))?,
        })
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, length, width) = x.dims3()?;
        let qkv = x.apply(&self.qkv)?.reshape((batch, length, 3 * HEADS, width / HEADS))?;
        let part =
            |index: usize| qkv.narrow(2, index * HEADS, HEADS)?.transpose(1, 2)?.contiguous();
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / ((width / HEADS) as f64).sqrt())?;
        let future = Tensor::tril2(length, x.dtype(), x.device())?.affine(1e4, -1e4)?;
        let mixed = softmax(&scores.broadcast_add(&future)?, 3)?.matmul(&part(2)?)?;
        mixed.transpose(1, 2)?.reshape((batch, length, width))?.apply(&self.mix)
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&normalize(x, &self.norms[0])?)?)?;
        &x + normalize(&x, &self.norms[1])?.apply(&self.widen)?.gelu()?.apply(&self.narrow)?
    }
}

impl Gpt {
    pub(crate) fn new(
        layers: usize,
        width: usize,
        context: usize,
        vars: VarBuilder,
    ) -> Result<Self> {
        let table = |rows, name| {
            vars.get_with_hints((rows, width), name, Init::Randn { mean: 0.0, stdev: 0.02 })
        };
        let blocks = (0..layers).map(|index| Block::new(width, vars.pp("blocks").pp(index)));
        Ok(Self {
            tokens: Embedding::new(table(256, "tokens")?, width),
            positions: table(context, "positions")?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: candle_nn::layer_norm(width, 1e-5, vars.pp("norm"))?,
        })
    }

    pub(crate) fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        tokens.apply(&self.tokens)?.broadcast_add(&self.positions)
    }

    /// One row of logits per token.
    pub(crate) fn predict(&self, x: &Tensor) -> Result<Tensor> {
        normalize(x, &self.norm)?.flatten_to(1)?.matmul(&self.tokens.embeddings().t()?)
    }
}

impl Module for Gpt {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.predict(&self.blocks.iter().try_fold(self.embed(tokens)?, |x, block| x.apply(block))?)
    }
}
