use dist_core::{LossSum, Result};

use crate::block::Pass;
use crate::device::Device;

/// The two ends of one step or one evaluation: the first block's inputs for each micro-batch of the
/// global batch, and what the last block's outputs are judged by.
pub trait Objective<D: Device> {
    /// The number of samples in the global batch.
    fn size(&self) -> usize;

    /// A number that tells this batch from others. Ranks whose numbers differ get an error.
    fn fingerprint(&self) -> u64;

    /// The [nominal weight](crate::Dataset::nominal_weight) of a sample.
    fn nominal_weight(&self) -> f64 {
        1.0
    }

    /// The first block's inputs for a micro-batch.
    fn inputs(&mut self, pass: &Pass<'_>) -> Result<Vec<D::Tensor>>;

    /// A micro-batch's loss. When training it also returns, for each floating-point output, the
    /// gradient of [`Pass::loss_factor`] × the summed loss.
    fn loss(
        &mut self,
        pass: &Pass<'_>,
        outputs: Vec<D::Tensor>,
    ) -> Result<(LossSum, Vec<D::Tensor>)>;

    /// Adds a micro-batch's terms to the `sums` of an evaluation, which are zeros at each call. By
    /// default they are two: the loss's sum and its weight.
    fn measure(
        &mut self,
        pass: &Pass<'_>,
        outputs: Vec<D::Tensor>,
        sums: &mut [f64],
    ) -> Result<()> {
        let (loss, _) = self.loss(pass, outputs)?;
        crate::totals::write_loss(loss, sums)
    }
}
