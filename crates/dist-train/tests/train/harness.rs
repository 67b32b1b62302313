use std::ops::Range;
use std::time::Duration;

use dist_comm::{Backend, Group, Options, run_ranks};
use dist_core::{BufferPool, Real, Result, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_train::{Config, Dataset, Mesh, Sampler, Step, Trainer};

pub(crate) const VOCABULARY: usize = 11;
pub(crate) const CONTEXT: usize = 6;

/// The sequences of `fixtures/make_gpt.py`.
pub(crate) struct Tokens;

fn sequences(samples: &[usize], shift: usize, pool: &BufferPool) -> Result<Vec<Tensor>> {
    let token =
        |sample: usize, at: usize| ((sample * 3 + at * at + sample * at) % VOCABULARY) as u32;
    let rows = samples
        .iter()
        .flat_map(|&sample| (shift..CONTEXT + shift).map(move |at| token(sample, at)));
    Ok(vec![Tensor::from_slice(pool, &[samples.len(), CONTEXT], &rows.collect::<Vec<_>>())?])
}

impl Dataset for Tokens {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        sequences(samples, 0, pool)
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        sequences(samples, 1, pool)
    }

    fn nominal_weight(&self) -> f64 {
        CONTEXT as f64
    }
}

/// Ten layers, with dropout, and with parameters of several norm blocks, so that shards cut them.
pub(crate) fn gpt() -> Gpt {
    let mut gpt = Gpt::tiny();
    (gpt.vocabulary, gpt.context, gpt.width, gpt.dropout) = (VOCABULARY, CONTEXT, 24, 0.1);
    gpt
}

/// A configuration from `key=value` words, over one that clips every step and has one thread.
pub(crate) fn config(words: &str) -> Config {
    let mut table = serde_json::json!({"threads": 1, "micro-batch": 2, "clip": 0.1, "lr": 0.01});
    for (key, value) in words.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        table[key] = value.parse().unwrap_or_else(|_| serde_json::Value::from(value));
    }
    serde_json::from_value(table).unwrap()
}

pub(crate) fn options(backend: Backend) -> Options {
    let mut options = Options::from(backend);
    options.timeout = Duration::from_secs(60);
    options
}

pub(crate) fn on_ranks<R: Send>(
    ranks: usize,
    work: impl Fn(Group) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    run_ranks(ranks, &options(Backend::Memory), work)
}

pub(crate) fn gpt_trainer(group: &Group, config: &Config) -> Result<Trainer> {
    let mesh = Mesh::new(group, config)?;
    let layers = gpt().split_layers(mesh.tensor_group())?;
    Trainer::new(mesh, layers)
}

/// Batches of 13, 13 and 3: an uneven last micro-batch, and one batch with too few to go round.
pub(crate) fn train(trainer: &mut Trainer, steps: Range<u64>) -> Result<Vec<Step>> {
    let sampler = Sampler::new(29, 13, 0)?;
    steps.map(|step| trainer.step(&Tokens, &sampler.batch(step), &CrossEntropy)).collect()
}

pub(crate) fn weights<T: Real>(trainer: &mut Trainer<T>) -> Result<Vec<f64>> {
    let mut all = Vec::new();
    trainer.visit_weights(|_, _, values| {
        all.extend(values.iter().map(|value| value.as_f64()));
        Ok(())
    })?;
    Ok(all)
}

/// What a run leaves behind. Equal outcomes have the same bits.
#[derive(PartialEq)]
pub(crate) struct Outcome {
    pub(crate) steps: Vec<Step>,
    pub(crate) validation: dist_core::LossSum,
    pub(crate) weights: Vec<f64>,
}

pub(crate) fn outcome(group: &Group, config: &Config, steps: u64) -> Result<Outcome> {
    let mut trainer = gpt_trainer(group, config)?;
    let steps = train(&mut trainer, 0..steps)?;
    let validation = trainer.evaluate(&Tokens, &[30, 31, 32, 33, 34], &CrossEntropy)?;
    Ok(Outcome { steps, validation, weights: weights(&mut trainer)? })
}

/// The one result that all ranks must have.
#[track_caller]
pub(crate) fn agreed<R: PartialEq>(mut results: Vec<R>) -> R {
    assert!(results.iter().all(|result| *result == results[0]), "the ranks disagree");
    results.swap_remove(0)
}

#[track_caller]
pub(crate) fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let gaps = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    println!("{what}: off by at most {:.1e}", gaps.fold(0.0, f64::max));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{what}[{index}]: {actual} against {expected}"
        );
    }
}

#[track_caller]
pub(crate) fn assert_fails<R>(result: Result<R>, expected: &str) {
    let error = result.err().expect("it should have failed").to_string();
    assert!(error.contains(expected), "{error}");
}
