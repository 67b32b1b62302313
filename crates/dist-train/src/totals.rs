use dist_comm::{Group, ReduceOp};
use dist_core::{Error, LossSum, RandomKey, Result};

use crate::exact::ExactSum;

/// The places of a training step's sums. An evaluation has the user's in their stead.
const LOSS: usize = 0;
const WEIGHT: usize = 1;
const SQUARES: usize = 2;

/// What one rank knows of a batch, in integers that all ranks add up in one small all-reduce.
pub(crate) struct Totals {
    sums: Vec<ExactSum>,
    /// Per parameter, how many micro-batches gave it a gradient.
    pub(crate) reached: Vec<i64>,
    /// How many ranks have heard that others wait to join the job.
    pub(crate) asked_to_regroup: i64,
    /// A digest of what must be the same on every rank, such as the step and the global batch.
    digest: i64,
}

impl Totals {
    pub(crate) fn of_step(shared: &[u64], parameters: usize) -> Self {
        Self { reached: vec![0; parameters], ..Self::of_evaluation(shared, SQUARES + 1) }
    }

    pub(crate) fn of_evaluation(shared: &[u64], sums: usize) -> Self {
        let key = shared.iter().fold(RandomKey::new(0), |key, &fact| key.at(fact));
        // 40 bits leave room for the sum over the ranks.
        let digest = (key.bits(0) >> 24) as i64;
        Self { sums: vec![ExactSum::ZERO; sums], reached: Vec::new(), asked_to_regroup: 0, digest }
    }

    pub(crate) fn add_loss(&mut self, loss: LossSum) -> Result<()> {
        check_weight(loss)?;
        self.add(&[loss.sum, loss.weight]);
        Ok(())
    }

    pub(crate) fn add_squares(&mut self, squares: f64) {
        self.sums[SQUARES].add(squares);
    }

    /// Adds one term to each of the first sums.
    pub(crate) fn add(&mut self, terms: &[f64]) {
        self.sums.iter_mut().zip(terms).for_each(|(sum, &term)| sum.add(term));
    }

    pub(crate) fn len(&self) -> usize {
        self.sums.len()
    }

    pub(crate) fn loss(&self) -> LossSum {
        LossSum { sum: self.sums[LOSS].value(), weight: self.sums[WEIGHT].value() }
    }

    /// The sum of the squares of the summed gradient.
    pub(crate) fn squares(&self) -> f64 {
        self.sums[SQUARES].value()
    }

    pub(crate) fn values(&self) -> Vec<f64> {
        self.sums.iter().map(ExactSum::value).collect()
    }

    /// Collective: replaces this with the sum of every rank's.
    pub(crate) fn add_up(&mut self, world: &Group) -> Result<()> {
        let mut words: Vec<_> = self.sums.iter().flat_map(|sum| sum.0).collect();
        words.extend(&self.reached);
        words.extend([self.asked_to_regroup, self.digest]);
        world.all_reduce(&mut words, ReduceOp::Sum)?;
        if words.pop() != Some(self.digest * world.size() as i64) {
            let reason = "the ranks are at different steps, or were given different global batches, \
                          nominal weights or learning rates";
            return Err(Error::invalid("training", reason));
        }
        self.asked_to_regroup = words.pop().unwrap_or_default();
        let (sums, reached) = words.split_at(self.sums.len() * ExactSum::WORDS);
        for (sum, words) in self.sums.iter_mut().zip(sums.as_chunks().0) {
            sum.0 = *words;
        }
        self.reached.copy_from_slice(reached);
        Ok(())
    }
}

/// The sums of an evaluation that measures the loss.
pub(crate) const LOSS_SUMS: usize = 2;

pub(crate) fn write_loss(loss: LossSum, sums: &mut [f64]) -> Result<()> {
    check_weight(loss)?;
    Error::expect_equal("sums of an evaluation of the loss", LOSS_SUMS, sums.len())?;
    sums[LOSS] = loss.sum;
    sums[WEIGHT] = loss.weight;
    Ok(())
}

pub(crate) fn read_loss(sums: Vec<f64>) -> LossSum {
    LossSum { sum: sums[LOSS], weight: sums[WEIGHT] }
}

fn check_weight(loss: LossSum) -> Result<()> {
    if loss.weight.is_finite() && loss.weight >= 0.0 {
        return Ok(());
    }
    Err(Error::mismatch("weight of a loss", "a finite number of at least 0", loss.weight))
}
