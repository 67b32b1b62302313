use std::collections::BTreeMap;
use std::fmt;

use dist_core::{
    BufferPool, Context, Error, Init, Layer, Mode, Real, Result, Stash, Tensor, ThreadPool,
};

use crate::arguments::only;
use crate::layers::CachedAttention;
use crate::{Embedding, Gpt};

type WithWeights<'a, T> = (Box<dyn Layer<T>>, Vec<&'a [T]>);

/// Runs a [`Gpt`] over one growing sequence, to write text. It keeps each block's keys and values,
/// so a token is computed once. Its logits have the bits of [`Gpt::layers`] on the whole sequence.
pub struct Decoder<'a, T: Real = f32> {
    gpt: Gpt,
    layers: Vec<WithWeights<'a, T>>,
    position: usize,
    buffers: BufferPool,
}

impl<T: Real> fmt::Debug for Decoder<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("gpt", &self.gpt)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

impl<'a, T: Real> Decoder<'a, T> {
    /// A decoder at the start of a sequence. `weights` has every parameter under its name.
    pub fn new(gpt: &Gpt, weights: &'a BTreeMap<String, Vec<T>>) -> Result<Self> {
        let mut layers = Vec::new();
        for layer in gpt.build(1, |linear, _| Ok(linear), Ok, CachedAttention::<T>::new)? {
            let mut own = Vec::new();
            for spec in layer.parameters() {
                let values = weights.get(&spec.name).map_or(&[][..], Vec::as_slice);
                let what = format_args!("number of weights in `{}`", spec.name);
                Error::expect_equal(what, spec.shape.iter().product(), values.len())?;
                own.push(values);
            }
            layers.push((layer, own));
        }
        Ok(Self { gpt: *gpt, layers, position: 0, buffers: BufferPool::default() })
    }

    /// How many more tokens fit the model's context.
    pub fn room(&self) -> usize {
        self.gpt.context - self.position
    }

    /// Appends `tokens`, and returns the logits of the token after them.
    pub fn feed(&mut self, threads: &ThreadPool, tokens: &[u32]) -> Result<Vec<T>> {
        let (Gpt { vocabulary, width, .. }, room) = (self.gpt, self.room());
        if !(1..=room).contains(&tokens.len()) {
            let expected = format_args!("at least 1 and at most {room}");
            return Err(Error::mismatch("Decoder: number of tokens", expected, tokens.len()));
        }
        let [(_, tables), blocks @ .., (head, head_weights)] = &self.layers[..] else {
            unreachable!("a GPT has an embedding and a head")
        };
        let context = Context::new(Mode::Evaluate, &self.buffers, threads);
        let run = |layer: &dyn Layer<T>, weights: &[&[T]], input: Tensor| {
            only("Decoder", layer.forward(&context, weights, vec![input], &mut Stash::new())?)
        };
        // To this embedding, the positions that are left are the whole table.
        let embedding = Embedding::new("wte", vocabulary, width, Init::Constant(0.0));
        let mut stream = run(
            &embedding.with_positions("wpe", room),
            &[tables[0], &tables[1][self.position * width..]],
            Tensor::from_slice(&self.buffers, &[1, tokens.len()], tokens)?,
        )?;
        for (layer, weights) in blocks {
            stream = run(&**layer, weights, stream)?;
        }
        self.position += tokens.len();
        let last = &stream.as_slice::<T>()?[(tokens.len() - 1) * width..];
        let last = Tensor::from_slice(&self.buffers, &[1, width], last)?;
        Ok(run(&**head, head_weights, last)?.as_slice()?.to_vec())
    }
}
