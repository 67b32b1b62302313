use super::play::play;
use super::{Action, MAX_CELLS, MAX_STAGES, Pass, Schedule, ScheduleError};

/// The rank of each stage, and the number of micro-batches.
pub(super) fn layout(actions: &[Vec<Action>]) -> Result<(Vec<usize>, usize), ScheduleError> {
    if actions.is_empty() {
        return Err(ScheduleError::new("it has no ranks"));
    }
    let (mut placement, mut micro_batches) = (Vec::new(), 0);
    for (rank, list) in actions.iter().enumerate() {
        if list.is_empty() {
            return Err(ScheduleError::new(format_args!("rank {rank} has no actions")));
        }
        for (step, action) in list.iter().enumerate() {
            let fault = |reason: String| ScheduleError::at(actions, (rank, step), reason);
            let stages = placement.len().max(action.stage.saturating_add(1));
            micro_batches = action.micro_batch.saturating_add(1).max(micro_batches);
            check_size(stages, micro_batches).map_err(fault)?;
            placement.resize(stages, None);
            let home = *placement[action.stage].get_or_insert(rank);
            if home != rank {
                return Err(fault(format!("stage {} already lives on rank {home}", action.stage)));
            }
        }
    }
    match placement.iter().position(Option::is_none) {
        Some(stage) => Err(ScheduleError::new(format_args!("no rank runs stage {stage}"))),
        None => Ok((placement.into_iter().flatten().collect(), micro_batches)),
    }
}

pub(super) fn check_size(stages: usize, micro_batches: usize) -> Result<(), String> {
    if stages > MAX_STAGES {
        return Err(format!("{stages} stages are more than the limit of {MAX_STAGES}"));
    }
    if stages.saturating_mul(micro_batches) > MAX_CELLS {
        return Err(format!(
            "{stages} stages × {micro_batches} micro-batches are more than the limit of {MAX_CELLS}"
        ));
    }
    Ok(())
}

/// How far a stage has taken a micro-batch.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Progress {
    Untouched,
    Forwarded,
    WeightsLeft,
    Finished,
}

impl Progress {
    /// Before and after `pass`.
    fn around(pass: Pass) -> (Self, Self) {
        match pass {
            Pass::Forward => (Self::Untouched, Self::Forwarded),
            Pass::Backward => (Self::Forwarded, Self::Finished),
            Pass::BackwardInput => (Self::Forwarded, Self::WeightsLeft),
            Pass::BackwardWeights => (Self::WeightsLeft, Self::Finished),
        }
    }

    /// What a micro-batch that is not finished needs next, in the text form.
    fn next(self, stage: usize, micro_batch: usize) -> String {
        let action = |pass| Action { stage, pass, micro_batch };
        match self {
            Self::Untouched => action(Pass::Forward).to_string(),
            Self::Forwarded => {
                format!("{} or {}", action(Pass::Backward), action(Pass::BackwardInput))
            }
            Self::WeightsLeft | Self::Finished => action(Pass::BackwardWeights).to_string(),
        }
    }
}

impl Schedule {
    pub(super) fn validated(self) -> Result<Self, ScheduleError> {
        self.check_passes()?;
        self.check_deadlock()?;
        Ok(self)
    }

    fn check_passes(&self) -> Result<(), ScheduleError> {
        let mut progress = vec![vec![Progress::Untouched; self.micro_batches]; self.stages()];
        let mut finished = vec![0; self.stages()];
        for (rank, list) in self.actions.iter().enumerate() {
            for (step, &action) in list.iter().enumerate() {
                let Action { stage, pass, micro_batch } = action;
                let fault = |reason| Err(ScheduleError::at(&self.actions, (rank, step), reason));
                let (before, after) = Progress::around(pass);
                let reached = std::mem::replace(&mut progress[stage][micro_batch], after);
                if reached > before {
                    return fault(format!("{action} repeats work that is already done"));
                }
                if reached < before {
                    let needed = match reached {
                        Progress::Forwarded => {
                            Action { pass: Pass::BackwardInput, ..action }.to_string()
                        }
                        _ => reached.next(stage, micro_batch),
                    };
                    return fault(format!("{action} needs {needed} before it"));
                }
                if pass.gives_weight_gradients() {
                    let due = finished[stage];
                    if micro_batch != due {
                        return fault(format!(
                            "{action} comes before the weight gradients of micro-batch {due}, and \
                             a stage must make them in order"
                        ));
                    }
                    finished[stage] += 1;
                }
            }
        }
        let goal = if self.has_backward() { Progress::Finished } else { Progress::Forwarded };
        for (stage, progress) in progress.iter().enumerate() {
            if let Some(micro_batch) = progress.iter().position(|&reached| reached != goal) {
                let rank = self.rank_of(stage);
                let missing = progress[micro_batch].next(stage, micro_batch);
                let (end, reason) = (self.actions[rank].len(), format!("{missing} is missing"));
                return Err(ScheduleError::at(&self.actions, (rank, end), reason));
            }
        }
        Ok(())
    }

    fn check_deadlock(&self) -> Result<(), ScheduleError> {
        let played = play(self, &mut |_| 0.0, 0.0);
        // The action at which a rank is stuck, and the rank that it waits for.
        let stuck = |rank: usize| {
            let action = *self.actions[rank].get(played[rank].len())?;
            Some((action, self.rank_of(action.takes(self.stages())?.source())))
        };
        let Some(mut rank) = (0..self.ranks()).find(|&rank| stuck(rank).is_some()) else {
            return Ok(());
        };
        // Ranks that only wait for the circle are not at fault: follow the waits until one repeats.
        let mut chain = Vec::new();
        while !chain.contains(&rank) {
            chain.push(rank);
            rank = stuck(rank).map_or(rank, |(_, awaited)| awaited);
        }
        let circle = chain.into_iter().skip_while(|&link| link != rank).filter_map(|rank| {
            let (action, awaited) = stuck(rank)?;
            Some(format!("{action} on rank {rank} waits for rank {awaited}"))
        });
        let reason = format!("deadlock: {}", circle.take(8).collect::<Vec<_>>().join(", "));
        Err(ScheduleError::at(&self.actions, (rank, played[rank].len()), reason))
    }
}
