use std::ops::Range;

use crate::state::{Restore, Snapshot, State};
use crate::{Error, RandomKey, Result};

/// Shuffles samples into global batches. Each epoch has every sample once, in an order of its own,
/// so its last batch may be short.
///
/// A batch is a function of the step, so resuming takes nothing but the step's number, and the
/// order takes no memory however many samples there are.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    samples: u64,
    batch: u64,
    key: RandomKey,
    /// The step whose batch is the current one.
    step: u64,
}

impl Sampler {
    /// Creates a sampler that shuffles the numbers `0..samples` by `seed` into global batches of
    /// `batch` samples. It fails if `samples` or `batch` is 0.
    pub fn new(samples: usize, batch: usize, seed: u64) -> Result<Self> {
        for (name, count) in [("number of samples", samples), ("batch", batch)] {
            if count == 0 {
                return Err(Error::mismatch(name, "at least 1", 0));
            }
        }
        let key = RandomKey::new(seed).named("samples");
        Ok(Self { samples: samples as u64, batch: batch as u64, key, step: 0 })
    }

    /// Returns the number of steps in one pass over the samples, a short last batch included.
    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.batch)
    }

    /// Returns the sample numbers of the global batch of `step`. Steps count from 0, and run on
    /// across epochs.
    pub fn batch(&self, step: u64) -> Vec<usize> {
        let at_step = self.at_step(step);
        at_step.samples_at(0..at_step.size())
    }

    /// Returns a sampler whose current batch is that of `step`. A new sampler is at step 0.
    pub fn at_step(self, step: u64) -> Self {
        Self { step, ..self }
    }

    /// Returns the number of samples in the current batch, which may be short at an epoch's end.
    pub fn size(&self) -> usize {
        self.batch.min(self.samples - self.first()) as usize
    }

    /// Returns the sample numbers at these positions of the current batch.
    ///
    /// # Panics
    /// If a position lies past the end of the epoch.
    pub fn samples_at(&self, positions: Range<usize>) -> Vec<usize> {
        let order = self.key.at(self.step / self.steps_per_epoch());
        let sample =
            |position| order.permute(self.first() + position as u64, self.samples) as usize;
        positions.map(sample).collect()
    }

    /// Returns a hash of the seed, the sizes and the current step, by which ranks check that they
    /// have the same batch.
    pub fn fingerprint(&self) -> u64 {
        self.key.at(self.samples).at(self.batch).bits(self.step)
    }

    /// The place of the current batch's first sample in its epoch.
    fn first(&self) -> u64 {
        self.step % self.steps_per_epoch() * self.batch
    }
}

/// A sampler saves nothing: its position is the number of the step, which the trainer saves.
impl State for Sampler {
    fn save<'a>(&'a self, _: &mut Snapshot<'a>) -> Result<()> {
        Ok(())
    }

    fn load(&mut self, _: &Restore<'_>) -> Result<()> {
        Ok(())
    }
}
