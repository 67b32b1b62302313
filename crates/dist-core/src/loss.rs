use std::iter::Sum;
use std::ops::Add;

use crate::{Context, Real, Result, Tensor};

/// A loss as a sum and a count, like PyTorch's `reduction="sum"` with its divisor beside it.
/// Micro-batches of any size can so be added up before the one division that gives the mean.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LossSum {
    /// The sum of the losses of all the tokens or samples.
    pub sum: f64,
    /// What the sum is divided by for the mean: usually the number of tokens or samples that
    /// counted.
    pub weight: f64,
}

impl LossSum {
    /// Returns the mean loss, `sum / weight`, or `None` if the weight is not above 0.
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

/// A loss function that also computes its own gradient, from a model's outputs and the targets.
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
