use dist_comm::{Group, ReduceOp};
use dist_core::{Error, LossSum, RandomKey, Result};

use crate::exact::ExactSum;

/// What one rank knows of a batch, in integers that all ranks add up.
pub(crate) struct Tally {
    loss: ExactSum,
    weight: ExactSum,
    pub(crate) squares: ExactSum,
    /// A digest of the step and the global batch, which must be the same everywhere.
    digest: i64,
    /// Per parameter, how many micro-batches gave it a gradient. Empty if all always do.
    pub(crate) reached: Vec<i64>,
}

impl Tally {
    pub(crate) fn new(step: u64, batch: &[usize], nominal_weight: f64) -> Self {
        let key = RandomKey::new(step).at(nominal_weight.to_bits());
        let key = batch.iter().fold(key, |key, &sample| key.at(sample as u64));
        let (zero, digest) = (ExactSum::ZERO, (key.bits(0) >> 24) as i64);
        Self { loss: zero, weight: zero, squares: zero, digest, reached: Vec::new() }
    }

    pub(crate) fn add_loss(&mut self, loss: LossSum) -> Result<()> {
        if !(loss.weight.is_finite() && loss.weight >= 0.0) {
            return Err(Error::mismatch(
                "weight of a loss",
                "a finite number of at least 0",
                loss.weight,
            ));
        }
        self.loss.add(loss.sum);
        self.weight.add(loss.weight);
        Ok(())
    }

    pub(crate) fn loss(&self) -> LossSum {
        LossSum { sum: self.loss.value(), weight: self.weight.value() }
    }

    /// Collective: replaces this with the sum of every rank's.
    pub(crate) fn add_up(&mut self, world: &Group) -> Result<()> {
        let mut words =
            [&self.loss.0[..], &self.weight.0, &self.squares.0, &self.reached, &[self.digest]]
                .concat();
        world.all_reduce(&mut words, ReduceOp::Sum)?;
        if words.pop() != Some(self.digest * world.size() as i64) {
            let reason = "the ranks are at different steps, or were given different global batches \
                          or nominal weights";
            return Err(Error::invalid("training", reason));
        }
        let (sums, reached) = words.split_at(3 * ExactSum::WORDS);
        for (sum, words) in [&mut self.loss, &mut self.weight, &mut self.squares]
            .into_iter()
            .zip(sums.as_chunks().0)
        {
            sum.0 = *words;
        }
        self.reached.copy_from_slice(reached);
        Ok(())
    }
}
