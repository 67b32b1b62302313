//! How the blocks are cut into stages, and the order in which a rank runs its passes.

use std::ops::Range;

use dist_core::Result;

use super::passes::Passes;
use crate::block::Block;
use crate::config::Config;
use crate::device::Transport;

/// Consecutive blocks, and the pipeline rank that runs them.
#[derive(Debug)]
pub(crate) struct Stage {
    pub(super) blocks: Range<usize>,
    pub(super) rank: usize,
}

/// `costs` has the cost of each block.
pub(crate) fn cut_into_stages(config: &Config, costs: &[f64]) -> Result<Vec<Stage>> {
    match config.stages {
        #[cfg(feature = "pipeline")]
        2.. => {
            let schedule = pipeline::schedule(config, 1)?;
            let cuts = dist_pipeline::balance(costs, schedule.stages())?.into_iter().enumerate();
            Ok(cuts
                .map(|(stage, blocks)| Stage { blocks, rank: schedule.rank_of(stage) })
                .collect())
        }
        _ => Ok(vec![Stage { blocks: 0..costs.len(), rank: 0 }]),
    }
}

impl<D: Transport, B: Block<D>> Passes<'_, D, B> {
    /// Runs every round of this replica: forward, and backward too if it is training.
    pub(super) fn run(mut self) -> Result<()> {
        let rounds = self.assignment.rounds();
        let result = match self.mesh.config.stages {
            #[cfg(feature = "pipeline")]
            2.. => pipeline::run(&mut self, rounds),
            _ => (0..rounds).try_for_each(|round| {
                self.run_forward(0, round, Vec::new())?;
                if self.is_training() {
                    self.run_backward(0, round, Vec::new(), false)?;
                }
                Ok(())
            }),
        };
        self.store.release();
        result
    }
}

#[cfg(feature = "pipeline")]
mod pipeline {
    use dist_core::{Result, Tensor};
    use dist_pipeline::{Schedule, Stages};

    use super::{Block, Config, Passes, Transport};

    pub(super) fn schedule(config: &Config, rounds: usize) -> Result<Schedule> {
        Schedule::generate(config.schedule, config.stages, config.chunks, rounds)
    }

    pub(super) fn run<D: Transport>(
        passes: &mut Passes<'_, D, impl Block<D>>,
        rounds: usize,
    ) -> Result<()> {
        let Passes { mesh, device, .. } = *passes;
        let mut schedule = schedule(&mesh.config, rounds)?;
        if !passes.is_training() {
            schedule = schedule.forward_only();
        }
        dist_pipeline::execute(&mesh.pipeline, &schedule, device.host_buffers(), passes).map(drop)
    }

    impl<D: Transport, B: Block<D>> Passes<'_, D, B> {
        /// Runs `pass` on tensors that travel between stages through the host.
        fn on_device(
            &mut self,
            name: &'static str,
            tensors: Vec<Tensor>,
            pass: impl FnOnce(&mut Self, Vec<D::Tensor>) -> Result<Vec<D::Tensor>>,
        ) -> Result<Vec<Tensor>> {
            let _scope = self.meter.profiler.scope(name);
            let device = self.device;
            let tensors = tensors.into_iter().map(|tensor| device.upload_tensor(tensor));
            let results = pass(self, tensors.collect::<Result<_>>()?)?;
            results.into_iter().map(|tensor| device.download_tensor(tensor)).collect()
        }
    }

    impl<D: Transport, B: Block<D>> Stages for Passes<'_, D, B> {
        fn forward(
            &mut self,
            stage: usize,
            round: usize,
            inputs: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            self.on_device("stage forward", inputs, |passes, inputs| {
                passes.run_forward(stage, round, inputs)
            })
        }

        fn backward(
            &mut self,
            stage: usize,
            round: usize,
            gradients: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            self.on_device("stage backward", gradients, |passes, gradients| {
                passes.run_backward(stage, round, gradients, false)
            })
        }

        fn backward_input(
            &mut self,
            stage: usize,
            round: usize,
            gradients: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            self.on_device("stage backward to inputs", gradients, |passes, gradients| {
                passes.run_backward(stage, round, gradients, true)
            })
        }

        fn backward_weights(&mut self, stage: usize, round: usize) -> Result<()> {
            let _scope = self.meter.profiler.scope("stage backward to weights");
            self.run_backward_weights(stage, round)
        }
    }
}
