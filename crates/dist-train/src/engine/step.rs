//! A training step from top to bottom, and an evaluation.

use std::time::Instant;

use dist_comm::{Generation, Group};
use dist_core::{Error, Real, Result};

use super::passes::Passes;
use super::{Engine, Objective, Step};
use crate::assignment::Assignment;
use crate::block::Block;
use crate::device::Transport;
use crate::gradients::{Attempt, add_tied_uses};
use crate::layout::NORM_RUN;
use crate::totals::Totals;

/// The most sums of one evaluation. Each travels as 536 bytes.
const MAX_SUMS: usize = 1 << 16;

/// A step under way.
pub(super) struct Work {
    pub(super) attempt: Attempt,
    pub(super) totals: Totals,
    /// What the summed loss is multiplied by before the backward pass: the loss scale, over the
    /// nominal weight of the batch.
    pub(super) loss_factor: f64,
}

impl Work {
    /// What turns the summed gradient into the mean, once the totals are added up.
    pub(super) fn to_mean(&self) -> f64 {
        (self.loss_factor * self.totals.loss().weight).recip()
    }

    /// Not finite if the gradient is not, or if the batch weighed nothing.
    pub(super) fn gradient_norm(&self) -> f64 {
        self.totals.squares().sqrt() * self.to_mean()
    }
}

impl<D: Transport> Engine<D> {
    /// Collective: runs the forward pass, the backward pass and the optimizer's update on the
    /// global batch of `objective`, which is the same on every rank. An empty batch is an error.
    ///
    /// With a [staleness](crate::Config::staleness), a worker may return before its gradient has
    /// been applied. It then gets the newest step that the servers have reported.
    pub fn step(
        &mut self,
        blocks: &mut [impl Block<D>],
        objective: &mut dyn Objective<D>,
    ) -> Result<Step> {
        if self.must_regroup {
            return self.or_abort(Err(self.leave_group()));
        }
        let start = Instant::now();
        let before = self.mesh.groups().map(Group::stats);
        let result = match self.ahead {
            Some(_) => self.step_ahead(blocks, objective),
            None => self.step_together(blocks, objective),
        };
        let result = self.or_abort(result);
        // A worker that runs ahead has counted steps whose weights will now never come.
        self.is_torn |= result.is_err() && self.ahead.is_some();
        if let Some(buckets) = self.sums.buckets().filter(|_| result.is_err()) {
            buckets.abandon_step();
        }
        self.meter.stats.add_step(start.elapsed(), before, self.mesh.groups().map(Group::stats));
        result
    }

    /// Collective: ends the group, so that the job can take in new ranks. It waits for the next
    /// step to do so, since by then the loop has logged and saved the last one on every rank.
    fn leave_group(&self) -> Error {
        // Workers that run ahead of their servers are already in a later step.
        let met = if self.mesh.config.staleness == 0 { self.mesh.world.barrier() } else { Ok(()) };
        met.err().unwrap_or_else(|| self.mesh.world.end_generation()).into()
    }

    /// Only the last line changes what a checkpoint holds.
    fn step_together(
        &mut self,
        blocks: &mut [impl Block<D>],
        objective: &mut dyn Objective<D>,
    ) -> Result<Step> {
        let mut work = self.compute_gradients(blocks, objective)?;
        self.add_up(&mut work)?;
        self.must_regroup = work.totals.asked_to_regroup > 0;
        let decision = self.decide(&work)?;
        self.commit(blocks, decision)
    }

    /// Runs this rank's micro-batches forward and backward. Their sums may still be under way.
    pub(super) fn compute_gradients(
        &mut self,
        blocks: &mut [impl Block<D>],
        objective: &mut dyn Objective<D>,
    ) -> Result<Work> {
        let mut work = self.begin(objective)?;
        self.sums.begin(work.attempt)?;
        Passes::new(self, blocks, objective, &mut work.totals, Some(work.loss_factor))?.run()?;
        Ok(work)
    }

    fn begin(&self, objective: &dyn Objective<D>) -> Result<Work> {
        let samples = objective.size();
        if samples == 0 {
            return Err(Error::invalid("training", "the batch is empty"));
        }
        let nominal_weight = objective.nominal_weight();
        if !(nominal_weight.is_finite() && nominal_weight > 0.0) {
            let what = "nominal weight of a sample";
            return Err(Error::mismatch(what, "a finite number above 0", nominal_weight));
        }
        let attempt = Attempt {
            assignment: Assignment::new(&self.mesh, samples),
            step: self.progress.steps,
            loss_scale: self.scaler.scale().into(),
        };
        // The backward pass gets it in the model's type, so that value is the one to divide by later.
        let loss_factor =
            D::Real::of(attempt.loss_scale / (nominal_weight * samples as f64)).as_f64();
        // A schedule of the user's own is code, which the ranks could not compare at the start. A
        // worker that runs ahead does not know the count of updates, so it goes by the steps.
        let config = &self.mesh.config;
        let lr = config.lr_after(if config.staleness > 0 {
            attempt.step
        } else {
            self.progress.updates
        });
        let shared = [
            attempt.step,
            objective.fingerprint(),
            nominal_weight.to_bits(),
            (lr as f32).to_bits().into(),
        ];
        let mut totals = Totals::of_step(&shared, self.layout.parameters.len());
        let generation = self.mesh.world.generation();
        totals.asked_to_regroup = generation.is_some_and(Generation::is_asked_to_end).into();
        Ok(Work { attempt, totals, loss_factor })
    }

    /// Collective: finishes the gradient's sums, and adds up the step's totals.
    fn add_up(&mut self, work: &mut Work) -> Result<()> {
        let Self { mesh, device, layout, meter, sums, .. } = self;
        sums.finish(meter)?;
        meter.wait("tied weights", || add_tied_uses(device, &mesh.ties, layout, sums))?;
        meter.compute("norm", || {
            let mut spoken_for = Vec::new();
            for (_, flat) in layout.trained_flats() {
                let start = flat.own.start - flat.updated.start;
                let own = sums.sum(flat.uses[0])?.slice(start..start + flat.own.len());
                let parts =
                    layout.parts(flat, &flat.own).filter(|part| layout.speaks_for(part.parameter));
                spoken_for.extend(parts.map(|part| own.slice(part.of_range)));
            }
            device
                .sum_squares(&spoken_for, NORM_RUN, &mut |squares| work.totals.add_squares(squares))
        })?;
        meter.wait("agree", || work.totals.add_up(&mesh.world))
    }

    /// Collective: runs the batch of `objective` forward in
    /// [evaluation mode](dist_core::Mode::Evaluate), and returns the totals of the `sums` sums that
    /// it [measures](Objective::measure), at most 65,536.
    ///
    /// The ranks share the work. Each sample counts once, and micro-batches are added exactly, so
    /// the result is the same on any layout. A sum with a term that is not finite is NaN.
    pub fn evaluate(
        &mut self,
        blocks: &mut [impl Block<D>],
        objective: &mut dyn Objective<D>,
        sums: usize,
    ) -> Result<Vec<f64>> {
        self.settle(blocks)?;
        if sums > MAX_SUMS {
            let error =
                Error::mismatch("sums of an evaluation", format_args!("at most {MAX_SUMS}"), sums);
            return self.or_abort(Err(error));
        }
        let mut totals =
            Totals::of_evaluation(&[self.progress.steps, objective.fingerprint()], sums);
        // Evaluation is no part of what the steps cost.
        let meter = std::mem::take(&mut self.meter);
        let result = meter
            .wait("evaluate", || Passes::new(self, blocks, objective, &mut totals, None)?.run());
        self.meter = meter;
        let result = result.and_then(|()| totals.add_up(&self.mesh.world));
        self.or_abort(result).map(|()| totals.values())
    }
}
