use dist_core::device::{Array, Binary, Operation};
use dist_core::kernels::vectorize;
use dist_core::{Real, Result};

use super::{StateSpec, Update, UpdateRule, flushed};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// β₁: the fraction of the gradient's moving average that is kept at each update.
    pub beta1: f64,
    /// β₂: the fraction of the squared gradient's moving average that is kept at each update.
    pub beta2: f64,
    /// ε: what is added to the denominator, the root of the squared gradient's moving average.
    pub epsilon: f64,
}

impl AdamW {
    /// What one update multiplies the weights, the direction and the root of the average square by.
    fn factors(&self, update: &Update<'_>) -> [f64; 3] {
        let correction = |beta: f64| 1.0 - libm::pow(beta, update.count as f64);
        [
            1.0 - update.lr * update.weight_decay,
            update.lr / correction(self.beta1),
            correction(self.beta2).sqrt().recip(),
        ]
    }

    /// [`UpdateRule::apply`] on a framework's device. It returns the new weights.
    pub(crate) fn apply_to_arrays(
        &self,
        update: &Update<'_>,
        weights: Array,
        gradient: Array,
        state: &mut [&mut Array],
    ) -> Result<Array> {
        let [mean, square] = state else { unreachable!("AdamW declares two tensors") };
        let [keep, step, unbias] = self.factors(update);
        let average = |old: &Array, new: Array, beta: f64| {
            old.share().scale(beta)?.plus(new.scale(1.0 - beta)?)
        };
        **mean = average(mean, gradient.share(), self.beta1)?;
        **square = average(square, gradient.squared()?, self.beta2)?;
        let root = square.share().apply(Operation::Sqrt)?.scale(unbias)?;
        let divisor = root.apply(Operation::Shift(self.epsilon as f32))?;
        let direction = mean.share().apply(Operation::With(Binary::Divide, divisor))?;
        weights.scale(keep)?.minus(direction.scale(step)?)
    }
}

impl<T: Real> UpdateRule<T> for AdamW {
    fn name(&self) -> &str {
        "adamw"
    }

    fn state(&self, _: &[usize]) -> Vec<StateSpec> {
        vec![StateSpec::per_weight("mean"), StateSpec::per_weight("square")]
    }

    fn apply(
        &self,
        update: &Update<'_>,
        weights: &mut [T],
        gradient: &[T],
        state: &mut [&mut [T]],
    ) {
        let [mean, square] = state else { unreachable!("AdamW declares two tensors") };
        let [keep, step, unbias] = self.factors(update).map(T::of);
        let epsilon = T::of(self.epsilon);
        let [beta1, rest1] = [self.beta1, 1.0 - self.beta1].map(T::of);
        let [beta2, rest2] = [self.beta2, 1.0 - self.beta2].map(T::of);
        let averages = mean.iter_mut().zip(square.iter_mut());
        vectorize(
            #[inline(always)]
            move || {
                for ((weight, &gradient), (mean, square)) in
                    weights.iter_mut().zip(gradient).zip(averages)
                {
                    let new_mean = flushed(mean.mul_add(beta1, gradient * rest1));
                    let new_square = flushed(square.mul_add(beta2, gradient * rest2 * gradient));
                    let direction = new_mean / new_square.sqrt().mul_add(unbias, epsilon);
                    *mean = new_mean;
                    *square = new_square;
                    *weight = direction.mul_add(-step, *weight * keep);
                }
            },
        );
    }
}
