//! Validation loss against time for gpt-tiny on two hosts joined by a link of 100 Mbit/s.
//!
//! It needs root and iproute2, and `DISTKIT_TEXT` to name the text. Arguments pick the methods to
//! run; with none, all are. The table and `loss.svg` show the last run of each.

mod link;
mod plot;

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use dist_benches::distkit;
use serde_json::Value;

use link::Link;

const METHODS: [&str; 3] = ["none", "quant:8", "quant:4"];
/// Enough to reach the target on tinyshakespeare.
const STEPS: u32 = 400;
const TARGET_LOSS: f64 = 2.2;

/// One run's validations.
struct Curve {
    method: &'static str,
    /// Seconds of training, and the validation loss.
    points: Vec<(f64, f64)>,
    seconds_per_step: f64,
}

impl Curve {
    fn read(method: &'static str, log: &Path) -> Result<Self> {
        let (mut points, mut seconds_per_step) = (Vec::new(), f64::NAN);
        for line in std::fs::read_to_string(log)?.lines() {
            let line: Value = line.parse()?;
            let number = |key: &str| line[key].as_f64().with_context(|| format!("{key} in {line}"));
            seconds_per_step = number("seconds")? / number("step")?;
            if let Some(loss) = line["val_loss"].as_f64() {
                points.push((number("seconds")?, loss));
            }
        }
        Ok(Self { method, points, seconds_per_step })
    }

    /// When the line through its points first crosses the target.
    fn seconds_to_target(&self) -> Option<f64> {
        let crossing = self.points.array_windows().find(|[_, after]| after.1 <= TARGET_LOSS);
        let [(start, above), (end, below)] = crossing?;
        Some(start + (end - start) * ((above - TARGET_LOSS) / (above - below)).max(0.0))
    }
}

fn train(text: &Path, method: &str, log: &Path) -> Result<()> {
    let (link, program) = (Link::new("100mbit")?, distkit()?.get_program().to_owned());
    let start = |node: usize| {
        let mut command = link.on_host(node, &program);
        // Nothing but the other host can reach these namespaces.
        command.args(["run", "-n", "1", "--nodes", "2", "--allow-no-secret", "--join-timeout=30"]);
        command.args([
            format!("--node-rank={node}"),
            format!("--master={}:29500", link::ADDRESSES[0]),
        ]);
        command.arg("--").arg(&program).args(["train", "--backend=tcp", "--threads=1"]);
        command.args([format!("--compress={method}"), format!("--steps={STEPS}")]);
        command.args(["--eval-every=25", "--data"]).arg(text).arg("--log").arg(log);
        command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()
    };
    for status in [start(0), start(1)].map(|host| host?.wait()) {
        ensure!(status?.success(), "training with {method} failed");
    }
    Ok(())
}

fn main() -> Result<()> {
    let text = dist_benches::text()?;
    let picked: Vec<String> = std::env::args().skip(1).collect();
    let folder = std::env::current_exe()?.with_file_name("compression_link.out");
    std::fs::create_dir_all(&folder)?;
    let mut curves = Vec::new();
    for method in METHODS {
        let log = folder.join(format!("{method}.jsonl"));
        if picked.is_empty() || picked.iter().any(|picked| picked == method) {
            std::fs::write(&log, "")?;
            train(&text, method, &log)?;
        }
        if log.exists() {
            curves.push(Curve::read(method, &log)?);
        }
    }

    let whole = curves.iter().find(|curve| curve.method == "none");
    let whole = whole.and_then(Curve::seconds_to_target).unwrap_or(f64::NAN);
    println!("| method | ms a step | seconds to a loss of {TARGET_LOSS} | against none |");
    println!("|---|---|---|---|");
    for curve in &curves {
        let reached =
            curve.seconds_to_target().map(|time| format!("{time:.1} | {:.2}", time / whole));
        let (method, ms) = (curve.method, 1e3 * curve.seconds_per_step);
        println!("| {method} | {ms:.0} | {} |", reached.as_deref().unwrap_or("not reached |"));
    }
    let plot = folder.join("loss.svg");
    std::fs::write(&plot, plot::svg(&curves)?)?;
    println!("\nThe plot is {}", plot.display());
    Ok(())
}
