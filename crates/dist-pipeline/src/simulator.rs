use dist_core::{Error, Result};

use crate::schedule::play;
use crate::{Action, Pass, Schedule, Span};

/// The timeline, bubble and activation memory of one step, as [`Schedule::simulate`] predicts them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Simulation {
    /// Each rank's actions in order, with the times at which they start and end.
    pub spans: Vec<Vec<Span>>,
    /// The time at which the last rank is done, in the unit of the costs.
    pub duration: f64,
    /// The pipeline bubble: idle ÷ busy time, over all ranks and the whole step. It is 0 if nothing
    /// is busy.
    pub bubble: f64,
    /// The most micro-batches that any rank holds stashes for, each from its forward pass until its
    /// weight gradients. On a rank with `v` stages, one stage's stash counts as 1 / `v`.
    pub peak_activations: f64,
}

impl Schedule {
    /// Simulates one step, in which an action takes `cost(action)` and tensors take `latency` to
    /// reach another rank, both in any one unit. It fails if a time is negative or not finite.
    ///
    /// ```
    /// use dist_pipeline::{Schedule, ScheduleKind};
    ///
    /// let schedule = Schedule::generate(ScheduleKind::OneFOneB, 4, 1, 8)?;
    /// let simulation = schedule.simulate(|action| action.pass.unit_cost(), 0.0)?;
    /// assert_eq!((simulation.bubble, simulation.peak_activations), (3.0 / 8.0, 4.0));
    /// # Ok::<(), dist_core::Error>(())
    /// ```
    pub fn simulate(
        &self,
        mut cost: impl FnMut(Action) -> f64,
        latency: f64,
    ) -> Result<Simulation> {
        check_cost("latency", latency)?;
        let (mut busy, mut checked) = (0.0, Ok(()));
        let mut checked_cost = |action| {
            let cost = cost(action);
            if checked.is_ok() {
                checked = check_cost(format_args!("cost of {action}"), cost);
            }
            busy += cost;
            cost
        };
        let spans = play(self, &mut checked_cost, latency);
        checked?;
        let duration = spans.iter().flatten().map(|span| span.end).fold(0.0, f64::max);
        let available = duration * self.ranks() as f64;
        check_cost("sum of the costs", available)?;
        let bubble = if busy > 0.0 { (available - busy).max(0.0) / busy } else { 0.0 };
        let peaks = (0..self.ranks()).map(|rank| self.peak_activations(rank));
        Ok(Simulation { spans, duration, bubble, peak_activations: peaks.fold(0.0, f64::max) })
    }

    fn peak_activations(&self, rank: usize) -> f64 {
        let keeps_stashes = self.actions(rank).iter().any(|action| action.pass != Pass::Forward);
        let (mut held, mut peak) = (0, 0);
        for action in self.actions(rank) {
            held += usize::from(action.pass == Pass::Forward);
            peak = peak.max(held);
            held -= usize::from(action.pass.gives_weight_gradients() || !keeps_stashes);
        }
        peak as f64 / self.stages_of(rank).count() as f64
    }
}

pub(crate) fn check_cost(what: impl std::fmt::Display, cost: f64) -> Result<()> {
    if cost.is_finite() && cost >= 0.0 {
        return Ok(());
    }
    Err(Error::mismatch(what, "a finite number, 0 or more", cost))
}
