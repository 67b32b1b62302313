//! Where a step's samples come from.

use std::borrow::Cow;
use std::ops::Range;

use dist_core::state::State;
use dist_core::{BufferPool, Error, RandomKey, Result, Sampler, Tensor};

/// Turns samples into tensors, on any rank. A sample is by default a number, and otherwise
/// whatever a [`Batch`] gives.
pub trait Dataset<S = usize>: Sync {
    /// Returns the first layer's inputs for these samples, which lie along each tensor's first
    /// axis.
    fn inputs(&self, samples: &[S], pool: &BufferPool) -> Result<Vec<Tensor>>;

    /// Returns the targets that the loss compares the model's outputs with, for these samples.
    fn targets(&self, samples: &[S], pool: &BufferPool) -> Result<Vec<Tensor>>;

    /// Returns roughly the weight that a sample has in the loss, such as its number of tokens. It
    /// only keeps gradients in a good range for 16 bits: the true weight is what they are divided
    /// by. It must be above 0 and the same on every rank. The default is 1.
    fn nominal_weight(&self) -> f64 {
        1.0
    }
}

/// The samples of one step or one evaluation. Every rank has the same batch, and reads only the
/// micro-batches that it computes. A list or a range of sample numbers is one.
pub trait Batch: Sync {
    /// The type of one sample: its number in a data set, or the record itself.
    type Sample: Clone;

    /// Returns the number of samples in the global batch, over all ranks.
    fn size(&self) -> usize;

    /// Returns the samples at these positions of the batch, which are those of one micro-batch.
    /// There must be exactly one for each position.
    fn read(&self, positions: Range<usize>) -> Result<Cow<'_, [Self::Sample]>>;

    /// Returns a hash that tells this batch from others. A step fails if the ranks' hashes differ.
    fn fingerprint(&self) -> u64;
}

/// A source of one [`Batch`] after another, such as a stream that is larger than memory.
///
/// As a [`State`] it saves its position. Save it with the trainer, as
/// `(&mut trainer, &mut batches)`.
pub trait Batches: Batch + State {
    /// Makes this source the batch of `step`, which counts from 0. That is the step after the last
    /// one that it was asked for, or the same again if that failed. A source that can only go on in
    /// order must refuse any other step, which shows that it was not resumed with the trainer.
    fn prepare(&mut self, step: u64) -> Result<()>;
}

/// [`Batch::read`], checked so that no sample is left out or added without a word.
pub(crate) fn read<B: Batch + ?Sized>(
    batch: &B,
    positions: Range<usize>,
) -> Result<Cow<'_, [B::Sample]>> {
    let samples = batch.read(positions.clone())?;
    Error::expect_equal(
        format_args!("samples at {positions:?} of a batch"),
        positions.len(),
        samples.len(),
    )?;
    Ok(samples)
}

impl Batch for [usize] {
    type Sample = usize;

    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, positions: Range<usize>) -> Result<Cow<'_, [usize]>> {
        Ok(Cow::Borrowed(&self[positions]))
    }

    fn fingerprint(&self) -> u64 {
        self.iter().fold(RandomKey::new(0), |key, &sample| key.at(sample as u64)).bits(0)
    }
}

impl Batch for Range<usize> {
    type Sample = usize;

    fn size(&self) -> usize {
        self.len()
    }

    fn read(&self, positions: Range<usize>) -> Result<Cow<'_, [usize]>> {
        Ok(positions.map(|position| self.start + position).collect())
    }

    fn fingerprint(&self) -> u64 {
        [self.start, self.end].fingerprint()
    }
}

impl Batch for Sampler {
    type Sample = usize;

    fn size(&self) -> usize {
        Sampler::size(self)
    }

    fn read(&self, positions: Range<usize>) -> Result<Cow<'_, [usize]>> {
        Ok(Cow::Owned(self.samples_at(positions)))
    }

    fn fingerprint(&self) -> u64 {
        Sampler::fingerprint(self)
    }
}

impl Batches for Sampler {
    fn prepare(&mut self, step: u64) -> Result<()> {
        *self = self.at_step(step);
        Ok(())
    }
}
