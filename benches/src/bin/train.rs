//! Data-parallel training of `gpt-tiny`, one thread per rank, beside PyTorch's DDP.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use dist_benches::{Rounds, distkit, json_output, rounds, text, torchrun};
use serde_json::Value;

const STEPS: &str = "20";
const TWO_RANKS: &str = "distkit, 2 ranks";

type Side<'a> = &'a dyn Fn() -> Result<[f64; 2]>;

/// Tokens per second, and MiB in the largest rank.
fn figures_of(report: &Value) -> Result<[f64; 2]> {
    let figure = |name: &str| report[name].as_f64().with_context(|| format!("no {name}"));
    Ok([figure("tokens_per_s")?, figure("peak_rss_mb")?])
}

fn ours(text: &Path, options: &str) -> Result<[f64; 2]> {
    let words = format!("train --json --threads 1 --steps {STEPS} {options} --data");
    figures_of(&json_output(distkit()?.args(words.split_whitespace()).arg(text))?)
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

fn main() -> Result<()> {
    let (text, mut figures) = (text()?, Rounds::default());
    let pytorch =
        || figures_of(&json_output(torchrun(2, "gpt_torch.py")?.arg(&text).args(["ddp", STEPS]))?);
    let sides: [(&str, Side); 4] = [
        ("distkit, 1 rank", &|| ours(&text, "")),
        (TWO_RANKS, &|| ours(&text, "--ranks 2")),
        ("distkit, 2 unconnected processes", &|| unconnected(&text)),
        ("PyTorch DDP, 2 ranks", &pytorch),
    ];
    for _ in 0..rounds() {
        for (name, measure) in sides {
            let [rate, memory] = measure()?;
            figures.record(name, rate);
            figures.record(format!("{name} memory"), memory);
        }
    }
    println!("| | tokens/s | MiB per rank | {TWO_RANKS}, against it |\n|---|---|---|---|");
    for (name, _) in sides {
        let (rate, memory) = (figures.median(name), figures.median(&format!("{name} memory")));
        println!("| {name} | {rate:.0} | {memory:.0} | {} |", figures.ratio(TWO_RANKS, name));
    }
    Ok(())
}
