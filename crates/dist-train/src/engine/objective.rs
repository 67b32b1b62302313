use dist_core::{LossSum, Result};

use crate::block::Pass;
use crate::device::Device;

/// The data and the loss of one step or one evaluation. It gives the first block's inputs for each
/// micro-batch of the global batch, and computes the loss of the last block's outputs.
pub trait Objective<D: Device> {
    /// The number of samples in the global batch.
    fn size(&self) -> usize;

    /// Returns a hash that tells this batch from others. A step fails if the ranks' hashes differ.
    fn fingerprint(&self) -> u64;

    /// Returns the [nominal weight](crate::Dataset::nominal_weight) of a sample: roughly its weight
    /// in the loss, such as its number of tokens. The default is 1.
    fn nominal_weight(&self) -> f64 {
        1.0
    }

    /// Returns the first block's inputs for the micro-batch of `pass`.
    fn inputs(&mut self, pass: &Pass<'_>) -> Result<Vec<D::Tensor>>;

    /// Returns the loss of the last block's `outputs` for one micro-batch. When training it also
    /// returns, for each floating-point output, the gradient of [`Pass::loss_factor`] × the summed
    /// loss.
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
