use dist_core::{Error, Layer, Real, Result};

use super::{ModelOptions, normal, require_sizes, require_split};
use crate::{
    CausalAttention, Dropout, Embedding, ErfGelu, Gelu, LayerNorm, Linear, Relu, Residual,
    Sequential,
};

/// The activation function in the feed-forward layers of a [`Gpt`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// GELU in its tanh form, as in GPT-2: the layer [`Gelu`].
    Gelu,
    /// GELU in its erf form, which is PyTorch's default: the layer [`ErfGelu`].
    ErfGelu,
    /// `max(x, 0)`: the layer [`Relu`].
    Relu,
}

/// The configuration of a GPT-2, like `GPT2Config` in `transformers`. The model's parameters have
/// the names and layouts of Hugging Face's. Start from [`Gpt::tiny`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The number of transformer blocks.
    pub blocks: usize,
    /// The number of attention heads in each block, which must divide `width`.
    pub heads: usize,
    /// The width of the residual stream (`n_embd` in `transformers`).
    pub width: usize,
    /// The length of the longest sequence, in tokens (`n_positions` in `transformers`).
    pub context: usize,
    /// The width inside each feed-forward layer. `None` means 4 × `width`.
    pub hidden: Option<usize>,
    /// The activation function inside each feed-forward layer.
    pub activation: Activation,
    /// The number that the layer norms add to the variance.
    pub epsilon: f64,
    /// Whether the output head shares the token embedding's weight. If not, its weight is
    /// `lm_head.weight`.
    pub tied: bool,
    /// The standard deviation of the initial weights. At 0 none are drawn, which saves time if they
    /// will be loaded.
    pub deviation: f64,
    /// The probability of dropout at the end of each residual branch.
    pub dropout: f64,
    /// The probability of dropout after the embedding. `None` means the value of `dropout`.
    pub embedding_dropout: Option<f64>,
    /// The probability of dropout on the attention probabilities.
    pub attention_dropout: f64,
}

impl Gpt {
    /// Returns the configuration of `gpt-tiny`, a GPT over bytes with 834,304 parameters: 4 blocks,
    /// 4 heads, a width of 128, a context of 64 and no dropout.
    pub fn tiny() -> Self {
        Self {
            vocabulary: 256,
            blocks: 4,
            heads: 4,
            width: 128,
            context: 64,
            hidden: None,
            activation: Activation::Gelu,
            epsilon: 1e-5,
            tied: true,
            deviation: 0.02,
            dropout: 0.0,
            embedding_dropout: None,
            attention_dropout: 0.0,
        }
    }

    /// Builds the model, from `u32` tokens `[samples, length]` to logits
    /// `[samples, length, vocabulary]`: the embedding, two layers per block, and the head. It fails
    /// if [`Gpt::validate`] does.
    pub fn layers<T: Real>(&self) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.layers_with(&ModelOptions::default())
    }

    /// Builds the layers as [`Gpt::layers`] does, with the LoRA adapters or the tensor parallelism
    /// that `options` asks for. A LoRA target that names no linear layer is an error.
    pub fn layers_with<T: Real>(&self, options: &ModelOptions) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.build(options, |attention| attention)
    }

    /// Builds this rank's layers with each block split among `group` for tensor parallelism:
    /// attention by heads, and the feed-forward layer by hidden units. The embedding, the norms and
    /// the head are replicated. It fails unless the group's size divides both numbers.
    #[cfg(feature = "comm")]
    pub fn split_layers<T: Real>(
        &self,
        group: &dist_comm::Group,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.layers_with(&ModelOptions::default().with_tensor_group(group))
    }

    pub(super) fn build<T: Real, A: Layer<T> + 'static>(
        &self,
        options: &ModelOptions,
        attend: impl Fn(CausalAttention) -> A,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        let (rank, ranks) = options.rank_and_ranks();
        self.validate(ranks)?;
        let Self { vocabulary, blocks, heads, width, context, .. } = *self;
        let (hidden, init) = (self.hidden.unwrap_or(4 * width), normal(self.deviation));
        let norm = |name: &str| LayerNorm::new(name, width).with_epsilon(self.epsilon);
        let ending = |layers: Sequential<T>, dropout: f64| -> Result<_> {
            Ok(if dropout > 0.0 { layers.then(Dropout::new(dropout)?) } else { layers })
        };
        let mut attention = CausalAttention::new(heads / ranks).on_rank(rank);
        if self.attention_dropout > 0.0 {
            attention = attention.with_dropout(Dropout::new(self.attention_dropout)?);
        }
        // What writes to the residual stream starts smaller, so that depth does not grow its variance.
        let residual_init = normal(self.deviation / (2.0 * blocks as f64).sqrt());

        let embedding =
            Embedding::new("wte", vocabulary, width, init).with_positions("wpe", context);
        let embedding = ending(
            Sequential::new().then(embedding),
            self.embedding_dropout.unwrap_or(self.dropout),
        )?;
        let mut layers: Vec<Box<dyn Layer<T>>> = vec![Box::new(embedding)];
        for block in 0..blocks {
            let name = |part: &str| format!("h.{block}.{part}");
            let attention = Sequential::new()
                .then(norm(&name("ln_1")))
                .then(options.inward(
                    Linear::new(name("attn.c_attn"), width, 3 * width).with_init(init),
                    3,
                )?)
                .then(attend(attention))
                .then(options.outward(
                    Linear::new(name("attn.c_proj"), width, width).with_init(residual_init),
                )?);
            let widened = Sequential::new().then(norm(&name("ln_2"))).then(
                options.inward(Linear::new(name("mlp.c_fc"), width, hidden).with_init(init), 1)?,
            );
            let activated = match self.activation {
                Activation::Gelu => widened.then(Gelu),
                Activation::ErfGelu => widened.then(ErfGelu),
                Activation::Relu => widened.then(Relu),
            };
            let narrowing = Linear::new(name("mlp.c_proj"), hidden, width).with_init(residual_init);
            layers.push(Box::new(Residual(ending(attention, self.dropout)?)));
            layers.push(Box::new(Residual(ending(
                activated.then(options.outward(narrowing)?),
                self.dropout,
            )?)));
        }
        let head = Linear::new(if self.tied { "wte" } else { "lm_head" }, width, vocabulary);
        let head = head.with_init(init).without_bias().transposed();
        layers.push(Box::new(Sequential::new().then(norm("ln_f")).then(head)));
        options.finish(layers)
    }

    /// Fails if a setting is out of range, or unless `ranks`, the number of tensor-parallel ranks,
    /// divides both the number of heads and the feed-forward width.
    pub fn validate(&self, ranks: usize) -> Result<()> {
        require_sizes(&[
            ("vocabulary", self.vocabulary, 1 << 24),
            ("layers", self.blocks, 1 << 12),
            ("heads", self.heads, 1 << 20),
            ("width", self.width, 1 << 20),
            ("context", self.context, 1 << 24),
            ("hidden width", self.hidden.unwrap_or(1), 1 << 22),
        ])?;
        if !self.width.is_multiple_of(self.heads) {
            let expected = format_args!("a multiple of the {} heads", self.heads);
            return Err(Error::mismatch("width", expected, self.width));
        }
        let hidden = self.hidden.unwrap_or(4 * self.width);
        require_split(&[("heads", self.heads), ("hidden width", hidden)], ranks)?;
        if !(self.epsilon.is_finite() && self.epsilon >= 0.0) {
            return Err(Error::mismatch("the norms' epsilon", "at least 0", self.epsilon));
        }
        let dropouts = [self.dropout, self.attention_dropout].into_iter();
        dropouts.chain(self.embedding_dropout).try_for_each(|it| Dropout::new(it).map(drop))
    }
}
