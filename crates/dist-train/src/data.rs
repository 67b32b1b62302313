use dist_core::{BufferPool, Error, RandomKey, Result, Tensor};

/// Samples that any rank can read by number.
pub trait Dataset: Sync {
    /// The first layer's inputs for these samples, which lie along the first axis.
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>>;

    /// The loss's targets for these samples.
    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>>;

    /// Roughly the weight that a sample has in the loss, such as its number of tokens. It only
    /// keeps gradients in a good range for 16 bits: the true weight is what they are divided by.
    /// It must be the same on every rank.
    fn nominal_weight(&self) -> f64 {
        1.0
    }
}

/// Shuffles samples into global batches. Each epoch has every sample once, in an order of its own,
/// so its last batch may be short.
///
/// A batch is a function of the step, so resuming takes nothing but the step's number.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    samples: u64,
    batch: u64,
    key: RandomKey,
}

impl Sampler {
    /// Batches of `batch` out of `samples`.
    pub fn new(samples: usize, batch: usize, seed: u64) -> Result<Self> {
        for (name, count) in [("number of samples", samples), ("batch", batch)] {
            if count == 0 {
                return Err(Error::mismatch(name, "at least 1", 0));
            }
        }
        let key = RandomKey::new(seed).named("samples");
        Ok(Self { samples: samples as u64, batch: batch as u64, key })
    }

    /// Steps per pass over the samples.
    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.batch)
    }

    /// The samples of a step, counted from 0.
    pub fn batch(&self, step: u64) -> Vec<usize> {
        let order = self.key.at(step / self.steps_per_epoch());
        let first = step % self.steps_per_epoch() * self.batch;
        let positions = first..self.samples.min(first.saturating_add(self.batch));
        positions.map(|position| order.permute(position, self.samples) as usize).collect()
    }
}
