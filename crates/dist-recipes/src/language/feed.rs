//! From samples to the tensors that a network takes.

use dist_core::{BufferPool, Loss, Result, Tensor};
use dist_data::{Sample, Samples};
use dist_hf::Network;
use dist_nn::{CrossEntropy, Llama, OwnLoss};
use dist_train::Dataset;

/// Samples, as one kind of network reads them.
#[derive(Clone)]
pub(crate) struct Feed {
    pub(crate) samples: Samples,
    /// Whether a micro-batch's samples lie end to end. GPT-2 takes rows of one length instead, whose
    /// padding comes after all that has a loss, and so changes nothing.
    is_packed: bool,
}

impl Feed {
    pub(crate) fn new(samples: Samples, network: &Network) -> Self {
        Self { samples, is_packed: matches!(network, Network::Llama(_)) }
    }

    pub(crate) fn loss(&self) -> &'static dyn Loss {
        if self.is_packed { &OwnLoss } else { &CrossEntropy }
    }

    fn read(&self, numbers: &[usize]) -> Result<Vec<Sample>> {
        numbers.iter().map(|&number| self.samples.get(number)).collect()
    }

    /// A row per sample, with what `value` gives for each token but the last, and then `padding`.
    fn rows(
        &self,
        numbers: &[usize],
        pool: &BufferPool,
        padding: u32,
        value: impl Fn(&Sample, usize) -> u32,
    ) -> Result<Vec<Tensor>> {
        let samples = self.read(numbers)?;
        let length = samples.iter().map(|sample| sample.tokens.len() - 1).max().unwrap_or(1);
        let mut rows = Tensor::scratch::<u32>(pool, &[samples.len(), length])?;
        for (row, sample) in rows.as_slice_mut::<u32>()?.chunks_exact_mut(length).zip(&samples) {
            for (at, slot) in row.iter_mut().enumerate() {
                *slot = if at + 1 < sample.tokens.len() { value(sample, at) } else { padding };
            }
        }
        Ok(vec![rows])
    }
}

impl Dataset for Feed {
    fn inputs(&self, numbers: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        if !self.is_packed {
            return self.rows(numbers, pool, 0, |sample, at| sample.tokens[at]);
        }
        let samples = self.read(numbers)?;
        Llama::inputs(samples.iter().map(|it| (&it.tokens[..], &it.has_loss[..])), pool)
    }

    fn targets(&self, numbers: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        if self.is_packed {
            return Ok(Vec::new());
        }
        self.rows(numbers, pool, CrossEntropy::IGNORE, |sample, at| match sample.has_loss[at + 1] {
            true => sample.tokens[at + 1],
            false => CrossEntropy::IGNORE,
        })
    }

    fn nominal_weight(&self) -> f64 {
        self.samples.counts().mean_tokens_with_loss()
    }
}
