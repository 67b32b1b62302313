//! Runs distkit and its peers in turn, and reports the ratios.
//!
//! Times drift between runs, so a claim is the median of ratios taken within a round. Each program
//! in `src/bin` measures one subject; `cargo xtask bench --peers` installs the peers and runs them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// The folder that `peers/setup` installed into.
pub fn peers_folder() -> Result<PathBuf> {
    let folder = std::env::var_os("DISTKIT_PEERS");
    folder.map(PathBuf::from).context("DISTKIT_PEERS is not set: use `cargo xtask bench --peers`")
}

/// The text file to train on.
pub fn text() -> Result<PathBuf> {
    let text = std::env::var_os("DISTKIT_TEXT");
    text.map(PathBuf::from).context("set DISTKIT_TEXT to a text file, such as tinyshakespeare.txt")
}

/// A file of `benches/peers`.
pub fn peer_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(name)
}

/// The peers' Python, on one thread and the loopback interface.
pub fn python() -> Result<Command> {
    let mut command = Command::new(peers_folder()?.join("torch/bin/python"));
    command.env("OMP_NUM_THREADS", "1").env("GLOO_SOCKET_IFNAME", "lo");
    // These pin OpenBLAS to an old kernel, which would slow the peer.
    command.env_remove("OPENBLAS_CORETYPE").env_remove("OPENBLAS_L2_SIZE");
    Ok(command)
}

/// `script` of `benches/peers` on `ranks` processes under torchrun.
pub fn torchrun(ranks: usize, script: &str) -> Result<Command> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = python()?;
    command.args(["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]);
    command.args([format!("--master-port={port}"), format!("--nproc-per-node={ranks}")]);
    command.arg(peer_file(script));
    Ok(command)
}

/// The `distkit` binary that was built beside the running benchmark.
pub fn distkit() -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name("distkit")))
}

/// Runs `command` and returns its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let result = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    let errors = String::from_utf8_lossy(&result.stderr);
    ensure!(result.status.success(), "{command:?} ended with {}:\n{errors}", result.status);
    Ok(String::from_utf8(result.stdout)?)
}

/// Runs `command` and parses the last line of its standard output as JSON.
pub fn json_output(command: &mut Command) -> Result<serde_json::Value> {
    let text = output(command)?;
    let line = text.lines().last().with_context(|| format!("{command:?} printed nothing"))?;
    serde_json::from_str(line).with_context(|| format!("{command:?} printed {line}"))
}

/// The number of rounds: `DISTKIT_ROUNDS`, or five.
pub fn rounds() -> usize {
    std::env::var("DISTKIT_ROUNDS").ok().and_then(|text| text.parse().ok()).unwrap_or(5)
}

/// The middle value, or NaN if there is none.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        len => f64::midpoint(sorted[(len - 1) / 2], sorted[len / 2]),
    }
}

/// The median seconds of `repeats` calls, after one that warms up.
pub fn median_seconds(repeats: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let timed = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    Ok(median(&(0..repeats).map(timed).collect::<Result<Vec<_>>>()?))
}

/// One figure per round under each name.
#[derive(Debug, Default)]
pub struct Rounds(BTreeMap<String, Vec<f64>>);

impl Rounds {
    /// Adds this round's figure.
    pub fn record(&mut self, name: impl Into<String>, figure: f64) {
        self.0.entry(name.into()).or_default().push(figure);
    }

    /// The median figure.
    pub fn median(&self, name: &str) -> f64 {
        median(self.figures(name))
    }

    /// `numerator` ÷ `denominator` round by round, as "median (least to most)".
    pub fn ratio(&self, numerator: &str, denominator: &str) -> String {
        let pairs = self.figures(numerator).iter().zip(self.figures(denominator));
        let ratios: Vec<f64> = pairs.map(|(above, below)| above / below).collect();
        let bound = |pick: fn(f64, f64) -> f64| ratios.iter().copied().fold(f64::NAN, pick);
        format!("{:.2} ({:.2} to {:.2})", median(&ratios), bound(f64::min), bound(f64::max))
    }

    fn figures(&self, name: &str) -> &[f64] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}
