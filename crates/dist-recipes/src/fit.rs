//! Whether a run suits its host and its ranks.

use dist_core::{Error, Result};

use crate::data::validates_on_all;
use crate::language::Language;
use crate::outputs::export;
use crate::{Recipe, memory};

impl Recipe {
    /// Fails if `local_ranks` of a job's `ranks` could never fit in this host's memory. It is
    /// better to hear that now than from the kernel's out-of-memory killer.
    pub fn check_memory(&self, ranks: usize, local_ranks: usize) -> Result<()> {
        let Some(installed) = memory::installed().map(|bytes| bytes as f64) else { return Ok(()) };
        let config = &self.config;
        let train = config.resolved();
        let sizes = self.sizes()?;
        // Of some state of the whole model, how much this host holds.
        let replicated = local_ranks as f64 / (train.stages * train.tensor) as f64;
        let copies = |sharded_from: u8| match train.zero >= sharded_from {
            true => local_ranks as f64 / ranks as f64,
            false => replicated,
        };
        // Besides its weights, a trained parameter has a gradient and at least one moment.
        let of_trained = copies(3) + copies(2) + if train.servers > 0 { 0.0 } else { copies(1) };
        let of_frozen = if config.init.is_some() { copies(3).min(1.0) } else { copies(3) };
        let state = of_trained * (sizes.trained * size_of::<f32>()) as f64
            + of_frozen * sizes.frozen_bytes as f64;
        let activations = self
            .data
            .language()
            .filter(|_| !train.recompute)
            .map_or(0, Language::usual_activations);
        let activations = activations as f64 * train.precision.dtype().size() as f64 * replicated;
        // Rank 0 gathers the weights beside the trainer's, and then holds the export alone.
        let to_merge = match config.merge {
            true => (state + sizes.frozen_bytes as f64).max(export::bytes(self)? as f64),
            false => 0.0,
        };

        let can_adapt = config.init.is_some() && sizes.frozen == 0;
        let needs = [
            (state, if can_adapt { "; lora needs far less" } else { "" }),
            (state + activations, "; recompute, or a smaller context or micro-batch, needs less"),
            (to_merge, "; that is for merge, so export the adapter alone"),
        ];
        let Some((needed, advice)) = needs.into_iter().find(|&(needed, _)| needed > installed)
        else {
            return Ok(());
        };
        Err(Error::invalid(
            format_args!("a model of {} parameters", sizes.trained + sizes.frozen),
            format_args!(
                "this layout needs more than {:.1} GB on this host, where it may use {:.1} GB{advice}",
                needed / 1e9,
                installed / 1e9,
            ),
        ))
    }

    /// Warnings about options that will not do what they seem to on this many ranks.
    pub(crate) fn doubts(&self, ranks: usize) -> Vec<String> {
        let config = &self.config;
        let train = config.resolved();
        let mut doubts = Vec::new();
        let replicas = ranks / (train.stages * train.tensor) - train.servers;
        let micro_batches = config.batch.div_ceil(train.micro_batch);
        if micro_batches < replicas {
            doubts.push(format!(
                "a batch has {micro_batches} micro-batches, so {} of the {replicas} replicas have no \
                 work; raise batch, or lower micro-batch",
                replicas - micro_batches
            ));
        }
        let early = config.eval_every.map_or(0, |every| config.steps.saturating_sub(1) / every);
        if config.patience.is_some_and(|patience| patience >= early) {
            doubts.push(format!(
                "the run validates {early} times before its last step, too few for its patience to \
                 end; lower eval-every"
            ));
        }
        if validates_on_all(config) {
            doubts.push("the validation data includes all the training data".into());
        }
        doubts
    }
}
