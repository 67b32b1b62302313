use std::fmt;

use dist_core::{BufferPool, Context, Loss, LossSum, Mode, Result, Tensor};

use super::segment::{complete, float_shapes};
use crate::Dataset;

type Judged = (LossSum, Vec<Option<Tensor>>);
type Inputs<'a> = dyn Fn(&[usize], &BufferPool) -> Result<Vec<Tensor>> + Send + Sync + 'a;
type Judge<'a> =
    dyn Fn(&Context<'_>, &[Tensor], &[usize], f32) -> Result<Judged> + Send + Sync + 'a;

/// What a [`Segmented`](super::Segmented) model learns: the first segment's inputs, and the loss of
/// the last one's outputs. dist-candle and dist-burn make one out of closures on their own tensors.
pub struct Task<'a>(pub(super) Ends<'a>);

pub(super) struct Ends<'a> {
    inputs: Box<Inputs<'a>>,
    judge: Box<Judge<'a>>,
    nominal_weight: f64,
}

impl<'a> Task<'a> {
    /// `inputs` reads samples by number. `judge` takes a micro-batch's outputs, its samples and a
    /// factor, and returns their loss. When training it also returns, for each floating-point output,
    /// the gradient of that factor × the summed loss, or `None` if the loss does not depend on it.
    pub fn new(
        inputs: impl Fn(&[usize], &BufferPool) -> Result<Vec<Tensor>> + Send + Sync + 'a,
        judge: impl Fn(&Context<'_>, &[Tensor], &[usize], f32) -> Result<(LossSum, Vec<Option<Tensor>>)>
        + Send
        + Sync
        + 'a,
    ) -> Self {
        Self(Ends { inputs: Box::new(inputs), judge: Box::new(judge), nominal_weight: 1.0 })
    }

    /// The same with another [nominal weight](Dataset::nominal_weight) of a sample than 1.
    pub fn with_nominal_weight(self, nominal_weight: f64) -> Self {
        Self(Ends { nominal_weight, ..self.0 })
    }
}

impl Dataset for Ends<'_> {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        (self.inputs)(samples, pool)
    }

    /// The samples' numbers, by which the judge finds its own targets.
    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        let numbers = Vec::from_iter(samples.iter().map(|&sample| sample as u64));
        Ok(vec![Tensor::from_slice(pool, &[samples.len()], &numbers)?])
    }

    fn nominal_weight(&self) -> f64 {
        self.nominal_weight
    }
}

impl Loss for Ends<'_> {
    fn evaluate(
        &self,
        context: &Context<'_>,
        outputs: Vec<Tensor>,
        targets: &[Tensor],
        loss_factor: f32,
    ) -> Result<(LossSum, Vec<Tensor>)> {
        let samples = Vec::from_iter(targets[0].as_slice::<u64>()?.iter().map(|&it| it as usize));
        let (loss, gradients) = (self.judge)(context, &outputs, &samples, loss_factor)?;
        let (shapes, pool) = (float_shapes(&outputs), context.buffers);
        let gradients = match context.mode {
            Mode::Evaluate => Ok(Vec::new()),
            Mode::Train if loss.weight == 0.0 => {
                shapes.iter().map(|shape| Tensor::zeros::<f32>(pool, shape)).collect()
            }
            Mode::Train => complete("the loss", gradients, shapes, pool),
        };
        Ok((loss, gradients?))
    }
}

impl fmt::Debug for Task<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}
