use std::sync::{Arc, Mutex};

use dist_core::{BufferPool, Error, Layer, Real, Result, Tensor};

use super::{ModelOptions, normal, require_sizes, require_split};
use crate::layers::llama::{
    Attention, FeedForward, Head, Heads, LastNorm, RmsNorm, Rope, RopeScaling, Rotations,
    TokenEmbedding,
};
use crate::layers::{Dropout, Linear};
use crate::losses::CrossEntropy;

const EMBEDDING: &str = "model.embed_tokens";

/// The configuration of a model with Llama's architecture, which Mistral, Qwen2, Qwen3 and SmolLM2
/// have too. Its parameters have the names and layouts of Hugging Face's.
///
/// Its [layers](Llama::layers) take what [`Llama::inputs`] makes, and end with the loss, which
/// [`OwnLoss`](crate::OwnLoss) passes to a trainer. So the logits of a whole micro-batch need never
/// exist, and none are computed for a token that has no loss.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Llama {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The number of transformer blocks.
    pub blocks: usize,
    /// The width of the residual stream (`hidden_size` in `transformers`).
    pub width: usize,
    /// The width inside each feed-forward layer (`intermediate_size` in `transformers`).
    pub hidden: usize,
    /// The number of query heads in each block.
    pub heads: usize,
    /// The number of key and value heads in each block, for grouped-query attention. It must divide
    /// `heads`.
    pub key_value_heads: usize,
    /// The width of each attention head, which must be even (`head_dim` in `transformers`).
    pub head_width: usize,
    /// The length of the longest sequence, in tokens (`max_position_embeddings` in `transformers`).
    pub context: usize,
    /// The rotary position embedding (RoPE) of queries and keys.
    pub rope: Rope,
    /// The sliding attention window of each block from the first: how many tokens a token sees,
    /// itself included. With `None`, and in the blocks past the end of this list, it sees all
    /// before it.
    pub windows: Vec<Option<usize>>,
    /// Whether the projections to queries, keys and values have biases.
    pub query_key_value_bias: bool,
    /// Whether attention's output projection, `o_proj`, has a bias.
    pub output_bias: bool,
    /// Whether the feed-forward layers have biases.
    pub feed_forward_bias: bool,
    /// Whether each head's queries and keys are normalised before they are rotated.
    pub query_key_norms: bool,
    /// The number that the RMS norms add to the mean square (`rms_norm_eps` in `transformers`).
    pub epsilon: f64,
    /// Whether the output head shares the token embedding's weight. If not, its weight is
    /// `lm_head.weight`.
    pub tied: bool,
    /// A token whose embedding gets no gradient from being looked up, as with PyTorch's
    /// `padding_idx`.
    pub padding: Option<u32>,
    /// The probability of dropout on the attention probabilities.
    pub attention_dropout: f64,
    /// The standard deviation of the initial weights. At 0 none are drawn, which saves time if they
    /// will be loaded.
    pub deviation: f64,
}

impl Llama {
    /// Returns the configuration of a Llama over bytes with 106,816 parameters. Change its fields
    /// to describe any other.
    pub fn tiny() -> Self {
        Self {
            vocabulary: 256,
            blocks: 2,
            width: 64,
            hidden: 128,
            heads: 4,
            key_value_heads: 2,
            head_width: 16,
            context: 256,
            rope: Rope { theta: 10_000.0, scaling: RopeScaling::None },
            windows: Vec::new(),
            query_key_value_bias: false,
            output_bias: false,
            feed_forward_bias: false,
            query_key_norms: false,
            epsilon: 1e-6,
            tied: false,
            padding: None,
            attention_dropout: 0.0,
            deviation: 0.02,
        }
    }

    /// Packs a micro-batch's samples end to end as the model's inputs, with no padding. No sample
    /// attends to another.
    ///
    /// A sample is its tokens, and a mask that says for each whether the model is to predict it; it
    /// is an error if their lengths differ. The result is three `u32` tensors with an element for
    /// every token but each sample's last: the token, its position in the sample, and the next
    /// token or [`CrossEntropy::IGNORE`].
    pub fn inputs<'a>(
        samples: impl IntoIterator<Item = (&'a [u32], &'a [bool])>,
        pool: &BufferPool,
    ) -> Result<Vec<Tensor>> {
        let mut columns = [Vec::new(), Vec::new(), Vec::new()];
        for (tokens, has_loss) in samples {
            Error::expect_equal("length of a sample's mask", tokens.len(), has_loss.len())?;
            for next in 1..tokens.len() {
                let label = if has_loss[next] { tokens[next] } else { CrossEntropy::IGNORE };
                let row = [tokens[next - 1], next as u32 - 1, label];
                columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            }
        }
        columns.iter().map(|column| Tensor::from_slice(pool, &[column.len()], column)).collect()
    }

    /// Builds the model: the embedding, two layers per block, the last norm, and the head with the
    /// loss. It fails if [`Llama::validate`] does.
    pub fn layers<T: Real>(&self) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.layers_with(&ModelOptions::default())
    }

    /// Builds the layers as [`Llama::layers`] does, with the LoRA adapters or the tensor
    /// parallelism that `options` asks for. A LoRA target that names no linear layer is an error.
    pub fn layers_with<T: Real>(&self, options: &ModelOptions) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.build(options, false)
    }

    /// A decoder's layers keep their keys and values, and end with the logits.
    pub(super) fn build<T: Real>(
        &self,
        options: &ModelOptions,
        is_decoder: bool,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        let (rank, ranks) = options.rank_and_ranks();
        self.validate(ranks)?;
        let Self { vocabulary, width, hidden, head_width, context, padding, epsilon, .. } = *self;
        let init = normal(self.deviation);
        let rotations = Arc::new(Rotations::new(&self.rope, head_width));
        let dropout = (self.attention_dropout > 0.0)
            .then(|| Dropout::new(self.attention_dropout))
            .transpose()?;

        let name = EMBEDDING.to_owned();
        let embedding = TokenEmbedding { name, vocabulary, width, context, padding, init };
        let mut layers: Vec<Box<dyn Layer<T>>> = vec![Box::new(embedding)];
        for block in 0..self.blocks {
            let name = |part: &str| format!("model.layers.{block}.{part}");
            let norm = |part: &str, width| RmsNorm { name: name(part), width, epsilon };
            let linear = |part: &str, inputs, outputs, has_bias: bool| {
                let linear = Linear::new(name(part), inputs, outputs).with_init(init).transposed();
                if has_bias { linear } else { linear.without_bias() }
            };
            let to_heads = |part: &str, heads: usize| {
                options
                    .inward(linear(part, width, heads * head_width, self.query_key_value_bias), 1)
            };
            let from_heads =
                linear("self_attn.o_proj", self.heads * head_width, width, self.output_bias);
            let head_norms =
                ["self_attn.q_norm", "self_attn.k_norm"].map(|part| norm(part, head_width));
            layers.push(Box::new(Attention {
                norm: norm("input_layernorm", width),
                linears: [
                    to_heads("self_attn.q_proj", self.heads)?,
                    to_heads("self_attn.k_proj", self.key_value_heads)?,
                    to_heads("self_attn.v_proj", self.key_value_heads)?,
                    options.outward(from_heads)?,
                ],
                head_norms: if self.query_key_norms { head_norms.into() } else { Vec::new() },
                heads: Heads {
                    queries: self.heads / ranks,
                    groups: self.key_value_heads / ranks,
                    width: head_width,
                    first: rank * self.heads / ranks,
                    window: self.windows.get(block).copied().flatten(),
                    dropout,
                    rotations: rotations.clone(),
                },
                cache: is_decoder.then(Mutex::default),
            }));
            let has_bias = self.feed_forward_bias;
            layers.push(Box::new(FeedForward {
                norm: norm("post_attention_layernorm", width),
                linears: [
                    options.inward(linear("mlp.gate_proj", width, hidden, has_bias), 1)?,
                    options.inward(linear("mlp.up_proj", width, hidden, has_bias), 1)?,
                    options.outward(linear("mlp.down_proj", hidden, width, has_bias))?,
                ],
            }));
        }
        layers.push(Box::new(LastNorm(RmsNorm { name: "model.norm".into(), width, epsilon })));
        let name = if self.tied { EMBEDDING } else { "lm_head" }.to_owned();
        layers.push(Box::new(Head { name, vocabulary, width, init, gives_logits: is_decoder }));
        options.finish(layers)
    }

    /// Fails if a setting is out of range, or unless `ranks`, the number of tensor-parallel ranks,
    /// divides both the number of key and value heads and the feed-forward width.
    pub fn validate(&self, ranks: usize) -> Result<()> {
        let narrowest_window = self.windows.iter().flatten().min().copied();
        require_sizes(&[
            ("vocabulary", self.vocabulary, 1 << 24),
            ("layers", self.blocks, 1 << 12),
            ("width", self.width, 1 << 20),
            ("hidden width", self.hidden, 1 << 22),
            ("heads", self.heads, 1 << 12),
            ("heads of keys and values", self.key_value_heads, self.heads),
            ("head width", self.head_width, 1 << 12),
            ("context", self.context, 1 << 24),
            ("sliding window", narrowest_window.unwrap_or(1), usize::MAX),
        ])?;
        if !self.heads.is_multiple_of(self.key_value_heads) {
            let expected =
                format_args!("a multiple of the {} heads of keys and values", self.key_value_heads);
            return Err(Error::mismatch("heads", expected, self.heads));
        }
        if !self.head_width.is_multiple_of(2) {
            return Err(Error::mismatch("head width", "an even number", self.head_width));
        }
        require_split(
            &[("heads of keys and values", self.key_value_heads), ("hidden width", self.hidden)],
            ranks,
        )?;
        if !(self.epsilon.is_finite() && self.epsilon >= 0.0) {
            return Err(Error::mismatch("the norms' epsilon", "at least 0", self.epsilon));
        }
        self.rope.validate()?;
        Dropout::new(self.attention_dropout).map(drop)
    }
}
