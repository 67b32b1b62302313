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
    /// Batches of `batch` out of `samples`.
    pub fn new(samples: usize, batch: usize, seed: u64) -> Result<Self> {
        for (name, count) in [("number of samples", samples), ("batch", batch)] {
            if count == 0 {
                return Err(Error::mismatch(name, "at least 1", 0));
            }
        }
        let key = RandomKey::new(seed).named("samples");
        Ok(Self { samples: samples as u64, batch: batch as u64, key, step: 0 })
    }

    /// Steps per pass over the samples.
    pub fn steps_per_epoch(&self) -> u64 {
        self.samples.div_ceil(self.batch)
    }

    /// The samples of a step, counted from 0.
    pub fn batch(&self, step: u64) -> Vec<usize> {
        let at_step = self.at_step(step);
        at_step.samples_at(0..at_step.size())
    }

    /// The same with the batch of `step` as its current one. At first that is the batch of step 0.
    pub fn at_step(self, step: u64) -> Self {
        Self { step, ..self }
    }

    /// The number of samples in the current batch.
    pub fn size(&self) -> usize {
        self.batch.min(self.samples - self.first()) as usize
    }

    /// The samples at these positions of the current batch.
    ///
    /// # Panics
    /// If a position lies past the end of the epoch.
    pub fn samples_at(&self, positions: Range<usize>) -> Vec<usize> {
        let order = self.key.at(self.step / self.steps_per_epoch());
        let sample =
            |position| order.permute(self.first() + position as u64, self.samples) as usize;
        positions.map(sample).collect()
    }

    /// A number that tells the current batch from others.
    pub fn fingerprint(&self) -> u64 {
        self.key.at(self.samples).at(self.batch).bits(self.step)
    }

    /// The place of the current batch's first sample in its epoch.
    fn first(&self) -> u64 {
        self.step % self.steps_per_epoch() * self.batch
    }
}

/// Its position is the number of the step, which the trainer saves, so it adds nothing.
impl State for Sampler {
    fn save<'a>(&'a self, _: &mut Snapshot<'a>) -> Result<()> {
        Ok(())
    }

    fn load(&mut self, _: &Restore<'_>) -> Result<()> {
        Ok(())
    }
}
