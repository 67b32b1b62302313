//! `gpt-tiny` within a benchmark's own process, so that sides can take turns step by step.

use anyhow::Result;
use dist_comm::Group;
use dist_core::{BufferPool, RandomKey, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_train::{Config, Dataset, Mesh, Trainer};

/// One rank's trainer, on random tokens.
#[derive(Debug)]
pub struct TinyGpt(Trainer);

struct Noise;

impl Dataset for Noise {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> dist_core::Result<Vec<Tensor>> {
        let shape = [samples.len(), Gpt::tiny().context];
        Ok(vec![Tensor::from_slice(pool, &shape, &TinyGpt::tokens(samples))?])
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> dist_core::Result<Vec<Tensor>> {
        self.inputs(&Vec::from_iter(samples.iter().map(|sample| sample + 1)), pool)
    }
}

impl TinyGpt {
    /// The sequences in a step.
    pub const BATCH: usize = 32;

    /// Collective: a model with its first weights.
    pub fn new(group: &Group, config: &Config) -> Result<Self> {
        Ok(Self(Trainer::new(Mesh::new(group, config)?, Gpt::tiny().layers()?)?))
    }

    /// The sequences of these samples, one after another. A sample's targets are the next one.
    pub fn tokens(samples: &[usize]) -> Vec<u32> {
        let Gpt { context, vocabulary, .. } = Gpt::tiny();
        let sequence = |&sample: &usize| {
            let key = RandomKey::new(sample as u64);
            (0..context as u64).map(move |at| key.below(at, vocabulary as u64) as u32)
        };
        samples.iter().flat_map(sequence).collect()
    }

    /// Collective: trains one step, on samples that it has not seen.
    pub fn step(&mut self) -> Result<()> {
        let first = self.0.steps() as usize * Self::BATCH;
        self.0.step(&Noise, &Vec::from_iter(first..first + Self::BATCH), &CrossEntropy)?;
        Ok(())
    }
}
