use std::iter::Sum;
use std::ops::Add;

use crate::{Context, Real, Result, Tensor};

/// A loss before its one division, so that micro-batches of any weight combine exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LossSum {
    /// The losses of the tokens or samples, added up.
    pub sum: f64,
    /// How many of them counted.
    pub weight: f64,
}

impl LossSum {
    /// The mean, or `None` if nothing counted.
    pub fn mean(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

impl Add for LossSum {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, weight: self.weight + other.weight }
    }
}

impl Sum for LossSum {
    fn sum<I: Iterator<Item = Self>>(losses: I) -> Self {
        losses.fold(Self::default(), Add::add)
    }
}

/// What a model's outputs are judged by.
pub trait Loss<T: Real = f32>: Send + Sync {
    /// Returns one micro-batch's loss, and the gradients of `loss_factor` × its sum with respect to
    /// `outputs`. When evaluating, the gradients are not read and may be left out.
    fn evaluate(
        &self,
        context: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        loss_factor: T,
    ) -> Result<(LossSum, Vec<Tensor>)>;
}
