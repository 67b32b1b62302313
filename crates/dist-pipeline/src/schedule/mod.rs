//! Schedules as data: for each rank, a list of actions.

mod action;
mod error;
mod generate;
mod kind;
mod play;
mod text;
mod validate;

use dist_core::RandomKey;

pub(crate) use self::action::Handover;
pub use self::action::{Action, Pass};
pub use self::error::ScheduleError;
pub use self::kind::ScheduleKind;
pub use self::play::Span;
pub(crate) use self::play::play;

const MAX_STAGES: usize = 1 << 12;
/// The most stages × micro-batches, which bounds every table that is sized by a schedule.
const MAX_CELLS: usize = 1 << 22;

/// A pipeline schedule: the passes that each rank runs in one training step, in order. A value of
/// this type has been validated:
///
/// - Each stage lives on one rank, and each rank has a stage.
/// - Each stage takes each micro-batch through `F` and then `B`, or through `F`, `I` and `W`; or
///   there are only forward passes.
/// - Each stage makes its weight gradients (`B` or `W`) in micro-batch order, so that they can be
///   added along the one [`Subtree`](dist_core::Subtree) tree as they come.
/// - No ranks wait for each other in a circle.
///
/// The text form, which [`Display`](std::fmt::Display) writes and [`str::parse`] reads, has a line
/// of [`Action`]s per rank. Spaces or commas separate them, and `#` starts a comment.
///
/// ```
/// use dist_pipeline::{Schedule, ScheduleKind};
///
/// let written: Schedule = "0F0 0F1 0B0 0B1 \n 1F0 1B0 1F1 1B1".parse()?;
/// assert_eq!(written, Schedule::generate(ScheduleKind::OneFOneB, 2, 1, 2)?);
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    actions: Vec<Vec<Action>>,
    /// The rank of each stage.
    placement: Vec<usize>,
    micro_batches: usize,
}

impl Schedule {
    /// The longest text that is parsed as a schedule, in bytes: 16 MiB.
    pub const MAX_TEXT_BYTES: usize = 16 << 20;

    /// Creates a schedule from one list of actions per rank, and fails if they break a rule of
    /// [`Schedule`]. The counts of stages and micro-batches, and where the stages live, are read
    /// from the actions.
    pub fn new(actions: Vec<Vec<Action>>) -> Result<Self, ScheduleError> {
        let (placement, micro_batches) = validate::layout(&actions)?;
        Self { actions, placement, micro_batches }.validated()
    }

    /// Returns the number of ranks that the schedule runs on.
    pub fn ranks(&self) -> usize {
        self.actions.len()
    }

    /// Returns the number of stages that the model is cut into, over all ranks.
    pub fn stages(&self) -> usize {
        self.placement.len()
    }

    /// Returns the number of micro-batches that a batch is cut into.
    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// Returns the rank that runs `stage`. For a generated schedule, that does not depend on the
    /// count of micro-batches.
    ///
    /// # Panics
    /// If there is no such stage.
    pub fn rank_of(&self, stage: usize) -> usize {
        self.placement[stage]
    }

    /// The stages that live on `rank`, in ascending order.
    pub fn stages_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.stages()).filter(move |&stage| self.placement[stage] == rank)
    }

    /// Returns the actions that `rank` runs, in order.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn actions(&self, rank: usize) -> &[Action] {
        &self.actions[rank]
    }

    /// Returns a copy of the schedule without its backward passes, for evaluation.
    pub fn forward_only(&self) -> Self {
        self.filtered(|action| action.pass == Pass::Forward)
    }

    /// The same with no more than `micro_batches`. What is left of a sound schedule is sound.
    pub(crate) fn truncated(&self, micro_batches: usize) -> Self {
        let micro_batches = micro_batches.min(self.micro_batches);
        Self { micro_batches, ..self.filtered(|action| action.micro_batch < micro_batches) }
    }

    fn filtered(&self, keep: impl Fn(&Action) -> bool) -> Self {
        let mut schedule = self.clone();
        schedule.actions.iter_mut().for_each(|actions| actions.retain(&keep));
        schedule
    }

    /// Returns whether the schedule has any backward pass, and so can train.
    pub fn has_backward(&self) -> bool {
        self.actions.iter().flatten().any(|action| action.pass != Pass::Forward)
    }

    /// A hash that is the same in every process.
    pub(crate) fn fingerprint(&self) -> u64 {
        let word = |action: &Action| {
            (action.micro_batch * self.stages() + action.stage) * 4 + action.pass as usize
        };
        let words = self.placement.iter().copied().chain(self.actions.iter().flatten().map(word));
        words.fold(RandomKey::new(0), |key, word| key.at(word as u64)).bits(0)
    }
}
