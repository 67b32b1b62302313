use std::ops::Range;

use dist_amp::Precision;
use dist_core::{Error, Layer, Real, Result};

use crate::balance;

/// How a [`Pipeline`](super::Pipeline) runs. Ranks may differ in `recompute` and `threads`, which
/// change no result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PipelineOptions {
    /// How many layers each stage takes. By default they are [`balance`]d by [`Layer::cost`].
    pub layers_per_stage: Option<Vec<usize>>,
    /// Whether to keep only each stage's inputs and run it forward again for its backward pass,
    /// like `torch.utils.checkpoint`. The default is false.
    pub recompute: bool,
    /// The type in which activations and their gradients are stashed and sent. Weights and
    /// arithmetic stay in the model's type, which must be f32 for a 16-bit precision. The default
    /// is f32.
    pub precision: Precision,
    /// The seed of the initial weights and of dropout. The default is 0.
    pub seed: u64,
    /// The number of compute threads on this rank, from 1 to 1,024. The default is 1.
    pub threads: usize,
}

impl Default for PipelineOptions {
    fn default() -> Self {
        let precision = Precision::F32;
        Self { layers_per_stage: None, recompute: false, precision, seed: 0, threads: 1 }
    }
}

impl PipelineOptions {
    /// Each stage's layers.
    pub(super) fn cuts<T: Real>(
        &self,
        layers: &[Box<dyn Layer<T>>],
        stages: usize,
    ) -> Result<Vec<Range<usize>>> {
        let Some(counts) = &self.layers_per_stage else {
            return balance(&layers.iter().map(|layer| layer.cost()).collect::<Vec<_>>(), stages);
        };
        let mut end = 0usize;
        let range = |&count: &usize| {
            let start = end;
            end = end.saturating_add(count);
            start..end
        };
        let cuts: Vec<_> = counts.iter().map(range).collect();
        if cuts.len() != stages || end != layers.len() || counts.contains(&0) {
            let expected = format!("{stages} counts above 0 that add up to {}", layers.len());
            return Err(Error::mismatch("layers per stage", expected, format!("{counts:?}")));
        }
        Ok(cuts)
    }
}
