use dist_core::device::Array;
use dist_core::kernels::vectorize;
use dist_core::{Real, Result};

use super::{StateSpec, Update, UpdateRule, flushed};

/// Gradient descent with momentum, as `torch.optim.SGD`. Weight decay is added to the gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sgd {
    /// The fraction of the velocity that is kept at each update.
    pub momentum: f64,
}

impl Sgd {
    /// [`UpdateRule::apply`] on a framework's device. It returns the new weights.
    pub(crate) fn apply_to_arrays(
        &self,
        update: &Update<'_>,
        weights: Array,
        gradient: Array,
        state: &mut [&mut Array],
    ) -> Result<Array> {
        let velocity = &mut *state[0];
        let decayed = gradient.plus(weights.share().scale(update.weight_decay)?)?;
        *velocity = velocity.share().scale(self.momentum)?.plus(decayed)?;
        weights.minus(velocity.share().scale(update.lr)?)
    }
}

impl<T: Real> UpdateRule<T> for Sgd {
    fn name(&self) -> &str {
        "sgd"
    }

    fn state(&self, _: &[usize]) -> Vec<StateSpec> {
        vec![StateSpec::per_weight("velocity")]
    }

    fn apply(
        &self,
        update: &Update<'_>,
        weights: &mut [T],
        gradient: &[T],
        state: &mut [&mut [T]],
    ) {
        let decay = T::of(update.weight_decay);
        let momentum = T::of(self.momentum);
        let lr = T::of(update.lr);
        let velocity = &mut *state[0];
        vectorize(
            #[inline(always)]
            move || {
                for ((weight, &gradient), velocity) in
                    weights.iter_mut().zip(gradient).zip(velocity)
                {
                    *velocity =
                        flushed(velocity.mul_add(momentum, weight.mul_add(decay, gradient)));
                    *weight = velocity.mul_add(-lr, *weight);
                }
            },
        );
    }
}
