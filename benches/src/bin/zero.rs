//! Peak memory per rank at each ZeRO level, beside PyTorch's DDP: four ranks, 78 million parameters.

use anyhow::{Context, Result};
use dist_benches::{distkit, json_output, torchrun};

const MODEL: [&str; 6] = ["--layers", "11", "--width", "768", "--heads", "12"];
/// The second step is the first with the optimizer's state in memory.
const STEPS: &str = "2";

fn main() -> Result<()> {
    // Memory does not depend on the text, and a short one is quickly validated.
    let text = tempfile::NamedTempFile::new()?;
    std::fs::write(&text, "The same bits on any layout. ".repeat(100))?;
    let peak = |report: serde_json::Value| report["peak_rss_mb"].as_f64().context("no memory");
    println!(
        "| system | MiB in the largest rank | against plain data parallelism |\n|---|---|---|"
    );
    let mut plain = None;
    for level in 0..=3 {
        let words =
            format!("train --json --ranks 4 --threads 1 --steps {STEPS} --zero {level} --data");
        let peak =
            peak(json_output(distkit()?.args(words.split(' ')).arg(text.path()).args(MODEL))?)?;
        println!("| `--zero {level}` | {peak:.0} | {:.2} |", peak / *plain.get_or_insert(peak));
    }
    let peak = peak(json_output(
        torchrun(4, "gpt_torch.py")?.arg(text.path()).args(["ddp", STEPS]).args(MODEL),
    )?)?;
    println!("| PyTorch DDP | {peak:.0} | {:.2} |", peak / plain.unwrap_or(f64::NAN));
    Ok(())
}
