//! What 16 bits save and cost gpt-tiny: its saved activations, and the time of a step on two ranks.
//!
//! `DISTKIT_TEXT` names the text.

use anyhow::{Context, Result};
use dist_benches::{Rounds, distkit, json_output, rounds};

const PRECISIONS: [&str; 3] = ["f32", "bf16", "f16"];

fn main() -> Result<()> {
    let text = dist_benches::text()?;
    let mut figures = Rounds::default();
    for _ in 0..rounds() {
        for precision in PRECISIONS {
            let mut command = distkit()?;
            command.args(["train", "--json", "--ranks=2", "--steps=20", "--precision", precision]);
            let report = json_output(command.arg("--data").arg(&text))?;
            for key in ["peak_activation_mb", "peak_rss_mb", "tokens_per_s"] {
                let figure = report[key].as_f64().with_context(|| format!("{key} in {report}"))?;
                figures.record(format!("{precision} {key}"), figure);
            }
        }
    }
    println!("| precision | saved, MiB | against f32 | rank's peak, MiB | step time against f32 |");
    println!("|---|---|---|---|---|");
    for precision in PRECISIONS {
        let saved = figures.median(&format!("{precision} peak_activation_mb"));
        let share = 100.0 * saved / figures.median("f32 peak_activation_mb");
        let peak = figures.median(&format!("{precision} peak_rss_mb"));
        let time = figures.ratio("f32 tokens_per_s", &format!("{precision} tokens_per_s"));
        println!("| {precision} | {saved:.2} | {share:.1}% | {peak:.0} | {time} |");
    }
    Ok(())
}
