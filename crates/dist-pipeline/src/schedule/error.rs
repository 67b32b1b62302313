use std::fmt::{self, Display, Write};

use super::Action;

/// How many steps the grid shows on each side of the bad one.
const GRID_REACH: usize = 8;
/// How many ranks it shows on each side.
const GRID_RANKS: usize = 16;

/// Why a list of actions, or a text, is not a [`Schedule`](super::Schedule).
#[derive(Clone, PartialEq, Eq)]
pub struct ScheduleError {
    reason: String,
    grid: String,
}

impl ScheduleError {
    pub(super) fn new(reason: impl Display) -> Self {
        Self { reason: reason.to_string(), grid: String::new() }
    }

    /// A fault at `step` of `rank`. That may be one past its last, for something missing.
    pub(super) fn at(
        actions: &[Vec<Action>],
        (rank, step): (usize, usize),
        reason: impl Display,
    ) -> Self {
        let steps = step.saturating_sub(GRID_REACH)..step + GRID_REACH + 1;
        let ranks = rank.saturating_sub(GRID_RANKS)..actions.len().min(rank + GRID_RANKS + 1);
        let shown = |rank: usize| actions[rank].iter().take(steps.end).skip(steps.start);
        let widths = ranks.clone().flat_map(shown).map(|action| action.to_string().len());
        let width = widths.max().unwrap_or(0).max(steps.end.to_string().len());

        let columns = ranks.clone().map(|rank| shown(rank).count()).max().unwrap_or(0);
        let numbers = steps.clone().take(columns).map(|step| step.to_string());
        let mut grid = String::new();
        let mut line = |label: &str, cells: Vec<String>| {
            let cells: String = cells.iter().map(|cell| format!(" {cell:>width$}")).collect();
            _ = writeln!(grid, "{label:<9}{cells}");
        };
        line("step", numbers.collect());
        for row in ranks {
            line(&format!("rank {row}"), shown(row).map(Action::to_string).collect());
            if row == rank {
                let mut marks = vec![String::new(); step - steps.start];
                marks.push("^".repeat(width));
                line("", marks);
            }
        }
        Self { reason: format!("rank {rank}, step {step}: {reason}"), grid }
    }

    /// Returns lines of text that show the ranks' actions around the bad step, with a mark under
    /// it. They are empty if no one step is at fault.
    pub fn grid(&self) -> &str {
        &self.grid
    }
}

impl Display for ScheduleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid schedule: {}", self.reason)
    }
}

/// With the grid, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for ScheduleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}\n{}", self.grid)
    }
}

impl std::error::Error for ScheduleError {}

impl From<ScheduleError> for dist_core::Error {
    fn from(error: ScheduleError) -> Self {
        Self::external(error)
    }
}
