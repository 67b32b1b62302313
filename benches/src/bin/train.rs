//! Data-parallel training of `gpt-tiny`, one thread per rank, beside PyTorch's DDP.

use std::path::Path;

use anyhow::{Result, anyhow};
use dist_benches::{
    BEST_ALLOCATOR, Rounds, Section, any_text, distkit, figure, json_output, rounds, torchrun,
};
use dist_core::kernels::instruction_sets;
use serde_json::Value;

const STEPS: &str = "20";
const DDP: &str = "PyTorch DDP, 2 ranks";
const ON_AVX2: &str = "distkit, 2 ranks, held to AVX2";
const TWO_RANKS: &str = "distkit, 2 ranks";

type Side<'a> = &'a dyn Fn() -> Result<[f64; 2]>;

/// Tokens per second, and MiB in the largest rank.
fn figures_of(report: &Value) -> Result<[f64; 2]> {
    Ok([figure(report, "tokens_per_s")?, figure(report, "peak_rss_mb")?])
}

fn ours(text: &Path, options: &str) -> Result<[f64; 2]> {
    ours_on("", text, options)
}

/// `set` names an instruction set, or is empty for the fastest.
fn ours_on(set: &str, text: &Path, options: &str) -> Result<[f64; 2]> {
    let words = format!("train --json --threads 1 --steps {STEPS} {options} --data");
    let mut command = distkit()?;
    command.env("DISTKIT_SIMD", set).args(words.split_whitespace()).arg(text);
    figures_of(&json_output(&mut command)?)
}

/// What the machine allows two ranks: each takes half the batch, and they never talk.
fn unconnected(text: &Path) -> Result<[f64; 2]> {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| ours(text, "--batch 16"));
        let [rate, memory] = ours(text, "--batch 16")?;
        let [other_rate, _] = other.join().map_err(|_| anyhow!("the other run panicked"))??;
        Ok([rate + other_rate, memory])
    })
}

fn pytorch(text: &Path) -> Result<[f64; 2]> {
    let mut command = torchrun(2, "gpt_torch.py")?;
    command.envs(BEST_ALLOCATOR).arg(text).args(["ddp", STEPS]);
    figures_of(&json_output(&mut command)?)
}

fn main() -> Result<()> {
    let (file, mut figures, mut section) =
        (any_text()?, Rounds::default(), Section::new(rounds(21)));
    let text = file.path();
    let sides: [(&str, Side); 4] = [
        (DDP, &|| pytorch(text)),
        (TWO_RANKS, &|| ours(text, "--ranks 2")),
        ("distkit, 1 rank", &|| ours(text, "")),
        ("distkit, 2 unconnected processes", &|| unconnected(text)),
    ];
    let on_avx2: Side = &|| ours_on("avx2", text, "--ranks 2");
    let has_avx512 = instruction_sets().iter().any(|(name, _)| *name == "avx512");
    let mut sides = sides.to_vec();
    sides.extend(has_avx512.then_some((ON_AVX2, on_avx2)));
    for _ in 0..section.rounds() {
        for &(name, measure) in &sides {
            let [rate, memory] = measure()?;
            figures.record(name, rate);
            figures.record(format!("{name} memory"), memory);
        }
    }
    section.table(format!("`gpt-tiny` | tokens/s | MiB per rank | {TWO_RANKS}, against it"));
    for (name, _) in sides {
        let (rate, memory) = (figures.median(name), figures.median(&format!("{name} memory")));
        let mut against = String::new();
        if name != TWO_RANKS {
            let ratio = figures.ratio(TWO_RANKS, name);
            section.bar(name, ratio);
            against = ratio.to_string();
        }
        section.row(format!("{name} | {rate:.0} | {memory:.0} | {against}"));
    }
    if has_avx512 {
        let ratio = figures.ratio(ON_AVX2, DDP);
        section
            .paragraph(format!("Held to AVX2, distkit is {ratio} times as fast as PyTorch DDP."));
    }
    section.plot_bars("how many times as fast two ranks of distkit are")?;
    section.publish()
}
