//! The built-in schedules. A *chunk* is one of a rank's stages. Each rank goes through a warm-up of
//! forward passes, a steady phase in which they alternate with backward passes, and a cool-down.

use std::iter::repeat_n;

use dist_core::{Error, Result};

use super::Pass::{Backward, BackwardInput, BackwardWeights, Forward};
use super::validate::check_size;
use super::{Action, Pass, Schedule, ScheduleKind};

impl Schedule {
    /// Generates a built-in schedule, for any count of micro-batches. `chunks`, the stages per
    /// rank, matters only to [`ScheduleKind::Interleaved`]: `ZeroBubbleV` has two, and the others
    /// have one. It fails with no ranks or no chunks, with more than 4,096 stages, or if stages ×
    /// micro-batches is above 2²².
    pub fn generate(
        kind: ScheduleKind,
        ranks: usize,
        chunks: usize,
        micro_batches: usize,
    ) -> Result<Self> {
        let invalid = |reason: &str| Error::invalid(format_args!("schedule {kind}"), reason);
        let chunks = match kind {
            ScheduleKind::Interleaved => chunks,
            ScheduleKind::ZeroBubbleV => 2,
            _ => 1,
        };
        if ranks == 0 || chunks == 0 {
            let noun = if ranks == 0 { "rank" } else { "chunk" };
            return Err(invalid(&format!("it needs at least one {noun}")));
        }
        let stages = ranks.saturating_mul(chunks);
        check_size(stages, micro_batches).map_err(|reason| invalid(&reason))?;

        let rank_of = |stage: usize| match kind {
            ScheduleKind::ZeroBubbleV => stage.min(stages - 1 - stage),
            _ => stage % ranks,
        };
        let actions_of = |rank: usize| {
            let mut list = List::new(stages, micro_batches);
            match kind {
                ScheduleKind::GPipe => one_f_one_b(&mut list, rank, micro_batches),
                ScheduleKind::OneFOneB => one_f_one_b(&mut list, rank, ranks - 1 - rank),
                ScheduleKind::Interleaved => interleaved(&mut list, rank, ranks, chunks),
                ScheduleKind::ZeroBubble => zero_bubble(&mut list, rank, ranks),
                ScheduleKind::ZeroBubbleV => zero_bubble_v(&mut list, rank, ranks),
            }
            list.actions
        };
        let (actions, placement) = ((0..ranks).map(actions_of), (0..stages).map(rank_of));
        let schedule =
            Self { actions: actions.collect(), placement: placement.collect(), micro_batches };
        Ok(schedule.validated()?)
    }
}

/// One rank's actions. Every pass of a stage takes the micro-batches in order, so a generator only
/// says which stage and pass come next.
struct List {
    actions: Vec<Action>,
    /// The next micro-batch, by stage and pass.
    next: Vec<[usize; Pass::ALL.len()]>,
    micro_batches: usize,
}

impl List {
    fn new(stages: usize, micro_batches: usize) -> Self {
        Self { actions: Vec::new(), next: vec![Default::default(); stages], micro_batches }
    }

    /// Passes beyond the last micro-batch are left out. Taking whole micro-batches out of a sound
    /// schedule leaves a sound one, so a pattern may assume that there are enough.
    fn push(&mut self, stage: usize, pass: Pass) {
        let micro_batch = self.next[stage][pass as usize];
        if micro_batch == self.micro_batches {
            return;
        }
        self.next[stage][pass as usize] += 1;
        let mut action = Action { stage, pass, micro_batch };
        // The first stage sends no gradients, so it gains nothing from halves that follow each
        // other, and a whole backward pass is kinder to the cache.
        if (stage, pass) == (0, BackwardWeights) {
            let half = Action { pass: BackwardInput, ..action };
            if self.actions.pop_if(|last| *last == half).is_some() {
                action.pass = Backward;
            }
        }
        self.actions.push(action);
    }

    fn repeat(&mut self, times: usize, pattern: &[(usize, Pass)]) {
        for &(stage, pass) in repeat_n(pattern, times).flatten() {
            self.push(stage, pass);
        }
    }
}

/// With a warm-up of every micro-batch, this is GPipe.
fn one_f_one_b(list: &mut List, stage: usize, warm_up: usize) {
    list.repeat(warm_up, &[(stage, Forward)]);
    list.repeat(list.micro_batches, &[(stage, Forward), (stage, Backward)]);
}

/// Narayanan et al., 2021: a round of micro-batches goes through one chunk after another. Their
/// rounds hold one micro-batch per rank; here any remainder is spread over the rounds.
fn interleaved(list: &mut List, rank: usize, ranks: usize, chunks: usize) {
    let total = list.micro_batches;
    let rounds = (total / ranks).max(1);
    let chunk_order = (0..rounds).flat_map(|round| {
        let size = total / rounds + usize::from(round < total % rounds);
        (0..chunks).flat_map(move |chunk| repeat_n(chunk, size))
    });
    let mut forwards = chunk_order.clone().map(|chunk| chunk * ranks + rank);
    let warm_up = 2 * (ranks - 1 - rank) + (chunks - 1) * total.div_ceil(rounds);
    forwards.by_ref().take(warm_up).for_each(|stage| list.push(stage, Forward));
    for chunk in chunk_order {
        if let Some(stage) = forwards.next() {
            list.push(stage, Forward);
        }
        list.push((chunks - 1 - chunk) * ranks + rank, Backward);
    }
}

/// ZB-H1 of Qi et al., 2024: 1F1B in which the weight gradients of stage `s` lag `s` micro-batches
/// behind, so that every rank holds what the first does.
fn zero_bubble(list: &mut List, stage: usize, stages: usize) {
    let [forward, input, weights] = [Forward, BackwardInput, BackwardWeights].map(|it| (stage, it));
    list.repeat(stages - 1 - stage, &[forward]);
    list.repeat(stage, &[forward, input]);
    list.repeat(list.micro_batches, &[forward, input, weights]);
}

/// ZB-V of the same paper. A rank has one stage on the way down and one on the way back up.
fn zero_bubble_v(list: &mut List, rank: usize, ranks: usize) {
    let passes = |stage| [Forward, BackwardInput, BackwardWeights].map(|pass| (stage, pass));
    let [down_forward, down_input, down_weights] = passes(rank);
    let up @ [up_forward, up_input, up_weights] = passes(2 * ranks - 1 - rank);
    let below = ranks - rank;

    list.repeat(2 * below - 1, &[down_forward]);
    list.repeat(rank, &[up_forward, down_forward]);
    list.repeat(below, &up);

    let steady = list.micro_batches.max(2 * ranks - 1) - ranks;
    list.repeat(steady, &[passes(rank), up].concat());

    list.repeat(rank, &[down_input, up_input]);
    list.repeat(below, &[down_input, down_weights]);
    list.repeat(rank, &[up_weights, down_weights]);
}
