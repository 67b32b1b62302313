use dist_core::kernels::vectorize;
use dist_core::{Context, Error, Layer, Mode, RandomKey, Real, Result, Stash, Tensor};

use crate::arguments::only;

/// A layer that zeroes each element with some probability while training and scales up the rest,
/// like PyTorch's `nn.Dropout`. The mask depends on the context's random key and on each sample's
/// position in the global batch, so it is the same however the batch is split. The backward pass
/// draws it again instead of storing it.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    probability: f64,
}

impl Dropout {
    /// Creates a layer that zeroes elements with this `probability`. It fails unless that is at
    /// least 0 and below 1.
    pub fn new(probability: f64) -> Result<Self> {
        if !(0.0..1.0).contains(&probability) {
            return Err(Error::mismatch("dropout", "at least 0 and below 1", probability));
        }
        Ok(Self { probability })
    }

    pub(crate) fn mask<T: Real>(&self, context: &Context<'_>) -> Mask<T> {
        Mask {
            key: context.key,
            threshold: (self.probability * 2f64.powi(64)) as u64,
            scale: T::of((1.0 - self.probability).recip()),
        }
    }

    fn apply<T: Real>(&self, context: &Context<'_>, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut tensor = only("Dropout", tensors)?;
        if context.mode == Mode::Evaluate || tensor.is_empty() {
            return Ok(vec![tensor]);
        }
        let per_sample = tensor.len() / tensor.shape().first().unwrap_or(&1);
        let mask = self.mask(context);
        let samples = tensor.as_slice_mut::<T>()?.chunks_mut(per_sample);
        context.threads.for_each(samples.zip(context.first_sample..), |(values, sample)| {
            mask.at(sample).apply(values);
        });
        Ok(vec![tensor])
    }
}

/// A tree of random masks, which a layer walks by what identifies the values at hand.
#[derive(Clone, Copy)]
pub(crate) struct Mask<T> {
    key: RandomKey,
    threshold: u64,
    scale: T,
}

impl<T: Real> Mask<T> {
    pub(crate) fn at(self, index: usize) -> Self {
        Self { key: self.key.at(index as u64), ..self }
    }

    pub(crate) fn apply(self, values: &mut [T]) {
        self.apply_from(0, values);
    }

    /// For `values` that are the part of a longer run from index `first` on.
    pub(crate) fn apply_from(self, first: usize, values: &mut [T]) {
        let Self { key, threshold, scale } = self;
        vectorize(
            #[inline(always)]
            move || {
                for (index, value) in values.iter_mut().enumerate() {
                    *value *= if key.bits((first + index) as u64) < threshold {
                        T::zero()
                    } else {
                        scale
                    };
                }
            },
        );
    }
}

impl<T: Real> Layer<T> for Dropout {
    fn forward(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        inputs: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.apply::<T>(context, inputs)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.apply::<T>(context, output_gradients)
    }
}
