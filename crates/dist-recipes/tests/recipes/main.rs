//! dist-recipes through its public API.

mod first_release;
mod folders;
mod gpt2;
mod images;
mod llama;
mod settings;
mod text;

use std::io::Write;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use dist_ckpt::Checkpoint;
use dist_core::Result;
use dist_core::state::Restore;
use dist_recipes::{Config, Recipe, Report};

fn small_gpt(data: &Path) -> Config {
    let mut config = Config::default();
    (config.data, config.steps, config.batch) = (data.into(), 2, 4);
    (config.layers, config.width, config.context) = (Some(1), Some(16), Some(8));
    config
}

fn run(config: Config, ranks: usize) -> Result<Report> {
    let recipe = Recipe::load(config)?;
    let run = |group| recipe.run(&group, &AtomicBool::new(false), &mut |_| Ok(()));
    Ok(dist_comm::run_ranks(ranks, &Default::default(), run)?.swap_remove(0))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Checks the exact tokens of a run, as little-endian bytes, by the hash in its checkpoint.
#[track_caller]
fn assert_trains_on(mut config: Config, tokens: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    config.ckpt = Some(folder.path().into());
    config.steps = 0;
    config.sample_tokens = 0;
    run(config, 1).unwrap();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let identity: serde_json::Value = Restore::new(&checkpoint).value("run").unwrap();
    let hash = blake3::hash(tokens).to_hex();
    assert_eq!(identity["data"], format!("{} bytes with hash {hash:.16}", tokens.len()));
}

#[track_caller]
fn assert_fails<R>(result: Result<R>, expected: &str) {
    let error = result.err().expect("it should have failed").to_string();
    assert!(error.contains(expected) && !error.contains('\n'), "{error}");
}
