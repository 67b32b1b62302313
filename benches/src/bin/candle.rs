//! `gpt-tiny` in one process, beside the same model in candle's own loop.

#[path = "../../../crates/dist-candle/examples/shared/gpt.rs"]
mod gpt;

use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss::cross_entropy};
use dist_benches::{BEST_ALLOCATOR, Rounds, Section, TinyGpt, median_seconds, output, rounds};
use dist_comm::{Group, Options};
use dist_nn::Gpt;
use dist_train::Config;

const TURNS: usize = 7;
/// Our steps in a turn, which so lasts about as long as one of candle's.
const OUR_STEPS: usize = 7;
/// The sequences per pass that candle is tried with. It is held to its faster one.
const PASSES: [usize; 2] = [TinyGpt::BATCH, 4];

/// A step in passes of `each` sequences, whose gradients are added.
fn candle_step(net: &gpt::Gpt, vars: &VarMap, optimizer: &mut AdamW, each: usize) -> Result<()> {
    let rows = |first: usize| {
        let tokens = TinyGpt::tokens(&Vec::from_iter(first..first + each));
        Tensor::from_vec(tokens, (each, ()), &Device::Cpu)
    };
    let gradients = |first: usize| {
        let loss = cross_entropy(&net.forward(&rows(first)?)?, &rows(first + 1)?.flatten_all()?)?;
        (loss * (each as f64 / TinyGpt::BATCH as f64))?.backward()
    };
    let mut sums = gradients(0)?;
    for first in (each..TinyGpt::BATCH).step_by(each) {
        let terms = gradients(first)?;
        for var in vars.all_vars() {
            if let Some((sum, term)) = sums.get(&var).zip(terms.get(&var)) {
                sums.insert(&var, (sum + term)?);
            }
        }
    }
    Ok(optimizer.step(&sums)?)
}

fn measure(threads: usize) -> Result<()> {
    let (vars, Gpt { blocks, width, context, .. }) = (VarMap::new(), Gpt::tiny());
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let net = gpt::Gpt::new(blocks, width, context, builder)?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 1e-3)?;
    let mut config = Config::default();
    config.threads = threads;
    let mut ours = TinyGpt::new(&Group::from_env(&Options::default())?, &config)?;

    let [mut warm_up, mut seconds] = <[Rounds; 2]>::default();
    for turn in 0..=rounds(TURNS) {
        let seconds = if turn == 0 { &mut warm_up } else { &mut seconds };
        seconds.record("ours", median_seconds(OUR_STEPS, || ours.step())?);
        for each in PASSES {
            seconds.time(&each.to_string(), || candle_step(&net, &vars, &mut optimizer, each))?;
        }
    }
    let [first, second] = PASSES.map(|each| each.to_string());
    let best = if seconds.median(&first) < seconds.median(&second) { first } else { second };
    let [ours, theirs] =
        ["ours", &best].map(|it| (TinyGpt::BATCH * context) as f64 / seconds.median(it));
    print!("{threads} | {ours:.0} | {theirs:.0} | {best} | {}", seconds.ratio(&best, "ours"));
    Ok(())
}

fn main() -> Result<()> {
    if let Some(threads) = std::env::args().nth(1) {
        return measure(threads.parse()?);
    }
    let mut section = Section::new(rounds(TURNS));
    section.table("threads | distkit, tokens/s | candle, tokens/s | candle's sequences per pass | times as fast");
    // candle reads its number of threads from the environment.
    for threads in ["1", "2"] {
        let mut child = Command::new(std::env::current_exe()?);
        child.envs(BEST_ALLOCATOR).env("RAYON_NUM_THREADS", threads).arg(threads);
        section.row(output(&mut child)?);
    }
    section.publish()
}
