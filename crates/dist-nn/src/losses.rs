use dist_core::kernels::vectorize;
use dist_core::math::{exp, maximum, sum};
use dist_core::{Context, Error, Loss, LossSum, Real, Result, Tensor};

use crate::arguments::only;

fn only_target<'a>(loss: &str, targets: &'a [Tensor]) -> Result<&'a Tensor> {
    Error::expect_equal(format_args!("{loss}: number of targets"), 1, targets.len())?;
    Ok(&targets[0])
}

/// The softmax cross-entropy of logits `[.., classes]` against `u32` labels `[..]`, like PyTorch's
/// `nn.CrossEntropyLoss`. Each label has a weight of 1 in the mean. A label that is neither a class
/// nor [`CrossEntropy::IGNORE`] is an error.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrossEntropy;

impl CrossEntropy {
    /// The label of padding, like PyTorch's `ignore_index`. It adds nothing to the loss, the loss's
    /// weight or the gradient.
    pub const IGNORE: u32 = u32::MAX;
}

impl<T: Real> Loss<T> for CrossEntropy {
    fn evaluate(
        &self,
        context: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        loss_factor: T,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        const NAME: &str = "CrossEntropy";
        let (mut logits, labels) = (only(NAME, outputs)?, only_target(NAME, targets)?);
        let Some((&classes @ 1.., leading)) = logits.shape().split_last() else {
            let actual = format!("{:?}", logits.shape());
            return Err(Error::mismatch("CrossEntropy: shape", "[.., classes]", actual));
        };
        Error::expect_equal("CrossEntropy: shape of the labels", leading, labels.shape())?;
        let labels = labels.as_slice::<u32>()?;
        let counted = || labels.iter().filter(|&&label| label != Self::IGNORE);
        if let Some(label) = counted().find(|&&label| label as usize >= classes) {
            return Err(Error::mismatch(
                "CrossEntropy: label",
                format!("less than {classes}"),
                label,
            ));
        }
        let mut losses = context.buffers.zeros::<f64>(labels.len())?;
        let rows = logits.as_slice_mut::<T>()?.chunks_exact_mut(classes).zip(labels);
        context.threads.for_each(
            rows.zip(losses.iter_mut()),
            |((row, &label), loss)| match label {
                Self::IGNORE => row.fill(T::zero()),
                _ => {
                    *loss = vectorize(
                        #[inline(always)]
                        || logits_to_gradient(row, label as usize, loss_factor),
                    );
                }
            },
        );
        Ok((LossSum { sum: losses.iter().sum(), weight: counted().count() as f64 }, vec![logits]))
    }
}

/// Returns the row's loss.
#[inline(always)]
pub(crate) fn logits_to_gradient<T: Real>(row: &mut [T], label: usize, loss_factor: T) -> f64 {
    let largest = maximum(row);
    let margin = largest - row[label];
    for logit in &mut *row {
        *logit = exp(*logit - largest);
    }
    let total = sum(row);
    let factor = loss_factor / total;
    for value in &mut *row {
        *value *= factor;
    }
    row[label] -= loss_factor;
    libm::log(total.as_f64()) + margin.as_f64()
}

/// The loss of a model that works it out itself, as a [`Llama`](crate::Llama) does. The model's one
/// output has two `f64`: the sum of the losses, and their weight. There are no targets.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnLoss;

impl<T: Real> Loss<T> for OwnLoss {
    fn evaluate(
        &self,
        _: &Context<'_>,
        outputs: Vec<Tensor>,
        _: &[Tensor],
        loss_factor: T,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let mut output = only("OwnLoss", outputs)?;
        Error::expect_equal("OwnLoss: shape", &[2][..], output.shape())?;
        let values = output.as_slice_mut::<f64>()?;
        let loss = LossSum { sum: values[0], weight: values[1] };
        values.copy_from_slice(&[loss_factor.as_f64(), 0.0]);
        Ok((loss, vec![output]))
    }
}

/// The squared difference between the output and a target of the same shape, like PyTorch's
/// `nn.MSELoss`. Each element has a weight of 1 in the mean.
#[derive(Clone, Copy, Debug, Default)]
pub struct MeanSquaredError;

impl<T: Real> Loss<T> for MeanSquaredError {
    fn evaluate(
        &self,
        _: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        loss_factor: T,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        const NAME: &str = "MeanSquaredError";
        let (mut output, target) = (only(NAME, outputs)?, only_target(NAME, targets)?);
        Error::expect_equal(
            "MeanSquaredError: shape of the target",
            output.shape(),
            target.shape(),
        )?;
        let errors = output.as_slice_mut::<T>()?;
        errors
            .iter_mut()
            .zip(target.as_slice::<T>()?)
            .for_each(|(error, target)| *error -= *target);
        let loss =
            LossSum { sum: dist_core::kernels::sum_squares(errors), weight: errors.len() as f64 };
        dist_core::kernels::scale(errors, loss_factor + loss_factor);
        Ok((loss, vec![output]))
    }
}
