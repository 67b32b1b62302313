//! What 16 bits save and cost gpt-tiny: its saved activations, and the time of a step on two ranks.

use anyhow::Result;
use dist_benches::{Rounds, Section, any_text, distkit, figure, json_output, rounds};

const PRECISIONS: [&str; 3] = ["f32", "bf16", "f16"];

fn main() -> Result<()> {
    let (text, mut figures, mut section) =
        (any_text()?, Rounds::default(), Section::new(rounds(7)));
    for _ in 0..section.rounds() {
        for precision in PRECISIONS {
            let mut command = distkit()?;
            command.args(["train", "--json", "--ranks=2", "--steps=12", "--precision", precision]);
            let report = json_output(command.arg("--data").arg(text.path()))?;
            for key in ["peak_activation_mb", "peak_rss_mb", "tokens_per_s"] {
                figures.record(format!("{precision} {key}"), figure(&report, key)?);
            }
        }
    }
    section.table(
        "precision | saved activations, MiB | against f32 | MiB per rank | step time against f32",
    );
    for precision in PRECISIONS {
        let saved = figures.median(&format!("{precision} peak_activation_mb"));
        let share = 100.0 * saved / figures.median("f32 peak_activation_mb");
        let peak = figures.median(&format!("{precision} peak_rss_mb"));
        let time = figures.ratio("f32 tokens_per_s", &format!("{precision} tokens_per_s"));
        let time = if precision == "f32" { String::new() } else { time.to_string() };
        section.row(format!("{precision} | {saved:.2} | {share:.1}% | {peak:.0} | {time}"));
    }
    section.publish()
}
