//! Plays a schedule through, which both finds its deadlocks and times its actions.

use super::{Action, Schedule};

/// When an action ran, counted from the start of the step: in seconds if it was measured, and in
/// the costs' unit if it was simulated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The action that ran: its stage, pass and micro-batch.
    pub action: Action,
    /// When the action began, from the start of the step: in seconds, or in a simulation's unit.
    pub start: f64,
    /// When the action ended, from the start of the step: in seconds, or in a simulation's unit.
    pub end: f64,
}

/// Takes every rank as far as it can go. In a deadlock, some lists end early.
pub(crate) fn play(
    schedule: &Schedule,
    cost: &mut dyn FnMut(Action) -> f64,
    latency: f64,
) -> Vec<Vec<Span>> {
    let stages = schedule.stages();
    let mut arrivals: Vec<Option<f64>> = vec![None; 2 * stages * schedule.micro_batches()];
    let mut played = vec![Vec::<Span>::new(); schedule.ranks()];
    let mut woken: Vec<usize> = (0..schedule.ranks()).collect();
    while let Some(rank) = woken.pop() {
        let spans = &mut played[rank];
        for &action in &schedule.actions(rank)[spans.len()..] {
            let arrival = action.takes(stages).map_or(Some(0.0), |it| arrivals[it.index(stages)]);
            let Some(arrival) = arrival else { break };
            let start = spans.last().map_or(arrival, |last| last.end.max(arrival));
            let end = start + cost(action);
            spans.push(Span { action, start, end });
            if let Some(handover) = action.gives(stages) {
                let receiver = schedule.rank_of(handover.stage);
                let delay = if receiver == rank { 0.0 } else { latency };
                arrivals[handover.index(stages)] = Some(end + delay);
                woken.push(receiver);
            }
        }
    }
    played
}
