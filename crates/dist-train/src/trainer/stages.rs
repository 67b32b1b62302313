//! How the layers are cut into stages, and the order in which a rank runs its passes.

use std::ops::Range;

use dist_core::{Layer, Real, Result};

use super::passes::Passes;
use crate::{Config, Mesh};

/// The layers of each stage, with the pipeline rank that runs them.
pub(super) type Cuts = Vec<(Range<usize>, usize)>;

pub(super) fn cut<T: Real>(config: &Config, layers: &[Box<dyn Layer<T>>]) -> Result<Cuts> {
    match config.stages {
        #[cfg(feature = "pipeline")]
        2.. => {
            let schedule = pipeline::schedule(config, 1)?;
            let costs: Vec<_> = layers.iter().map(|layer| layer.cost()).collect();
            let cuts = dist_pipeline::balance(&costs, schedule.stages())?.into_iter().enumerate();
            Ok(cuts.map(|(stage, layers)| (layers, schedule.rank_of(stage))).collect())
        }
        _ => Ok(vec![(0..layers.len(), 0)]),
    }
}

/// Runs every round of this replica: forward, and backward too if it is training.
pub(super) fn run<T: Real>(mesh: &Mesh, passes: &mut Passes<'_, T>) -> Result<()> {
    let rounds = passes.assignment.rounds();
    match mesh.config.stages {
        #[cfg(feature = "pipeline")]
        2.. => {
            let mut schedule = pipeline::schedule(&mesh.config, rounds)?;
            if !passes.is_training() {
                schedule = schedule.forward_only();
            }
            let pool = passes.context.buffers;
            dist_pipeline::execute(&mesh.pipeline, &schedule, pool, passes).map(drop)
        }
        _ => (0..rounds).try_for_each(|round| {
            passes.run_forward(0, round, Vec::new())?;
            if passes.is_training() {
                passes.run_backward(0, round, Vec::new(), true)?;
            }
            Ok(())
        }),
    }
}

#[cfg(feature = "pipeline")]
mod pipeline {
    use dist_core::{Real, Result, Tensor};
    use dist_pipeline::{Schedule, Stages};

    use super::{Config, Passes};

    pub(super) fn schedule(config: &Config, rounds: usize) -> Result<Schedule> {
        Schedule::generate(config.schedule, config.stages, config.chunks, rounds)
    }

    impl<T: Real> Stages for Passes<'_, T> {
        fn forward(
            &mut self,
            stage: usize,
            round: usize,
            inputs: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            let _scope = self.meter.profiler.scope("stage forward");
            self.run_forward(stage, round, inputs)
        }

        fn backward(
            &mut self,
            stage: usize,
            round: usize,
            gradients: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            let _scope = self.meter.profiler.scope("stage backward");
            self.run_backward(stage, round, gradients, true)
        }

        fn backward_input(
            &mut self,
            stage: usize,
            round: usize,
            gradients: Vec<Tensor>,
        ) -> Result<Vec<Tensor>> {
            let _scope = self.meter.profiler.scope("stage backward to inputs");
            self.run_backward(stage, round, gradients, false)
        }

        fn backward_weights(&mut self, stage: usize, round: usize) -> Result<()> {
            let _scope = self.meter.profiler.scope("stage backward to weights");
            self.run_backward_weights(stage, round)
        }
    }
}
