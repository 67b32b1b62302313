//! Data-parallel training of `gpt-tiny`, one thread per rank, beside PyTorch's DDP.

use anyhow::{Context, Result};
use dist_benches::{Rounds, distkit, json_output, rounds, text, torchrun};

const STEPS: &str = "30";

fn main() -> Result<()> {
    let (text, mut figures) = (text()?, Rounds::default());
    let sides = [
        ("distkit", 1, ""),
        ("distkit", 2, ""),
        ("PyTorch", 2, ""),
        ("distkit", 2, " --unordered-sum"),
    ];
    let name = |(system, ranks, option)| format!("{system}, {ranks}{option}");
    for _ in 0..rounds() {
        for side @ (system, ranks, option) in sides {
            let report = if system == "PyTorch" {
                json_output(torchrun(ranks, "gpt_torch.py")?.arg(&text).args(["ddp", STEPS]))?
            } else {
                let words = format!(
                    "train --json --threads 1 --steps {STEPS} --ranks {ranks}{option} --data"
                );
                json_output(distkit()?.args(words.split(' ')).arg(&text))?
            };
            figures.record(name(side), report["tokens_per_s"].as_f64().context("no speed")?);
            figures.record(
                name(side) + " memory",
                report["peak_rss_mb"].as_f64().context("no memory")?,
            );
        }
    }
    println!(
        "| system, ranks | tokens/s | MiB per rank | distkit on 2 ranks against it |\n|---|---|---|---|"
    );
    for side in sides.map(name) {
        let (rate, memory) = (figures.median(&side), figures.median(&format!("{side} memory")));
        println!("| {side} | {rate:.0} | {memory:.0} | {} |", figures.ratio("distkit, 2", &side));
    }
    Ok(())
}
