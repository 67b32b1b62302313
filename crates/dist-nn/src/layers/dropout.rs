use dist_core::kernels::vectorize;
use dist_core::{Context, Error, Layer, Mode, Real, Result, Stash, Tensor};

use crate::arguments::only;

/// Zeroes each element with some probability while training, and scales up the rest. The mask
/// depends on the context's key and on each sample's position in the global batch, so it is the
/// same however the batch is cut, and is drawn again instead of being kept.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    probability: f64,
}

impl Dropout {
    /// Dropout with a probability of at least 0 and below 1.
    pub fn new(probability: f64) -> Result<Self> {
        if !(0.0..1.0).contains(&probability) {
            return Err(Error::mismatch("dropout", "at least 0 and below 1", probability));
        }
        Ok(Self { probability })
    }

    fn mask<T: Real>(&self, context: &Context<'_>, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut tensor = only("Dropout", tensors)?;
        if context.mode == Mode::Evaluate || tensor.is_empty() {
            return Ok(vec![tensor]);
        }
        let per_sample = tensor.len() / tensor.shape().first().unwrap_or(&1);
        let threshold = (self.probability * 2f64.powi(64)) as u64;
        let scale = T::of((1.0 - self.probability).recip());
        let samples = tensor.as_slice_mut::<T>()?.chunks_mut(per_sample);
        context.threads.for_each(samples.zip(context.first_sample..), |(values, sample)| {
            let key = context.key.at(sample as u64);
            vectorize(
                #[inline(always)]
                move || {
                    for (index, value) in values.iter_mut().enumerate() {
                        *value *=
                            if key.bits(index as u64) < threshold { T::zero() } else { scale };
                    }
                },
            );
        });
        Ok(vec![tensor])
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
        self.mask::<T>(context, inputs)
    }

    fn backward_input(
        &self,
        context: &Context<'_>,
        _: &[&[T]],
        output_gradients: Vec<Tensor>,
        _: &mut Stash,
    ) -> Result<Vec<Tensor>> {
        self.mask::<T>(context, output_gradients)
    }
}
