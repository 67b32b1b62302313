use std::collections::BTreeMap;
use std::fmt;

use dist_core::{
    BufferPool, Context, Error, Init, Layer, Mode, Real, Result, Stash, Tensor, ThreadPool, Weights,
};

use super::{Gpt, Llama, ModelOptions};
use crate::arguments::{only, widened};
use crate::layers::{CachedAttention, Embedding};
use crate::losses::CrossEntropy;

/// The most tokens that go through the layers together, which bounds the memory for a long prompt.
const MAX_TOKENS: usize = 512;

type WithWeights<'a, T> = (Box<dyn Layer<T>>, Vec<Weights<'a, T>>);

/// Runs a [`Gpt`] or a [`Llama`] over one growing sequence, to generate text. It caches each
/// block's keys and values, so a token is computed once. Its logits are bit for bit those that the
/// model's layers give on the whole sequence.
pub struct Decoder<'a, T: Real = f32> {
    /// `None` for a Llama, whose layers are told the positions.
    gpt: Option<Gpt>,
    layers: Vec<WithWeights<'a, T>>,
    position: usize,
    context: usize,
    buffers: BufferPool,
}

impl<T: Real> fmt::Debug for Decoder<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("position", &self.position).finish_non_exhaustive()
    }
}

impl<'a, T: Real> Decoder<'a, T> {
    /// Creates a decoder for `gpt` at the start of a sequence. `weights` has every parameter under
    /// its name; one that is missing or of the wrong size is an error.
    pub fn new(gpt: &Gpt, weights: &'a BTreeMap<String, Vec<T>>) -> Result<Self> {
        let find = |name: &str| Some(Weights::Full(&weights.get(name)?[..]));
        Self::of_gpt(gpt, &ModelOptions::default(), find)
    }

    /// Creates a decoder for a GPT that may have LoRA adapters. `find` gives a parameter's weights
    /// by its name; one that is missing or of the wrong size is an error. Weights in 16 bits are
    /// widened for every token, so it is faster to give them in full precision.
    pub fn of_gpt(
        gpt: &Gpt,
        options: &ModelOptions,
        find: impl Fn(&str) -> Option<Weights<'a, T>>,
    ) -> Result<Self> {
        Self::over(gpt.build(options, CachedAttention::<T>::new)?, Some(*gpt), gpt.context, find)
    }

    /// Creates a decoder for a Llama that may have LoRA adapters. `find` gives a parameter's
    /// weights by its name; one that is missing or of the wrong size is an error. Weights in 16
    /// bits are read as they are.
    pub fn of_llama(
        llama: &Llama,
        options: &ModelOptions,
        find: impl Fn(&str) -> Option<Weights<'a, T>>,
    ) -> Result<Self> {
        Self::over(llama.build(options, true)?, None, llama.context, find)
    }

    fn over(
        bare: Vec<Box<dyn Layer<T>>>,
        gpt: Option<Gpt>,
        context: usize,
        find: impl Fn(&str) -> Option<Weights<'a, T>>,
    ) -> Result<Self> {
        let mut layers = Vec::new();
        for layer in bare {
            let mut own = Vec::new();
            for spec in layer.parameters() {
                let values = find(&spec.name).unwrap_or(Weights::Full(&[]));
                let what = format_args!("number of weights in `{}`", spec.name);
                Error::expect_equal(what, spec.shape.iter().product(), values.len())?;
                own.push(values);
            }
            layers.push((layer, own));
        }
        // Attention's scratch grows with the sequence, so old sizes are not worth keeping for long.
        Ok(Self { gpt, layers, position: 0, context, buffers: BufferPool::new(256 << 20) })
    }

    /// Returns how many more tokens fit in the model's context.
    pub fn room(&self) -> usize {
        self.context - self.position
    }

    /// Appends `tokens` to the sequence, and returns the logits for the token after them. It fails
    /// if `tokens` is empty, is longer than [`Decoder::room`], or has one outside the vocabulary.
    pub fn feed(&mut self, threads: &ThreadPool, tokens: &[u32]) -> Result<Vec<T>> {
        let room = self.room();
        if !(1..=room).contains(&tokens.len()) {
            let expected = format_args!("at least 1 and at most {room}");
            return Err(Error::mismatch("Decoder: number of tokens", expected, tokens.len()));
        }
        let context = Context::new(Mode::Evaluate, &self.buffers, threads);
        let mut logits = Vec::new();
        for tokens in tokens.chunks(MAX_TOKENS) {
            logits = match &self.gpt {
                Some(gpt) => self.through_gpt(gpt, &context, tokens)?,
                None => self.through_llama(&context, tokens)?,
            };
            self.position += tokens.len();
        }
        Ok(only("Decoder", logits)?.as_slice()?.to_vec())
    }

    fn through_gpt(&self, gpt: &Gpt, context: &Context<'_>, tokens: &[u32]) -> Result<Vec<Tensor>> {
        let Gpt { vocabulary, width, .. } = *gpt;
        let [(_, tables), blocks @ .., (head, head_weights)] = &self.layers[..] else {
            unreachable!("a GPT has an embedding and a head")
        };
        // To this embedding, the positions that are left are the whole table.
        let embedding = Embedding::new("wte", vocabulary, width, Init::Constant(0.0));
        let mut stream = run(
            &embedding.with_positions("wpe", self.room()),
            context,
            &[tables[0], tables[1].slice(self.position * width..tables[1].len())],
            vec![Tensor::from_slice(&self.buffers, &[1, tokens.len()], tokens)?],
        )?;
        for (layer, weights) in blocks {
            stream = run(&**layer, context, weights, stream)?;
        }
        let stream = only("Decoder", stream)?;
        let last = &stream.as_slice::<T>()?[(tokens.len() - 1) * width..];
        run(
            &**head,
            context,
            head_weights,
            vec![Tensor::from_slice(&self.buffers, &[1, width], last)?],
        )
    }

    fn through_llama(&self, context: &Context<'_>, tokens: &[u32]) -> Result<Vec<Tensor>> {
        let positions = Vec::from_iter((self.position as u32..).take(tokens.len()));
        // Only a token with a label reaches the head.
        let mut labels = vec![CrossEntropy::IGNORE; tokens.len()];
        labels[tokens.len() - 1] = 0;
        let tensor = |values: &[u32]| Tensor::from_slice(&self.buffers, &[values.len()], values);
        let inputs = vec![tensor(tokens)?, tensor(&positions)?, tensor(&labels)?];
        self.layers
            .iter()
            .try_fold(inputs, |inputs, (layer, weights)| run(&**layer, context, weights, inputs))
    }
}

fn run<T: Real>(
    layer: &dyn Layer<T>,
    context: &Context<'_>,
    weights: &[Weights<'_, T>],
    inputs: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    if let Some(layer) = layer.as_narrow() {
        return layer.forward_narrow(context, weights, inputs, &mut Stash::new());
    }
    let weights = weights.iter().map(|&weights| widened(weights)).collect::<Result<Vec<_>>>()?;
    let slices = Vec::from_iter(weights.iter().map(|weights| &weights[..]));
    layer.forward(context, &slices, inputs, &mut Stash::new())
}
