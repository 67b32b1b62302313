use dist_core::{
    Context, Error, Init, Layer, NarrowLayer, ParameterSpec, Real, Result, Stash, Tensor, Weights,
    kernels,
};

use crate::arguments::{
    check_gradient, check_gradient_slices, check_weights, exactly, only, passes_of_narrow,
};

/// Looks tokens up in `NAME.weight`, and passes their positions and labels on.
pub(crate) struct TokenEmbedding {
    pub(crate) name: String,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    /// The number of positions that the model has.
    pub(crate) context: usize,
    /// The token whose row gets no gradient from here.
    pub(crate) padding: Option<u32>,
    pub(crate) init: Init,
}

impl TokenEmbedding {
    fn require_below(&self, what: &str, values: &Tensor, limit: usize) -> Result<()> {
        match values.as_slice::<u32>()?.iter().find(|&&value| value as usize >= limit) {
            Some(value) => {
                let what = format_args!("{}: {what}", self.name);
                Err(Error::mismatch(what, format_args!("less than {limit}"), value))
            }
            None => Ok(()),
        }
    }

    fn row(&self, token: u32) -> std::ops::Range<usize> {
        token as usize * self.width..(token as usize + 1) * self.width
    }
}

impl<T: Real> NarrowLayer<T> for TokenEmbedding {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        check_weights(&self.name, weights, &[self.vocabulary * self.width])?;
        let [tokens, positions, labels] = exactly(&self.name, inputs)?;
        self.require_below("token", &tokens, self.vocabulary)?;
        self.require_below("position", &positions, self.context)?;
        let mut hidden = Tensor::scratch::<T>(context.buffers, &[tokens.len(), self.width])?;
        let rows = hidden.as_slice_mut::<T>()?.chunks_exact_mut(self.width);
        for (row, &token) in rows.zip(tokens.as_slice::<u32>()?) {
            weights[0].slice(self.row(token)).widen_into(row)?;
        }
        stash.push_exact(tokens);
        Ok(vec![hidden, positions, labels])
    }

    fn backward_input_narrow(
        &self,
        _: &Context<'_>,
        _: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let gradient = only(&self.name, output_gradients)?;
        let tokens = stash.pop()?;
        check_gradient(&self.name, &gradient, &[tokens.len(), self.width])?;
        stash.push_exact(tokens);
        stash.push_exact(gradient);
        Ok(Vec::new())
    }
}

impl<T: Real> Layer<T> for TokenEmbedding {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let name = format!("{}.weight", self.name);
        vec![ParameterSpec::new(name, &[self.vocabulary, self.width], self.init)]
    }

    fn cost(&self) -> f64 {
        self.width as f64
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &[self.vocabulary * self.width])?;
        let table = &mut *gradients[0];
        if table.is_empty() {
            return Ok(());
        }
        let gradient = stash.pop()?;
        let tokens = stash.pop()?;
        table.fill(T::zero());
        let rows = gradient.as_slice::<T>()?.chunks_exact(self.width);
        for (row, &token) in rows.zip(tokens.as_slice::<u32>()?) {
            if Some(token) != self.padding {
                kernels::add(&mut table[self.row(token)], row);
            }
        }
        Ok(())
    }
}
