//! Validation loss against time for gpt-tiny on two hosts joined by a link of 100 Mbit/s.
//!
//! It needs root and iproute2, and `DISTKIT_TEXT` to name the text. The losses repeat exactly, so
//! only the first round validates, and the others are timed up to the same step.

mod link;
mod plot;

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use dist_benches::{Rounds, Section, distkit, figure, rounds};
use serde_json::Value;

use link::Link;

const METHODS: [&str; 2] = ["none", "quant:4"];
/// Enough to reach the target on tinyshakespeare.
const STEPS: u32 = 400;
const TARGET_LOSS: f64 = 2.2;

/// The steps between validations.
const INTERVAL: usize = 25;

/// One run's validations.
struct Curve {
    method: &'static str,
    /// Seconds of training, and the validation loss.
    points: Vec<(f64, f64)>,
}

impl Curve {
    fn new(method: &'static str, log: &[Value]) -> Result<Self> {
        let validated = log.iter().skip(INTERVAL - 1).step_by(INTERVAL);
        let points =
            validated.map(|line| Ok((figure(line, "seconds")?, figure(line, "val_loss")?)));
        Ok(Self { method, points: points.collect::<Result<_>>()? })
    }

    /// The step at which the line through its points first crosses the target.
    fn steps_to_target(&self) -> Result<usize> {
        let mut pairs = self.points.array_windows().zip(1..);
        let ([(_, above), (_, below)], before) = (pairs
            .find(|([_, after], _)| after.1 <= TARGET_LOSS))
        .with_context(|| format!("{} does not reach a loss of {TARGET_LOSS}", self.method))?;
        let share = ((above - TARGET_LOSS) / (above - below)).max(0.0);
        Ok(before * INTERVAL + (share * INTERVAL as f64).ceil() as usize)
    }
}

/// The log of one run, a line per step.
fn train(text: &Path, method: &str, length: &str) -> Result<Vec<Value>> {
    let log = tempfile::NamedTempFile::new()?;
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
        command.args(["--sample-tokens=0", "--compress", method]).args(length.split(' '));
        command.arg("--data").arg(text).arg("--log").arg(log.path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()
    };
    for status in [start(0), start(1)].map(|host| host?.wait()) {
        ensure!(status?.success(), "training with {method} failed");
    }
    std::fs::read_to_string(log)?.lines().map(|line| Ok(line.parse()?)).collect()
}

fn main() -> Result<()> {
    let (text, mut section) = (dist_benches::text()?, Section::new(rounds(2)));
    let (mut curves, mut seconds) = (Vec::new(), Rounds::default());
    for round in 0..section.rounds() {
        for (index, method) in METHODS.into_iter().enumerate() {
            let length = match curves.get(index).map(Curve::steps_to_target) {
                Some(steps) => format!("--steps={}", steps?),
                None => format!("--steps={STEPS} --eval-every={INTERVAL}"),
            };
            let log = train(&text, method, &length)?;
            if round == 0 {
                curves.push(Curve::new(method, &log)?);
            }
            seconds.record(method, figure(&log[curves[index].steps_to_target()? - 1], "seconds")?);
        }
    }
    section.table(format!(
        "method | steps to a loss of {TARGET_LOSS} | ms a step | seconds | against none"
    ));
    for curve @ &Curve { method, .. } in &curves {
        let (steps, time) = (curve.steps_to_target()?, seconds.median(method));
        let ratio = if method == "none" {
            String::new()
        } else {
            seconds.ratio(method, "none").to_string()
        };
        section.row(format!(
            "{method} | {steps} | {:.0} | {time:.0} | {ratio}",
            1e3 * time / steps as f64
        ));
    }
    section.plot("validation loss against time", &plot::svg(&curves)?)?;
    section.publish()
}
