//! The end of the model, which sees only the tokens that have a label.

use dist_core::kernels::{self, vectorize};
use dist_core::{
    Context, Error, Init, Layer, Mode, NarrowLayer, ParameterSpec, Real, Result, Stash, Tensor,
    Weights,
};
use ndarray::ArrayView2;

use super::{RmsNorm, Stream};
use crate::arguments::{
    check_gradient, check_gradient_slices, check_weights, exactly, matrix, matrix_mut, only,
    passes_of_narrow,
};
use crate::losses::{CrossEntropy, logits_to_gradient};
use crate::matmul::{Start, layer_product, product_with_weights};

/// Tokens whose logits are computed together. Each such chunk reads the head's weights twice.
const CHUNK: usize = 256;

/// Picks the tokens that have a label, and gives their normalised rows and their labels.
pub(crate) struct LastNorm(pub(crate) RmsNorm);

/// The rows that have a label.
fn labelled(labels: &[u32]) -> impl Iterator<Item = usize> + Clone {
    (0..labels.len()).filter(|&row| labels[row] != CrossEntropy::IGNORE)
}

impl<T: Real> NarrowLayer<T> for LastNorm {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let RmsNorm { name, width, .. } = &self.0;
        check_weights(name, weights, &[*width])?;
        let Stream { hidden, labels, .. } = Stream::new(name, inputs, *width)?;
        let all = labels.as_slice::<u32>()?;
        let kept = Vec::from_iter(labelled(all).map(|row| all[row]));
        let mut picked = Tensor::scratch::<T>(context.buffers, &[kept.len(), *width])?;
        for (to, row) in picked.as_slice_mut::<T>()?.chunks_exact_mut(*width).zip(labelled(all)) {
            to.copy_from_slice(&hidden.as_slice()?[row * width..][..*width]);
        }
        let normed = self.0.with(weights[0])?.forward(context, &picked)?;
        stash.push(picked);
        stash.push_exact(labels);
        Ok(vec![normed, Tensor::from_slice(context.buffers, &[kept.len()], &kept)?])
    }

    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let RmsNorm { name, width, .. } = &self.0;
        check_weights(name, weights, &[*width])?;
        let mut gradient = only(name, output_gradients)?;
        let labels = stash.pop()?;
        let picked = stash.pop()?;
        check_gradient(name, &gradient, picked.shape())?;
        stash.push_exact(self.0.with(weights[0])?.backward(context, &picked, &mut gradient)?);
        let mut result = Tensor::zeros::<T>(context.buffers, &[labels.len(), *width])?;
        let rows = gradient.as_slice::<T>()?.chunks_exact(*width);
        for (from, row) in rows.zip(labelled(labels.as_slice()?)) {
            result.as_slice_mut()?[row * width..][..*width].copy_from_slice(from);
        }
        Ok(vec![result])
    }
}

impl<T: Real> Layer<T> for LastNorm {
    fn parameters(&self) -> Vec<ParameterSpec> {
        vec![self.0.parameter()]
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        _: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.0.name, gradients, &[self.0.width])?;
        self.0.write_gradient(&stash.pop()?, gradients[0])
    }
}

/// The projection to logits and their cross-entropy in one, a chunk of tokens at a time. Its output
/// is what [`OwnLoss`](crate::OwnLoss) takes.
///
/// The gradients are begun in the forward pass, while a chunk's logits are at hand, and the
/// backward pass scales them. So however many tokens there are, it keeps no more for its weight's
/// gradient than the size of that gradient.
pub(crate) struct Head {
    pub(crate) name: String,
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) init: Init,
    /// In a decoder it gives the logits themselves.
    pub(crate) gives_logits: bool,
}

/// What the forward pass leaves for the weight's gradient.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Nothing,
    /// The input and the logits' gradient, for tokens so few that those are the smaller.
    Factors,
    /// Their product.
    Product,
}

impl Head {
    /// Overwrites `logits`, which has a row for each of `rows`.
    fn logits<T: Real>(
        &self,
        context: &Context<'_>,
        weight: Weights<'_, T>,
        rows: &[T],
        logits: &mut [T],
    ) -> Result<()> {
        let result = matrix_mut(logits, self.vocabulary);
        let weight = (weight, self.width, true);
        product_with_weights(context, matrix(rows, self.width), weight, result, Start::Zero)
    }

    /// Turns `logits` into their gradient, and writes each row's loss.
    fn judge<T: Real>(
        &self,
        context: &Context<'_>,
        logits: &mut [T],
        labels: &[u32],
        losses: &mut [f64],
    ) {
        let rows = logits.chunks_exact_mut(self.vocabulary).zip(labels).zip(losses);
        context.threads.for_each(rows, |((row, &label), loss)| {
            *loss = vectorize(
                #[inline(always)]
                || logits_to_gradient(row, label as usize, T::one()),
            );
        });
    }

    fn add_weight_gradient<T: Real>(
        &self,
        context: &Context<'_>,
        of_logits: ArrayView2<'_, T>,
        rows: &[T],
        (result, start): (&mut [T], Start<'_, T>),
    ) -> Result<()> {
        let result = matrix_mut(result, self.width);
        layer_product(context, of_logits.t(), matrix(rows, self.width), result, start)
    }
}

impl<T: Real> NarrowLayer<T> for Head {
    fn forward_narrow(
        &self,
        context: &Context<'_>,
        weights: &[Weights<'_, T>],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let Self { name, vocabulary, width, .. } = self;
        let buffers = context.buffers;
        check_weights(name, weights, &[vocabulary * width])?;
        let [input, labels] = exactly(name, inputs)?;
        let labels = labels.as_slice::<u32>()?;
        let tokens = labels.len();
        Error::expect_equal(format_args!("{name}: shape"), &[tokens, *width][..], input.shape())?;
        if self.gives_logits {
            let mut logits = Tensor::scratch::<T>(buffers, &[tokens, *vocabulary])?;
            self.logits(context, weights[0], input.as_slice()?, logits.as_slice_mut()?)?;
            return Ok(vec![logits]);
        }
        if let Some(label) = labels.iter().find(|&&label| label as usize >= *vocabulary) {
            let expected = format_args!("less than {vocabulary}");
            return Err(Error::mismatch(format_args!("{name}: label"), expected, label));
        }

        let is_training = context.mode == Mode::Train;
        let kept = match is_training && context.needs_weight_gradients {
            false => Kept::Nothing,
            true if tokens <= *width => Kept::Factors,
            true => Kept::Product,
        };
        let chunk = if kept == Kept::Factors { tokens.max(1) } else { CHUNK };
        let mut logits = Tensor::scratch::<T>(buffers, &[chunk.min(tokens), *vocabulary])?;
        let mut of_input = Tensor::scratch::<T>(buffers, input.shape())?;
        let product_rows = if kept == Kept::Product { *vocabulary } else { 0 };
        let mut product = Tensor::scratch::<T>(buffers, &[product_rows, *width])?;
        let mut losses = buffers.take::<f64>(tokens)?;
        for first in (0..tokens).step_by(chunk) {
            let chunk = first..tokens.min(first + chunk);
            let elements = chunk.start * width..chunk.end * width;
            let rows = &input.as_slice::<T>()?[elements.clone()];
            let logits = &mut logits.as_slice_mut::<T>()?[..chunk.len() * vocabulary];
            self.logits(context, weights[0], rows, logits)?;
            self.judge(context, logits, &labels[chunk.clone()], &mut losses[chunk]);
            let of_logits = matrix(logits, *vocabulary);
            if is_training && context.needs_input_gradients {
                let result = matrix_mut(&mut of_input.as_slice_mut()?[elements], *width);
                let weight = (weights[0], *width, false);
                product_with_weights(context, of_logits, weight, result, Start::Zero)?;
            }
            if kept == Kept::Product {
                let start = if first == 0 { Start::Zero } else { Start::Keep };
                self.add_weight_gradient(
                    context,
                    of_logits,
                    rows,
                    (product.as_slice_mut()?, start),
                )?;
            }
        }
        match kept {
            Kept::Nothing => {}
            Kept::Factors => [logits, input].into_iter().for_each(|it| stash.push_exact(it)),
            Kept::Product => stash.push_exact(product),
        }
        stash.push_value(kept);
        stash.push_exact(of_input);
        Ok(vec![Tensor::from_slice(buffers, &[2], &[losses.iter().sum(), tokens as f64])?])
    }

    fn backward_input_narrow(
        &self,
        context: &Context<'_>,
        _: &[Weights<'_, T>],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        let gradient = only(&self.name, output_gradients)?;
        check_gradient(&self.name, &gradient, &[2])?;
        let factor = gradient.as_slice::<f64>()?[0];
        let mut of_input = stash.pop()?;
        stash.push_value(factor);
        if !context.needs_input_gradients {
            return Ok(Vec::new());
        }
        kernels::scale(of_input.as_slice_mut()?, T::of(factor));
        Ok(vec![of_input])
    }
}

impl<T: Real> Layer<T> for Head {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let name = format!("{}.weight", self.name);
        vec![ParameterSpec::new(name, &[self.vocabulary, self.width], self.init)]
    }

    passes_of_narrow!();

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        check_gradient_slices(&self.name, gradients, &[self.vocabulary * self.width])?;
        let result = &mut *gradients[0];
        let factor = T::of(stash.pop_value()?);
        match stash.pop_value()? {
            _ if result.is_empty() => {}
            Kept::Nothing => {
                return Err(Error::invalid(
                    &self.name,
                    "its forward pass was told that no gradient is needed",
                ));
            }
            Kept::Factors => {
                let mut input = stash.pop()?;
                let of_logits = stash.pop()?;
                kernels::scale(input.as_slice_mut()?, factor);
                let of_logits = matrix(of_logits.as_slice()?, self.vocabulary);
                self.add_weight_gradient(
                    context,
                    of_logits,
                    input.as_slice()?,
                    (result, Start::Zero),
                )?;
            }
            Kept::Product => {
                let product = stash.pop()?;
                for (result, value) in result.iter_mut().zip(product.as_slice::<T>()?) {
                    *result = *value * factor;
                }
            }
        }
        Ok(())
    }
}
