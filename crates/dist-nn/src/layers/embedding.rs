use dist_core::{Context, Error, Init, Layer, ParameterSpec, Real, Result, Stash, Tensor, kernels};

use crate::arguments::{check_gradient, check_gradient_slices, check_slices, extents, only};

/// An embedding table, like PyTorch's `nn.Embedding`. It looks up `u32` tokens of shape
/// `[samples, length]` in `NAME.weight`, which is `[vocabulary, width]`, and optionally adds a
/// learned vector per position. The forward pass fails on a token outside the vocabulary.
#[derive(Clone, Debug)]
pub struct Embedding {
    name: String,
    vocabulary: usize,
    width: usize,
    init: Init,
    positions: Option<(String, usize)>,
}

impl Embedding {
    /// Creates an embedding of `vocabulary` vectors of `width` values, whose initial weights are
    /// drawn with `init`.
    pub fn new(name: impl Into<String>, vocabulary: usize, width: usize, init: Init) -> Self {
        Self { name: name.into(), vocabulary, width, init, positions: None }
    }

    /// Adds learned position embeddings: a second table, `name.weight`, of shape
    /// `[context, width]`. The forward pass then fails on sequences of more than `context` tokens.
    pub fn with_positions(self, name: impl Into<String>, context: usize) -> Self {
        Self { positions: Some((name.into(), context)), ..self }
    }

    fn tables(&self) -> impl Iterator<Item = (&String, usize)> {
        let positions = self.positions.iter().map(|(name, context)| (name, *context));
        std::iter::once((&self.name, self.vocabulary)).chain(positions)
    }

    /// The elements of each table.
    fn lengths(&self) -> Result<Vec<usize>> {
        if self.width == 0 {
            return Err(Error::invalid(&self.name, "a width of 0"));
        }
        Ok(self.tables().map(|(_, rows)| rows.saturating_mul(self.width)).collect())
    }

    fn row(&self, index: usize) -> std::ops::Range<usize> {
        index * self.width..(index + 1) * self.width
    }
}

impl<T: Real> Layer<T> for Embedding {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let spec = |(name, rows)| {
            ParameterSpec::new(format!("{name}.weight"), &[rows, self.width], self.init)
        };
        self.tables().map(spec).collect()
    }

    fn cost(&self) -> f64 {
        self.width as f64
    }

    fn skips_frozen_gradients(&self) -> bool {
        true
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        check_slices(&self.name, weights, &self.lengths()?)?;
        let input = only(&self.name, inputs)?;
        let [samples, length] = extents(&self.name, &input, ["samples", "length"])?;
        if let Some((name, context)) = self.positions.as_ref().filter(|(_, most)| length > *most) {
            let what = format_args!("{name}: sequence length");
            return Err(Error::mismatch(what, format_args!("at most {context}"), length));
        }
        let mut output = Tensor::scratch::<T>(context.buffers, &[samples, length, self.width])?;
        let rows = output.as_slice_mut::<T>()?.chunks_exact_mut(self.width);
        for (index, (row, &token)) in rows.zip(input.as_slice::<u32>()?).enumerate() {
            if token as usize >= self.vocabulary {
                let what = format_args!("{}: token", self.name);
                return Err(Error::mismatch(what, format!("less than {}", self.vocabulary), token));
            }
            row.copy_from_slice(&weights[0][self.row(token as usize)]);
            if let Some(positions) = weights.get(1) {
                kernels::add(row, &positions[self.row(index % length)]);
            }
        }
        stash.push_exact(input);
        Ok(vec![output])
    }

    fn backward_input(
        &self,
        _: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let (gradient, tokens) = (only(&self.name, output_gradients)?, stash.pop()?);
        check_gradient(&self.name, &gradient, &[tokens.shape(), &[self.width]].concat())?;
        stash.push_exact(tokens);
        stash.push_exact(gradient);
        Ok(Vec::new())
    }

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &self.lengths()?)?;
        let (gradient, tokens) = (stash.pop()?, stash.pop()?);
        let [_, length] = extents(&self.name, &tokens, ["samples", "length"])?;
        gradients.iter_mut().for_each(|gradient| gradient.fill(T::zero()));
        let rows = gradient.as_slice::<T>()?.chunks_exact(self.width);
        for (index, (row, &token)) in rows.zip(tokens.as_slice::<u32>()?).enumerate() {
            for (table, at) in gradients.iter_mut().zip([token as usize, index % length]) {
                if !table.is_empty() {
                    kernels::add(&mut table[self.row(at)], row);
                }
            }
        }
        Ok(())
    }
}
