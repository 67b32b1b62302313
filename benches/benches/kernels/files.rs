//! The crates that read and write files: `dist-ckpt`, `dist-log`, `dist-hf`, `dist-data` and
//! `dist-recipes`.

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use criterion::Criterion;
use dist_benches::any_text;
use dist_data::{Corpus, Source};
use dist_hf::Tokenizer;
use dist_log::Log;
use dist_recipes::{Config, Generator, Recipe, Sampling};
use serde_json::json;

use crate::{random, time};

pub(crate) fn ckpt(criterion: &mut Criterion) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("tensors.dkpt");
    let tensors = vec![random(1 << 20); 4];
    dist_ckpt::save(&path, &tensors)?;
    time(criterion, "ckpt/save of 16 MiB", || dist_ckpt::save(&path, &tensors));
    time(criterion, "ckpt/load of 16 MiB", || dist_ckpt::load::<Vec<Vec<f32>>>(&path));
    Ok(())
}

pub(crate) fn log(criterion: &mut Criterion) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut log = Log::open(folder.path().join("log.jsonl"), None)?;
    let line = json!({"loss": 2.5, "lr": 0.001});
    let mut step = 0;
    time(criterion, "log/append", || {
        step += 1;
        log.append(step, &line).map_or(Ok(()), Err)
    });
    Ok(())
}

pub(crate) fn hf_and_data(criterion: &mut Criterion) -> Result<()> {
    // The same bytes as a `tokenizer.json`, so that the text goes the way of a model's own.
    let files = [("tokenizer.json".to_owned(), Tokenizer::bytes_json())].into();
    let tokenizer = Tokenizer::from_files(&files)?;
    let text = include_str!("../../../LICENSE");
    time(criterion, "hf/encode", || tokenizer.encode(text));

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("pairs.jsonl");
    let record = |line: &str| format!("{}\n", json!({"prompt": "Say:", "completion": line}));
    std::fs::write(&path, String::from_iter(text.lines().filter(|it| it.len() > 8).map(record)))?;
    let mut source = Source::new([path]);
    time(criterion, "data/prepare", || -> Result<_> {
        // An empty cache each time, or nothing would be tokenized.
        let cache = tempfile::tempdir()?;
        source.cache = Some(cache.path().into());
        Ok(Corpus::prepare(&source, &tokenizer).map(drop)?)
    });
    source.cache = Some(folder.path().join("cache"));
    let samples = Corpus::prepare(&source, &tokenizer)?.samples(128)?;
    time(criterion, "data/sample", || samples.get(samples.len() / 2));
    Ok(())
}

pub(crate) fn recipes(criterion: &mut Criterion) -> Result<()> {
    let text = any_text()?;
    let folder = tempfile::tempdir()?;
    let mut config = Config::default();
    config.data = text.path().into();
    config.steps = 1;
    config.export = Some(folder.path().join("model"));
    let recipe = Recipe::load(config)?;
    dist_comm::run_ranks(1, &Default::default(), |group| {
        recipe.run(&group, &AtomicBool::new(false), &mut |_| Ok(()))
    })?;
    let generator = Generator::open(folder.path().join("model"))?;
    let mut sampling = Sampling::default();
    sampling.tokens = 32;
    time(criterion, "recipes/write 32 tokens", || generator.write("A", &sampling, &mut |_| Ok(())));
    Ok(())
}
