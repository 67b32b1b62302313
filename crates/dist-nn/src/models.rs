use dist_core::{Error, Init, Layer, Real, Result};

use crate::{
    CausalAttention, Conv2d, Dropout, Embedding, Flatten, Gelu, LayerNorm, Linear, Pool2d, Relu,
    Residual, Sequential,
};

/// The sizes of a GPT-2, whose parameters have the names and layouts of Hugging Face's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gpt {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The number of transformer blocks.
    pub blocks: usize,
    /// Attention heads per block.
    pub heads: usize,
    /// The width of the residual stream.
    pub width: usize,
    /// The longest sequence.
    pub context: usize,
    /// Dropout after the embedding and at the end of each residual branch.
    pub dropout: f64,
}

impl Gpt {
    /// `gpt-tiny`: a GPT over bytes with 834,304 parameters.
    pub fn tiny() -> Self {
        Self { vocabulary: 256, blocks: 4, heads: 4, width: 128, context: 64, dropout: 0.0 }
    }

    /// The model, from `u32` tokens `[samples, length]` to logits `[samples, length, vocabulary]`:
    /// the embedding, two layers per block, and the head, whose weight is tied to the embedding's.
    pub fn layers<T: Real>(&self) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.build(1, |linear, _| Ok(linear), Ok)
    }

    /// [`Gpt::layers`] with each block split among `group`: attention by heads, and the
    /// feed-forward layer by hidden units. The embedding, the norms and the head are replicated.
    #[cfg(feature = "comm")]
    pub fn split_layers<T: Real>(
        &self,
        group: &dist_comm::Group,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        match group.size() {
            1 => self.layers(),
            ranks => self.build(
                ranks,
                |linear, runs| linear.split_columns(group, runs),
                |linear| linear.split_rows(group),
            ),
        }
    }

    fn build<T: Real>(
        &self,
        ranks: usize,
        columns: impl Fn(Linear, usize) -> Result<Linear>,
        rows: impl Fn(Linear) -> Result<Linear>,
    ) -> Result<Vec<Box<dyn Layer<T>>>> {
        self.validate(ranks)?;
        let Self { vocabulary, blocks, heads, width, context, .. } = *self;
        let dropout = Dropout::new(self.dropout)?;
        let ending =
            |layers: Sequential<T>| if self.dropout > 0.0 { layers.then(dropout) } else { layers };
        let init = Init::Normal { std: 0.02 };
        // What writes to the residual stream starts smaller, so that depth does not grow its variance.
        let residual_init = Init::Normal { std: 0.02 / (2.0 * blocks as f64).sqrt() };

        let embedding =
            Embedding::new("wte", vocabulary, width, init).with_positions("wpe", context);
        let mut layers: Vec<Box<dyn Layer<T>>> =
            vec![Box::new(ending(Sequential::new().then(embedding)))];
        for block in 0..blocks {
            let name = |part: &str| format!("h.{block}.{part}");
            let attention = Sequential::new()
                .then(LayerNorm::new(name("ln_1"), width))
                .then(columns(
                    Linear::new(name("attn.c_attn"), width, 3 * width).with_init(init),
                    3,
                )?)
                .then(CausalAttention::new(heads / ranks))
                .then(rows(
                    Linear::new(name("attn.c_proj"), width, width).with_init(residual_init),
                )?);
            let feed_forward = Sequential::new()
                .then(LayerNorm::new(name("ln_2"), width))
                .then(columns(Linear::new(name("mlp.c_fc"), width, 4 * width).with_init(init), 1)?)
                .then(Gelu)
                .then(rows(
                    Linear::new(name("mlp.c_proj"), 4 * width, width).with_init(residual_init),
                )?);
            layers.push(Box::new(Residual(ending(attention))));
            layers.push(Box::new(Residual(ending(feed_forward))));
        }
        let head =
            Linear::new("wte", width, vocabulary).with_init(init).without_bias().transposed();
        layers.push(Box::new(Sequential::new().then(LayerNorm::new("ln_f", width)).then(head)));
        Ok(layers)
    }

    /// Checks the sizes, and that this many tensor-parallel ranks can share the heads.
    pub fn validate(&self, ranks: usize) -> Result<()> {
        for (name, size, most) in [
            ("vocabulary", self.vocabulary, 1 << 24),
            ("layers", self.blocks, 1 << 12),
            ("heads", self.heads, 1 << 20),
            ("width", self.width, 1 << 20),
            ("context", self.context, 1 << 24),
        ] {
            if !(1..=most).contains(&size) {
                return Err(Error::mismatch(name, format_args!("1 to {most}"), size));
            }
        }
        if !self.width.is_multiple_of(self.heads) {
            let expected = format_args!("a multiple of the {} heads", self.heads);
            return Err(Error::mismatch("width", expected, self.width));
        }
        if !self.heads.is_multiple_of(ranks) {
            let expected = format_args!("a multiple of the {ranks} tensor-parallel ranks");
            return Err(Error::mismatch("heads", expected, self.heads));
        }
        Ok(())
    }
}

/// A classifier with hidden layers of 256 and 128, for samples of `features` values in any shape.
pub fn mlp<T: Real>(features: usize, classes: usize) -> Vec<Box<dyn Layer<T>>> {
    vec![
        Box::new(
            Sequential::new().then(Flatten).then(Linear::new("fc1", features, 256)).then(Relu),
        ),
        Box::new(Sequential::new().then(Linear::new("fc2", 256, 128)).then(Relu)),
        Box::new(Linear::new("fc3", 128, classes)),
    ]
}

/// A classifier for images of `[channels, height, width]`, at least 4 × 4: two rounds of 3 × 3
/// convolution (32 and 64 channels) and 2 × 2 max pooling, then a hidden layer of 128.
pub fn cnn<T: Real>(image: [usize; 3], classes: usize) -> Result<Vec<Box<dyn Layer<T>>>> {
    let [channels, height, width] = image;
    if height < 4 || width < 4 {
        return Err(Error::mismatch(
            "cnn: image size",
            "at least 4 × 4",
            format!("{height} × {width}"),
        ));
    }
    let round = |name: &str, inputs, outputs| {
        let convolution = Conv2d::new(name, inputs, outputs, 3).with_padding(1);
        Box::new(Sequential::new().then(convolution).then(Pool2d::max(2)).then(Relu))
    };
    let features = dist_core::element_count(&[64, height / 4, width / 4])?;
    Ok(vec![
        round("conv1", channels, 32),
        round("conv2", 32, 64),
        Box::new(
            Sequential::new().then(Flatten).then(Linear::new("fc1", features, 128)).then(Relu),
        ),
        Box::new(Linear::new("fc2", 128, classes)),
    ])
}
