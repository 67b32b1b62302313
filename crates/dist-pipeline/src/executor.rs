use std::time::{Duration, Instant};

use dist_comm::Group;
use dist_core::{BufferPool, Error, Result, Tensor};

use crate::links::Links;
use crate::{Action, Pass, Schedule, Span};

/// What one rank's stages compute. [`execute`] calls it in the order of the schedule, and moves
/// what each call returns to the next stage or, for gradients, to the one before.
///
/// The first stage's forward pass and the last stage's backward pass are given an empty list. What
/// the last stage's forward pass and the first stage's backward pass return is dropped.
pub trait Stages {
    /// Runs the forward pass of `stage` on one micro-batch. It returns the stage's outputs, and
    /// keeps what the backward pass needs.
    fn forward(
        &mut self,
        stage: usize,
        micro_batch: usize,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>>;

    /// Turns the gradients of the stage's outputs into those of its inputs.
    fn backward_input(
        &mut self,
        stage: usize,
        micro_batch: usize,
        output_gradients: Vec<Tensor>,
    ) -> Result<Vec<Tensor>>;

    /// Makes the gradients of the stage's weights, and frees what was kept for the micro-batch.
    fn backward_weights(&mut self, stage: usize, micro_batch: usize) -> Result<()>;

    /// Runs the whole backward pass of `stage` on one micro-batch, and returns the inputs'
    /// gradients. By default it calls [`Stages::backward_input`] and then
    /// [`Stages::backward_weights`].
    fn backward(
        &mut self,
        stage: usize,
        micro_batch: usize,
        output_gradients: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let input_gradients = self.backward_input(stage, micro_batch, output_gradients)?;
        self.backward_weights(stage, micro_batch)?;
        Ok(input_gradients)
    }
}

/// Where one rank's time went in [`execute`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timings {
    /// When each call of [`Stages`] began and ended, in seconds since all ranks had entered
    /// [`execute`].
    pub spans: Vec<Span>,
    /// The time outside the calls of [`Stages`], spent waiting for other ranks and moving tensors.
    pub waiting: Duration,
}

/// Collective: runs this rank's part of `schedule`, whose ranks are those of `group`.
///
/// Tensors of any type and shape travel on tag 28777, and arrive in memory from `buffers`. A
/// message holds at most 65,536 tensors, each of at most 16 axes and 64 GiB. No rank waits for a
/// send before its last action, so a schedule needs no buffering from the back end. Between stages
/// on one rank, tensors are handed over as they are.
///
/// Ranks that pass different schedules get an error before anything runs. Any error, one from
/// `stages` included, aborts the group.
pub fn execute(
    group: &Group,
    schedule: &Schedule,
    buffers: &BufferPool,
    stages: &mut dyn Stages,
) -> Result<Timings> {
    run(group, schedule, buffers, stages).inspect_err(|error| group.abort(error))
}

fn run(
    group: &Group,
    schedule: &Schedule,
    buffers: &BufferPool,
    stages: &mut dyn Stages,
) -> Result<Timings> {
    let called = Instant::now();
    schedule.check_group(group)?;
    check_agreement(group, schedule)?;
    let began = Instant::now();
    let mut links = Links::open(group, schedule, buffers);
    let actions = schedule.actions(group.rank());
    let (mut spans, mut busy) = (Vec::with_capacity(actions.len()), Duration::ZERO);
    for &action in actions {
        let taken = action.takes(schedule.stages()).map(|handover| links.take(handover));
        let tensors = taken.transpose()?.unwrap_or_default();
        let start = began.elapsed();
        let results = perform(stages, action, tensors).inspect_err(|error| {
            let Action { stage, pass, micro_batch } = action;
            group.abort(format_args!("stage {stage}, {pass}, micro-batch {micro_batch}: {error}"));
        })?;
        let end = began.elapsed();
        if let Some(handover) = action.gives(schedule.stages()) {
            links.give(handover, results)?;
        }
        links.poll()?;
        busy += end - start;
        spans.push(Span { action, start: start.as_secs_f64(), end: end.as_secs_f64() });
    }
    links.close()?;
    Ok(Timings { spans, waiting: called.elapsed().saturating_sub(busy) })
}

fn perform(stages: &mut dyn Stages, action: Action, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let Action { stage, pass, micro_batch } = action;
    match pass {
        Pass::Forward => stages.forward(stage, micro_batch, tensors),
        Pass::Backward => stages.backward(stage, micro_batch, tensors),
        Pass::BackwardInput => stages.backward_input(stage, micro_batch, tensors),
        Pass::BackwardWeights => stages.backward_weights(stage, micro_batch).map(|()| Vec::new()),
    }
}

impl Schedule {
    pub(crate) fn check_group(&self, group: &Group) -> Result<()> {
        Error::expect_equal("ranks in the group, for its schedule", self.ranks(), group.size())
    }
}

fn check_agreement(group: &Group, schedule: &Schedule) -> Result<()> {
    if group.size() == 1 {
        return Ok(());
    }
    let mine = [
        schedule.stages() as u64,
        schedule.micro_batches() as u64,
        schedule.has_backward().into(),
        schedule.fingerprint(),
    ];
    let mut all = vec![mine; group.size()];
    group.all_gather(&mine, all.as_flattened_mut())?;
    let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
    let describe = |rank: usize| {
        let [stages, micro_batches, has_backward, fingerprint] = all[rank];
        let mode = if has_backward == 0 { ", forward only" } else { "" };
        format!(
            "rank {rank} has {stages} stages and {micro_batches} micro-batches{mode} \
             (hash {fingerprint:016x})"
        )
    };
    let difference = format!("{}, but {}", describe(0), describe(other));
    Err(Error::invalid("the pipeline's ranks run different schedules", difference))
}
