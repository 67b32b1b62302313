//! The training loop.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use dist_comm::{Environment, Group, ReduceOp};
use dist_core::state::Restore;
use dist_core::{Error, Result, Trace};
use dist_nn::CrossEntropy;
use dist_train::{Mesh, Sampler, Trainer};

use crate::accuracy::Accuracy;
use crate::checkpoints::{Checkpoints, RunState, export};
use crate::median::Median;
use crate::outputs::open_to_append;
use crate::recipe::{Data, Language};
use crate::sample::{Weights, continue_tokens};
use crate::{Config, Event, Progress, Recipe, Report, Sampling, at_path, memory};

/// Steps between checks for a stop when workers run ahead of their servers: a check makes them meet.
const STALE_STEPS_PER_CHECK: u64 = 32;
const MIB: f64 = (1 << 20) as f64;

type Observer<'a> = &'a mut dyn FnMut(&Event) -> Result<()>;

struct Run<'a> {
    recipe: &'a Recipe,
    group: &'a Group,
    state: RunState<'a>,
    rates: Median,
}

pub(crate) fn run(
    recipe: &Recipe,
    group: &Group,
    stop: &AtomicBool,
    observe: Observer<'_>,
) -> Result<Report> {
    let config = &recipe.config;
    config.validate(group.size())?;
    recipe.check_memory(group.size(), group.local_size())?;
    let mut log = None;
    if group.rank() == 0 {
        recipe.check_outputs()?;
        log = config.log.as_deref().map(open_to_append).transpose()?;
    }

    let mesh = Mesh::new(group, &config.resolved())?;
    let layers = recipe.layers(Some(mesh.tensor_group()))?;
    let mut state = RunState::new(group, Trainer::new(mesh, layers)?, recipe)?;
    if let Some(weights) = recipe.data.language().and_then(|it| it.pretrained.as_ref()) {
        state.trainer.load_weights(&Restore::new(weights))?;
    }
    let mut run = Run { recipe, group, state, rates: Median::new() };
    let mut checkpoints = Checkpoints::open(config, group)?;
    for warning in checkpoints.resume(&mut run.state)? {
        observe(&Event::Warning(warning))?;
    }
    observe(&Event::Started { parameters: recipe.parameters()?, step: run.state.trainer.steps() })?;
    let profiler = run.state.trainer.profiler().clone();
    profiler.set_enabled(true);
    profiler.set_tracing(config.trace.is_some());

    let sampler = Sampler::new(recipe.data.training_samples(), config.batch, config.train.seed)?;
    let mut interrupted = false;
    while run.state.trainer.steps() < config.steps && !interrupted {
        let progress = run.step(&sampler)?;
        if let (Some(log), Some(path)) = (&mut log, &config.log) {
            let line = serde_json::to_string(&progress).map_err(Error::external)? + "\n";
            log.write_all(line.as_bytes()).map_err(at_path(path))?;
        }
        observe(&Event::Step(progress))?;
        if config.train.staleness == 0 || progress.step.is_multiple_of(STALE_STEPS_PER_CHECK) {
            let mut asked = [u8::from(stop.load(Relaxed))];
            group.all_reduce(&mut asked, ReduceOp::Max)?;
            interrupted = asked == [1] && progress.step < config.steps;
        }
        if is_due(config.ckpt_every, progress.step) {
            let _scope = profiler.scope("checkpoint");
            checkpoints.start_saving(&mut run.state)?;
        }
    }
    checkpoints.finish(&mut run.state)?;
    if let Some(path) = &config.trace {
        run.write_trace(path)?;
    }
    let mut report = run.report(interrupted)?;
    let language = recipe.data.language().filter(|_| config.sample_tokens > 0);
    if interrupted || (config.export.is_none() && language.is_none()) {
        return Ok(report);
    }
    let weights = run.into_weights()?;
    if let Some(folder) = &config.export {
        if group.rank() == 0 {
            export(recipe, &weights, folder)?;
        }
        group.barrier()?;
    }
    // Last, so that no rank waits for it.
    if let Some(language) = language.filter(|_| group.rank() == 0) {
        report.sample = Some(sample(language, &weights, config, stop)?);
    }
    Ok(report)
}

/// What the model writes after the start of the held-out text, until it is asked to stop.
fn sample(
    language: &Language,
    weights: &Weights,
    config: &Config,
    stop: &AtomicBool,
) -> Result<String> {
    let Language { text, description, .. } = language;
    let sampling = Sampling {
        tokens: config.sample_tokens,
        seed: config.train.seed,
        threads: config.train.threads,
        ..Sampling::default()
    };
    let (prompt, mut written) = (text.sequence(text.held_out().start).collect(), String::new());
    let result = continue_tokens(description, weights, prompt, &sampling, &mut |piece| {
        written += piece;
        if stop.load(Relaxed) { Err(Error::invalid("the sample", "interrupted")) } else { Ok(()) }
    });
    if stop.load(Relaxed) { Ok(written) } else { result.map(|()| written) }
}

fn is_due(every: Option<u64>, step: u64) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}

impl Run<'_> {
    fn step(&mut self, sampler: &Sampler) -> Result<Progress> {
        let (data, start) = (self.recipe.data.dataset(), Instant::now());
        let batch = sampler.batch(self.state.trainer.steps());
        let step = self.state.trainer.step(data, &batch, &CrossEntropy)?;
        let tokens_per_s =
            batch.len() as f64 * data.nominal_weight() / start.elapsed().as_secs_f64();
        self.rates.add(tokens_per_s);
        self.state.loss = step.loss.mean();
        let (number, stats) = (self.state.trainer.steps(), self.state.trainer.stats());
        Ok(Progress {
            step: number,
            seconds: stats.step_time.as_secs_f64(),
            loss: step.loss.mean(),
            lr: step.lr,
            gradient_norm: step.gradient_norm,
            applied: step.applied,
            tokens_per_s,
            bytes_sent: stats.bytes_sent,
            val_loss: if is_due(self.recipe.config.eval_every, number) {
                self.validate(&CrossEntropy)?
            } else {
                None
            },
        })
    }

    fn validate(&mut self, judge: &dyn dist_core::Loss) -> Result<Option<f64>> {
        let data = &self.recipe.data;
        self.state.settle()?;
        Ok(self.state.trainer.evaluate(data.dataset(), &data.validation_samples(), judge)?.mean())
    }

    /// Collective: the whole weights on rank 0, and none on the others.
    fn into_weights(mut self) -> Result<Weights> {
        let mut weights = Weights::new();
        self.state.trainer.visit_weights(|name, _, values| {
            if self.group.rank() == 0 {
                weights.insert(name.to_owned(), values.to_vec());
            }
            Ok(())
        })?;
        Ok(weights)
    }

    /// Collective: rank 0 writes every rank's events.
    fn write_trace(&self, path: &Path) -> Result<()> {
        let (group, trace) = (self.group, self.state.trainer.profiler().trace(self.group.rank()));
        let json = serde_json::to_vec(&trace).map_err(Error::external)?;
        let mut lengths = vec![0; group.size()];
        group.all_gather(&[json.len() as u64], &mut lengths)?;
        let lengths: Vec<_> = lengths.into_iter().map(|len| len as usize).collect();
        let mut all = vec![0; if group.rank() == 0 { lengths.iter().sum() } else { 0 }];
        group.gather_uneven(&json, &mut all, &lengths, 0)?;
        if group.rank() > 0 {
            return Ok(());
        }
        let file = File::create(path).map_err(at_path(path))?;
        let traces = serde_json::Deserializer::from_slice(&all)
            .into_iter()
            .collect::<Result<Vec<Trace>, _>>();
        Trace::write_perfetto(&traces.map_err(Error::external)?, BufWriter::new(file))
            .map_err(at_path(path))
    }

    fn report(&mut self, interrupted: bool) -> Result<Report> {
        let (stats, profile) =
            (self.state.trainer.stats(), self.state.trainer.profiler().summary());
        let (mut val_loss, mut val_accuracy) = (None, None);
        if !interrupted {
            val_loss = self.validate(&CrossEntropy)?;
            if let Data::Images(_) = self.recipe.data {
                val_accuracy = self.validate(&Accuracy)?;
            }
        }
        let mut hash = blake3::Hasher::new();
        self.state.trainer.visit_weights(|_, _, values| {
            hash.update(bytemuck::cast_slice(values));
            Ok(())
        })?;
        let mut bytes_sent = [stats.bytes_sent];
        self.group.all_reduce(&mut bytes_sent, ReduceOp::Sum)?;
        let mut peaks = [memory::peak_resident().unwrap_or(0), stats.peak_activation_bytes as u64];
        self.group.all_reduce(&mut peaks, ReduceOp::Max)?;
        let trainer = &self.state.trainer;
        Ok(Report {
            steps: trainer.steps(),
            skipped_steps: trainer.steps() - trainer.updates(),
            restarts: Environment::detect().map_err(Error::external)?.restarts(),
            interrupted,
            loss: self.state.loss,
            val_loss,
            val_accuracy,
            tokens_per_s: self.rates.value(),
            bytes_sent: bytes_sent[0],
            peak_rss_mb: peaks[0] as f64 / MIB,
            peak_activation_mb: peaks[1] as f64 / MIB,
            weights_hash: hash.finalize().to_hex().to_string(),
            sample: None,
            stats,
            profile,
        })
    }
}
