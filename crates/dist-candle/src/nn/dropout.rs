//! Dropout whose masks follow from the run's seed, the step and the micro-batch.

use candle_core::{ModuleT, Result, Tensor, bail};

use crate::pass;

/// Zeroes each element with the probability `drop_p`, and scales the others up to keep the mean. It
/// fails unless `drop_p` is from 0 to below 1.
///
/// Within a trainer's step it draws the same mask on any layout and after a resume, which candle's
/// generator cannot do on the CPU. On a thread that has taken no step, it is candle's dropout.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    if !(0.0..1.0).contains(&drop_p) {
        bail!("dropout's probability must be at least 0 and below 1, and is {drop_p}")
    }
    if drop_p == 0.0 {
        return Ok(xs.clone());
    }
    // Any other device has a generator that the trainer has seeded.
    let Some(key) = pass::next_key().filter(|_| xs.device().is_cpu()) else {
        return candle_nn::ops::dropout(xs, drop_p);
    };
    let kept = (1.0 - drop_p).recip();
    let factor = |index| if key.uniform(index) < f64::from(drop_p) { 0.0 } else { kept };
    let mask = Vec::from_iter((0..xs.elem_count() as u64).map(factor));
    xs * Tensor::from_vec(mask, xs.shape(), xs.device())?.to_dtype(xs.dtype())?
}

/// A module that applies [`dropout`](super::ops::dropout) while training, like `torch.nn.Dropout`.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// Creates a module that zeroes each element with the probability `drop_p`. A training pass
    /// fails unless that is from 0 to below 1.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// Drops elements if `train` is true, and otherwise changes nothing.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
