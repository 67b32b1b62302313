use std::fmt;
use std::ops::Range;

use dist_core::{Context, Error, Layer, ParameterSpec, Real, Result, Stash, Tensor, kernels};

use crate::arguments::only;

/// A layer that runs other layers one after another, like PyTorch's `nn.Sequential`.
#[derive(Default)]
pub struct Sequential<T = f32> {
    /// Each layer, and where its parameters lie among all of them.
    layers: Vec<(Box<dyn Layer<T>>, Range<usize>)>,
}

impl<T> fmt::Debug for Sequential<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequential").field("layers", &self.layers.len()).finish_non_exhaustive()
    }
}

impl<T: Real> Sequential<T> {
    /// Creates an empty sequence of layers, which passes its inputs through unchanged.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `layer` to the end of the sequence.
    pub fn then(self, layer: impl Layer<T> + 'static) -> Self {
        self.then_boxed(Box::new(layer))
    }

    fn then_boxed(mut self, layer: Box<dyn Layer<T>>) -> Self {
        let first = self.parameter_count();
        let parameters = first..first + layer.parameters().len();
        self.layers.push((layer, parameters));
        self
    }

    fn parameter_count(&self) -> usize {
        self.layers.last().map_or(0, |(_, parameters)| parameters.end)
    }

    fn check(&self, slices: usize) -> Result<()> {
        Error::expect_equal("Sequential: number of parameters", self.parameter_count(), slices)
    }
}

impl<T: Real> FromIterator<Box<dyn Layer<T>>> for Sequential<T> {
    fn from_iter<I: IntoIterator<Item = Box<dyn Layer<T>>>>(layers: I) -> Self {
        layers.into_iter().fold(Self::new(), Self::then_boxed)
    }
}

impl<T: Real> Layer<T> for Sequential<T> {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.layers.iter().flat_map(|(layer, _)| layer.parameters()).collect()
    }

    fn cost(&self) -> f64 {
        self.layers.iter().map(|(layer, _)| layer.cost()).sum()
    }

    fn skips_frozen_gradients(&self) -> bool {
        self.layers.iter().all(|(layer, _)| layer.skips_frozen_gradients())
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.check(weights.len())?;
        self.layers.iter().enumerate().try_fold(inputs, |inputs, (index, (layer, own))| {
            let mut inner = Stash::new();
            let outputs =
                layer.forward(&context.for_layer(index), &weights[own.clone()], inputs, &mut inner);
            stash.push_nested(inner);
            outputs
        })
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.check(weights.len())?;
        let (mut flowing, mut left) = (output_gradients, Stash::new());
        for (index, (layer, own)) in self.layers.iter().enumerate().rev() {
            let (context, mut inner) = (context.for_layer(index), stash.pop_nested()?);
            flowing = layer.backward_input(&context, &weights[own.clone()], flowing, &mut inner)?;
            left.push_nested(inner);
        }
        *stash = left;
        Ok(flowing)
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        self.check(gradients.len())?;
        self.layers.iter().enumerate().try_for_each(|(index, (layer, own))| {
            let inner = stash.pop_nested()?;
            layer.backward_weights(&context.for_layer(index), inner, &mut gradients[own.clone()])
        })
    }

    fn backward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        mut stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<Vec<Tensor>> {
        self.check(weights.len())?;
        self.check(gradients.len())?;
        let mut layers = self.layers.iter().enumerate();
        layers.try_rfold(output_gradients, |flowing, (index, (layer, own))| {
            let (weights, gradients) = (&weights[own.clone()], &mut gradients[own.clone()]);
            layer.backward(
                &context.for_layer(index),
                weights,
                flowing,
                stash.pop_nested()?,
                gradients,
            )
        })
    }
}

/// A residual connection around a layer: it computes `input + inner(input)`. The forward pass fails
/// unless the inner layer takes one tensor and returns one of the same shape.
#[derive(Clone, Debug)]
pub struct Residual<L>(pub L);

/// `tensor + branch(tensor)`, which is the backward pass as well as the forward.
fn around<T: Real>(
    context: &Context<'_>,
    tensors: Vec<Tensor>,
    branch: impl FnOnce(&Context<'_>, Vec<Tensor>) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let skip = only("Residual", tensors)?;
    let mut context = *context;
    context.needs_input_gradients = true;
    let mut sum = only("Residual", branch(&context, vec![skip.duplicate(context.buffers)?])?)?;
    Error::expect_equal("Residual: shape of the branch", skip.shape(), sum.shape())?;
    kernels::add::<T>(sum.as_slice_mut()?, skip.as_slice()?);
    Ok(vec![sum])
}

impl<T: Real, L: Layer<T>> Layer<T> for Residual<L> {
    fn parameters(&self) -> Vec<ParameterSpec> {
        self.0.parameters()
    }

    fn cost(&self) -> f64 {
        self.0.cost()
    }

    fn skips_frozen_gradients(&self) -> bool {
        self.0.skips_frozen_gradients()
    }

    fn forward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        inputs: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        around::<T>(context, inputs, |context, inputs| {
            self.0.forward(context, weights, inputs, stash)
        })
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        around::<T>(context, output_gradients, |context, flowing| {
            self.0.backward_input(context, weights, flowing, stash)
        })
    }

    fn backward_weights(
        &self,
        context: &Context<'_>,
        stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<()> {
        self.0.backward_weights(context, stash, gradients)
    }

    fn backward(
        &self,
        context: &Context<'_>,
        weights: &[&[T]],
        output_gradients: Vec<Tensor>,
        stash: Stash,
        gradients: &mut [&mut [T]],
    ) -> Result<Vec<Tensor>> {
        around::<T>(context, output_gradients, |context, flowing| {
            self.0.backward(context, weights, flowing, stash, gradients)
        })
    }
}
