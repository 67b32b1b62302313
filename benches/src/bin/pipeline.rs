//! `gpt-tiny` on two stages and eight micro-batches: training beside PyTorch's 1F1B, and then each
//! schedule's passes beside the simulator.

use std::collections::HashMap;
use std::process::Command;

use anyhow::Result;
use dist_benches::{
    BEST_ALLOCATOR, Rounds, Section, any_text, distkit, figure, json_output, rounds, torchrun,
};
use dist_comm::{Backend, Options, run_ranks};
use dist_core::{BufferPool, RandomKey, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_pipeline::{Action, Pipeline, PipelineOptions, Schedule, ScheduleKind, Timings};

const RANKS: usize = 2;
const CHUNKS: usize = 2;
const BATCH: usize = 32;
const MICRO_BATCHES: usize = 8;
const STEPS: usize = 24;
const WARM_UP_STEPS: usize = 3;

fn main() -> Result<()> {
    let mut section = Section::new(rounds(7));
    training(&mut section)?;
    passes(&mut section)?;
    section.publish()
}

fn training(section: &mut Section) -> Result<()> {
    let (text, mut figures) = (any_text()?, Rounds::default());
    for _ in 0..section.rounds() {
        let mut peer = torchrun(RANKS, "gpt_torch.py")?;
        peer.envs(BEST_ALLOCATOR).arg(text.path()).args(["1f1b", &STEPS.to_string()]);
        figures.record("PyTorch", tokens_per_second(&mut peer)?);
        for schedule in ["1f1b", "zero-bubble"] {
            let mut train = distkit()?;
            train.args(["train", "--json", "--threads=1", "--data"]).arg(text.path()).args([
                format!("--ranks={RANKS}"),
                format!("--stages={RANKS}"),
                format!("--schedule={schedule}"),
                format!("--batch={BATCH}"),
                format!("--micro-batch={}", BATCH / MICRO_BATCHES),
                format!("--steps={STEPS}"),
            ]);
            figures.record(schedule, tokens_per_second(&mut train)?);
        }
    }
    section.table("training | tokens/s | ÷ PyTorch | ÷ `1f1b`");
    section.row(format!("PyTorch's 1F1B | {:.0} | |", figures.median("PyTorch")));
    let gain = figures.ratio("zero-bubble", "1f1b").to_string();
    for (name, gain) in [("1f1b", String::new()), ("zero-bubble", gain)] {
        let (speed, ratio) = (figures.median(name), figures.ratio(name, "PyTorch"));
        section.row(format!("`{name}` | {speed:.0} | {ratio} | {gain}"));
    }
    Ok(())
}

fn tokens_per_second(command: &mut Command) -> Result<f64> {
    figure(&json_output(command)?, "tokens_per_s")
}

fn passes(section: &mut Section) -> Result<()> {
    let generate = |&kind| Schedule::generate(kind, RANKS, CHUNKS, MICRO_BATCHES);
    let schedules = ScheduleKind::ALL.iter().map(generate).collect::<Result<Vec<_>, _>>()?;
    let timings = timings(&schedules)?;
    let [mut seconds, mut measured, mut simulated] = <[Rounds; 3]>::default();
    for (index, (kind, schedule)) in ScheduleKind::ALL.iter().zip(&schedules).enumerate() {
        for step in WARM_UP_STEPS..STEPS {
            let ranks: Vec<&Timings> = timings.iter().map(|rank| &rank[step][index]).collect();
            let busy = |rank: &&Timings| rank.spans.iter().map(|it| it.end - it.start).sum::<f64>();
            let totals = ranks.iter().map(|rank| busy(rank) + rank.waiting.as_secs_f64());
            let (duration, busy) =
                (totals.fold(0.0, f64::max), ranks.iter().map(busy).sum::<f64>());
            seconds.record(kind.to_string(), duration);
            measured.record(kind.to_string(), RANKS as f64 * duration / busy - 1.0);
            simulated.record(kind.to_string(), simulated_bubble(schedule, &ranks)?);
        }
    }
    section.table("passes | ms | speed ÷ `1f1b` | bubble, measured | simulated");
    for name in ScheduleKind::ALL.iter().map(ScheduleKind::to_string) {
        section.row(format!(
            "`{name}` | {:.0} | {} | {:.1}% | {:.1}%",
            1e3 * seconds.median(&name),
            if name == "1f1b" { String::new() } else { seconds.ratio("1f1b", &name).to_string() },
            100.0 * measured.median(&name),
            100.0 * simulated.median(&name),
        ));
    }
    Ok(())
}

/// From one step's mean cost of each stage's passes, with no latency.
fn simulated_bubble(schedule: &Schedule, ranks: &[&Timings]) -> Result<f64> {
    let mut totals = HashMap::<_, (f64, f64)>::new();
    for span in ranks.iter().flat_map(|rank| &rank.spans) {
        let (seconds, count) = totals.entry((span.action.stage, span.action.pass)).or_default();
        (*seconds, *count) = (*seconds + span.end - span.start, *count + 1.0);
    }
    let mean_cost = |action: Action| {
        let (seconds, count) = totals[&(action.stage, action.pass)];
        seconds / count
    };
    Ok(schedule.simulate(mean_cost, 0.0)?.bubble)
}

/// By rank, step and schedule. The schedules take turns at every step, so that they meet the same
/// drift in the machine's speed.
fn timings(schedules: &[Schedule]) -> Result<Vec<Vec<Vec<Timings>>>> {
    let mut options = Options::default();
    options.backend = Backend::Shm;
    run_ranks(RANKS, &options, |group| {
        let (gpt, pool) = (Gpt::tiny(), BufferPool::default());
        let tokens = |seed| {
            let draw = |place| RandomKey::new(seed).below(place, gpt.vocabulary as u64) as u32;
            let tokens: Vec<_> = (0..(BATCH * gpt.context) as u64).map(draw).collect();
            Tensor::from_slice(&pool, &[BATCH, gpt.context], &tokens)
        };
        let (inputs, targets, options) = ([tokens(0)?], [tokens(1)?], PipelineOptions::default());
        let build = |schedule: &Schedule| {
            Pipeline::<f32>::new(&group, schedule.clone(), gpt.layers()?, CrossEntropy, &options)
        };
        let mut pipelines = schedules.iter().map(build).collect::<Result<Vec<_>, _>>()?;
        let step = |step| {
            let run = |pipeline: &mut Pipeline| {
                pipeline.forward_backward(step, &inputs, &targets)?;
                Ok(pipeline.timings().clone())
            };
            pipelines.iter_mut().map(run).collect()
        };
        (0..STEPS as u64).map(step).collect()
    })
}
