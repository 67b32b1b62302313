//! What each precision and compressor does to gpt-tiny's validation loss and to its bytes over TCP.
//!
//! `DISTKIT_TEXT` names the text. Arguments pick rows by name; with none, all are measured.

use std::path::Path;

use anyhow::{Context, Result};
use dist_benches::{distkit, json_output};
use serde_json::Value;

/// Each row's name, and its lines of `distkit train`'s configuration file.
const ROWS: [(&str, &str); 7] = [
    ("f32", ""),
    ("bf16", "precision = 'bf16'"),
    ("f16", "precision = 'f16'"),
    ("quant:8", "compress = 'quant:8'"),
    ("powersgd:4", "compress = 'powersgd:4'"),
    ("topk:0.01", "compress = 'topk:0.01'"),
    ("momentum", "compress = 'topk:0.01'\nmomentum = 0.0\ncompression.momentum = 0.9"),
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
        let line: Value = log.lines().nth_back(from_end).context("the log is short")?.parse()?;
        line["bytes_sent"].as_f64().context("the log lacks bytes_sent")
    };
    Ok((report, sent(0)? - sent(1)?))
}

fn main() -> Result<()> {
    let text = dist_benches::text()?;
    let (text, picked) = (Path::new(&text), std::env::args().skip(1).collect::<Vec<_>>());
    // Just past the warm-up.
    let steady = |settings, ranks| train(text, settings, ranks, 12).map(|(_, bytes)| bytes);
    let (whole_on_two, whole_on_four) = (steady("", 2)?, steady("", 4)?);
    println!(
        "| setting | validation loss | skipped steps | bytes a step | times fewer | on 4 ranks |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, settings) in ROWS {
        if !picked.is_empty() && !picked.iter().any(|picked| picked == name) {
            continue;
        }
        let (report, bytes) = train(text, settings, 2, 500)?;
        let loss = report["val_loss"].as_f64().context("the report lacks val_loss")?;
        let on_four =
            if settings.contains("compress") { steady(settings, 4)? } else { whole_on_four };
        let (fall, fall_on_four) = (whole_on_two / bytes, whole_on_four / on_four);
        let skipped = &report["skipped_steps"];
        println!("| {name} | {loss:.4} | {skipped} | {bytes} | {fall:.2} | {fall_on_four:.2} |");
    }
    Ok(())
}
