//! The update rules, each one pass over weights, gradient and moments.

use dist_core::kernels::vectorize;
use dist_core::{Real, ThreadPool};

use crate::{Config, Optimizer};

/// Elements per task.
const BLOCK: usize = 1 << 15;

impl Optimizer {
    /// The names of the tensors that it keeps per parameter.
    pub(crate) fn moments(self) -> &'static [&'static str] {
        match self {
            Self::AdamW => &["mean", "square"],
            Self::Sgd => &["velocity"],
        }
    }
}

/// What all parameters share in one update.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    pub(crate) lr: f64,
    /// Turns a summed gradient into the one to apply: unscaled, averaged and clipped.
    pub(crate) gradient_factor: f64,
}

/// A moment whose gradient stays 0 decays into the subnormal numbers and sticks there, where
/// every later operation on it is many times slower. This ends it just above them.
#[inline(always)]
fn flushed<T: Real>(moment: T) -> T {
    if moment.abs() < T::min_positive_value() * T::of(4096.0) { T::zero() } else { moment }
}

impl Update {
    /// Applies a parameter's update number `count`, from 1. `moments` is as [`Optimizer::moments`].
    pub(crate) fn apply<T: Real>(
        self,
        config: &Config,
        threads: &ThreadPool,
        count: u64,
        weights: &mut [T],
        gradient: &[T],
        moments: &mut [&mut [T]],
    ) {
        let blocks = weights.chunks_mut(BLOCK).zip(gradient.chunks(BLOCK));
        match moments {
            [mean, square] => {
                let blocks = blocks.zip(mean.chunks_mut(BLOCK).zip(square.chunks_mut(BLOCK)));
                threads.for_each(blocks, |((weights, gradient), (mean, square))| {
                    self.adamw(config, count, weights, gradient, mean, square);
                });
            }
            [velocity] => {
                threads.for_each(
                    blocks.zip(velocity.chunks_mut(BLOCK)),
                    |((weights, gradient), velocity)| {
                        self.sgd(config, weights, gradient, velocity);
                    },
                );
            }
            _ => unreachable!("each optimizer has one or two moments"),
        }
    }

    fn adamw<T: Real>(
        self,
        config: &Config,
        count: u64,
        weights: &mut [T],
        gradient: &[T],
        mean: &mut [T],
        square: &mut [T],
    ) {
        let (beta1, beta2) = (config.momentum, config.beta2);
        let correction = |beta: f64| 1.0 - beta.powf(count as f64);
        let [factor, keep, step, unbias, epsilon, beta1, rest1, beta2, rest2] = [
            self.gradient_factor,
            1.0 - self.lr * config.weight_decay,
            self.lr / correction(beta1),
            correction(beta2).sqrt().recip(),
            config.epsilon,
            beta1,
            1.0 - beta1,
            beta2,
            1.0 - beta2,
        ]
        .map(T::of);
        vectorize(
            #[inline(always)]
            move || {
                for ((weight, gradient), (mean, square)) in
                    weights.iter_mut().zip(gradient).zip(mean.iter_mut().zip(square))
                {
                    let gradient = *gradient * factor;
                    let new_mean = flushed(mean.mul_add(beta1, gradient * rest1));
                    let new_square = flushed(square.mul_add(beta2, gradient * rest2 * gradient));
                    let direction = new_mean / new_square.sqrt().mul_add(unbias, epsilon);
                    (*mean, *square) = (new_mean, new_square);
                    *weight = direction.mul_add(-step, *weight * keep);
                }
            },
        );
    }

    fn sgd<T: Real>(self, config: &Config, weights: &mut [T], gradient: &[T], velocity: &mut [T]) {
        let [factor, decay, momentum, lr] =
            [self.gradient_factor, config.weight_decay, config.momentum, self.lr].map(T::of);
        vectorize(
            #[inline(always)]
            move || {
                for ((weight, gradient), velocity) in weights.iter_mut().zip(gradient).zip(velocity)
                {
                    let gradient = weight.mul_add(decay, *gradient * factor);
                    *velocity = flushed(velocity.mul_add(momentum, gradient));
                    *weight = velocity.mul_add(-lr, *weight);
                }
            },
        );
    }
}
