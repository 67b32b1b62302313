use dist_core::Real;
use dist_core::kernels::vectorize;

use super::{StateSpec, Update, UpdateRule, flushed};

/// Adam with decoupled weight decay, as `torch.optim.AdamW`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// The fraction of the gradient's moving average that is kept at each update.
    pub beta1: f64,
    /// The same for the moving average of its square.
    pub beta2: f64,
    /// What is added to the root of that average before it divides.
    pub epsilon: f64,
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
        let correction = |beta: f64| 1.0 - beta.powf(update.count as f64);
        let keep = T::of(1.0 - update.lr * update.weight_decay);
        let step = T::of(update.lr / correction(self.beta1));
        let unbias = T::of(correction(self.beta2).sqrt().recip());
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
