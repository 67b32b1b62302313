//! What each precision and compressor does to gpt-tiny's validation loss and to its bytes over TCP.
//!
//! `DISTKIT_TEXT` names the text.

use std::path::Path;

use anyhow::{Context, Result};
use dist_benches::{Section, any_text, distkit, figure, json_output};
use serde_json::Value;

/// Each row's name, and its lines of `distkit train`'s configuration file.
const ROWS: [(&str, &str); 7] = [
    ("f32", ""),
    ("bf16", "precision = 'bf16'"),
    ("f16", "precision = 'f16'"),
    ("quant:8", "compress = 'quant:8'"),
    ("powersgd:4", "compress = 'powersgd:4'"),
    ("topk:0.01", "compress = 'topk:0.01'"),
    (
        "topk:0.01, momentum correction",
        "compress = 'topk:0.01'\nmomentum = 0.0\ncompression.momentum = 0.9",
    ),
];

/// Trains, and returns the report and the bytes that rank 0 sent in the last step.
fn train(text: &Path, settings: &str, ranks: usize, steps: u64) -> Result<(Value, f64)> {
    let folder = tempfile::tempdir()?;
    let (config, log) = (folder.path().join("config.toml"), folder.path().join("log"));
    std::fs::write(
        &config,
        format!("backend = 'tcp'\nranks = {ranks}\nsteps = {steps}\n{settings}"),
    )?;
    let mut command = distkit()?;
    command.args(["train", "--json", "--data"]).arg(text);
    let report = json_output(command.arg("--config").arg(config).arg("--log").arg(&log))?;
    let log = std::fs::read_to_string(log)?;
    let sent = |from_end: usize| -> Result<f64> {
        figure(&log.lines().nth_back(from_end).context("the log is short")?.parse()?, "bytes_sent")
    };
    Ok((report, sent(0)? - sent(1)?))
}

fn main() -> Result<()> {
    let (text, short, mut section) = (dist_benches::text()?, any_text()?, Section::new(1));
    // Just past the warm-up.
    let steady = |settings, ranks| train(short.path(), settings, ranks, 12).map(|(_, bytes)| bytes);
    let (whole_on_two, whole_on_four) = (steady("", 2)?, steady("", 4)?);
    section.table(
        "setting | validation loss | skipped steps | bytes a step | times fewer | on 4 ranks",
    );
    for (name, settings) in ROWS {
        let (report, bytes) = train(&text, settings, 2, 500)?;
        let (loss, skipped) = (figure(&report, "val_loss")?, &report["skipped_steps"]);
        let on_four =
            if settings.contains("compress") { steady(settings, 4)? } else { whole_on_four };
        let (fall, fall_on_four) = (whole_on_two / bytes, whole_on_four / on_four);
        section.row(format!(
            "{name} | {loss:.3} | {skipped} | {bytes} | {fall:.2} | {fall_on_four:.2}"
        ));
    }
    section.publish()
}
