//! Peak memory per rank at each ZeRO level, beside PyTorch's DDP: four ranks, 78 million parameters.

use anyhow::Result;
use dist_benches::{Section, distkit, figure, json_output, torchrun};

const MODEL: [&str; 6] = ["--layers", "11", "--width", "768", "--heads", "12"];
/// The second step is the first with the optimizer's state in memory.
const STEPS: &str = "2";

fn main() -> Result<()> {
    // Memory does not depend on the text, and a short one is quickly validated.
    let text = tempfile::NamedTempFile::new()?;
    std::fs::write(&text, "The same bits on any layout. ".repeat(100))?;
    let (peak, mut section) = (|report| figure(&report, "peak_rss_mb"), Section::new(1));
    section.table("system | MiB in the largest rank | against plain data parallelism");
    let mut plain = None;
    for level in 0..=3 {
        let words =
            format!("train --json --ranks 4 --threads 1 --steps {STEPS} --zero {level} --data");
        let peak =
            peak(json_output(distkit()?.args(words.split(' ')).arg(text.path()).args(MODEL))?)?;
        section.row(format!(
            "`--zero {level}` | {peak:.0} | {:.2}",
            peak / *plain.get_or_insert(peak)
        ));
    }
    let peak = peak(json_output(
        torchrun(4, "gpt_torch.py")?.arg(text.path()).args(["ddp", STEPS]).args(MODEL),
    )?)?;
    section.row(format!("PyTorch DDP | {peak:.0} | {:.2}", peak / plain.unwrap_or(f64::NAN)));
    section.publish()
}
