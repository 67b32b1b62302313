//! The training loop.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use dist_comm::{Environment, Group, ReduceOp};
use dist_core::state::Restore;
use dist_core::{Error, Result};
use dist_log::{Log, Position, TraceFile};
use dist_nn::CrossEntropy;
use dist_train::{Mesh, Sampler, Trainer};

use crate::accuracy::Accuracy;
use crate::checkpoints::Checkpoints;
use crate::divergence::Watch;
use crate::median::Median;
use crate::outputs::{export, trace};
use crate::recipe::{Data, Language};
use crate::sample::{Weights, continue_tokens};
use crate::state::RunState;
use crate::{Config, Diverged, Event, Progress, Recipe, Report, Sampling, memory};

/// Steps between checks for a stop when workers run ahead of their servers: a check makes them meet.
const STALE_STEPS_PER_CHECK: u64 = 32;
const MIB: f64 = (1 << 20) as f64;

type Observer<'a> = &'a mut dyn FnMut(&Event) -> Result<()>;

struct Run<'a> {
    recipe: &'a Recipe,
    group: &'a Group,
    state: RunState<'a>,
    sampler: Sampler,
    checkpoints: Checkpoints,
    watch: Watch,
    rates: Median,
    /// Only rank 0 has these two.
    log: Option<Log>,
    trace: Option<TraceFile>,
    observe: Observer<'a>,
    /// The observer's first error. It stops the run as a signal does, after a save.
    observer_error: Option<Error>,
}

impl Recipe {
    /// Collective: trains to the configured step, or until `stop` is set on any rank, as
    /// [`StopSignal::flag`](dist_comm::StopSignal::flag) is by a signal. An error from `observe`
    /// ends the run too, after a save. A run that diverges fails with [`Diverged`].
    pub fn run(
        &self,
        group: &Group,
        stop: &AtomicBool,
        observe: &mut dyn FnMut(&Event) -> Result<()>,
    ) -> Result<Report> {
        run(self, group, stop, observe).inspect_err(|error| {
            if Diverged::of(error).is_none() {
                group.abort(error);
            }
        })
    }
}

fn run(recipe: &Recipe, group: &Group, stop: &AtomicBool, observe: Observer<'_>) -> Result<Report> {
    let config = &recipe.config;
    let mut run = Run::new(recipe, group, observe)?;
    run.resume()?;
    // The first release saved weights that had diverged, so an error must not call those sound.
    let first_step = run.state.trainer.steps();
    let began_sound = first_step == 0 || run.examine()?.is_none();
    let symptom = run.train(stop)?;
    let interrupted = run.state.trainer.steps() < config.steps;

    if let Some(symptom) = symptom.map_or_else(|| run.examine(), |it| Ok(Some(it)))? {
        let sound_step = run.checkpoints.wait().filter(|&step| began_sound || step > first_step);
        run.finish_side_outputs()?;
        // Every rank has the same error, and none must lose it to another's leaving.
        group.barrier()?;
        return Err(Error::external(Diverged::new(symptom, config, sound_step)));
    }
    // If this save fails, an export may still rescue the weights.
    let saved = run.checkpoints.save(&mut run.state);
    let report = run.conclude(interrupted, stop);
    saved.and(report)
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

/// Collective: the mean loss of the present weights on one micro-batch of the next step.
fn probe(trainer: &mut Trainer, recipe: &Recipe, sampler: &Sampler) -> Result<Option<f64>> {
    let mut samples = sampler.batch(trainer.steps());
    samples.truncate(recipe.config.train.micro_batch);
    Ok(trainer.evaluate(recipe.data.dataset(), &samples, &CrossEntropy)?.mean())
}

impl<'a> Run<'a> {
    /// Checks all that can be checked, and builds the model with its first weights.
    fn new(recipe: &'a Recipe, group: &'a Group, observe: Observer<'a>) -> Result<Self> {
        let config = &recipe.config;
        config.validate(group.size())?;
        recipe.check_memory(group.size(), group.resources()?.container_ranks)?;
        if group.rank() == 0 {
            recipe.check_outputs()?;
        }
        let mesh = Mesh::new(group, &config.resolved())?;
        let layers = recipe.layers(Some(mesh.tensor_group()))?;
        let mut state = RunState::new(group, Trainer::new(mesh, layers)?, recipe)?;
        let checkpoints = Checkpoints::open(config, group)?;
        if let Some(weights) = recipe.data.language().and_then(|it| it.pretrained.as_ref()) {
            state.trainer.load_weights(&Restore::new(weights))?;
        }
        let sampler =
            Sampler::new(recipe.data.training_samples(), config.batch, config.train.seed)?;
        let classes = match &recipe.data {
            Data::Text(language) => language.description.architecture.gpt.vocabulary,
            Data::Images(images) => images.classes(),
        };
        let watch = Watch::new(config, classes, probe(&mut state.trainer, recipe, &sampler)?);
        Ok(Self {
            recipe,
            group,
            state,
            sampler,
            checkpoints,
            watch,
            rates: Median::new(),
            log: None,
            trace: None,
            observe,
            observer_error: None,
        })
    }

    /// Goes on from the newest checkpoint. With none it saves the first state, so that a folder
    /// with no room for one shows at once.
    fn resume(&mut self) -> Result<()> {
        let config = &self.recipe.config;
        let resumed = self.checkpoints.resume(&mut self.state)?;
        for skipped in resumed.iter().flat_map(|resumed| &resumed.skipped) {
            self.tell(Event::Warning(skipped.to_string()));
        }
        let step = self.state.trainer.steps();
        // A checkpoint that records no schedule gives nothing to hold this one against.
        let is_comparable = resumed.is_none() || self.state.saved_decay.is_some();
        if let Some(decay) = self.state.decay.filter(|_| is_comparable && step < config.steps) {
            decay.check(config, self.state.saved_decay.flatten(), self.state.trainer.updates())?;
        }
        if self.group.rank() == 0 {
            let is_restarted = Environment::detect().map_err(Error::external)?.restarts() > 0;
            // With stale updates, a step's line has the loss of an earlier step.
            let loss = self.state.loss.filter(|_| config.train.staleness == 0);
            let position = (resumed.is_some() || is_restarted)
                .then_some(Position::after(step).with_loss(loss));
            self.log = config.log.as_deref().map(|path| Log::open(path, position)).transpose()?;
            self.trace = config.trace.as_deref().map(TraceFile::open).transpose()?;
        }
        self.checkpoints.save(&mut self.state)?;
        let parameters = self.recipe.parameters()?;
        let frozen = self.recipe.frozen_parameters()?;
        self.tell(Event::Started { parameters, frozen, step });
        Ok(())
    }

    /// Takes steps until the last, a stop or a divergence, and returns what showed the divergence.
    fn train(&mut self, stop: &AtomicBool) -> Result<Option<String>> {
        let config = &self.recipe.config;
        let profiler = self.state.trainer.profiler().clone();
        profiler.set_enabled(true);
        profiler.set_tracing(config.trace.is_some());
        let mut is_saving = true;
        while self.state.trainer.steps() < config.steps {
            let progress = self.step()?;
            let log_failure =
                self.log.as_mut().and_then(|log| log.append(progress.step, &progress));
            self.tell(Event::Step(progress));
            self.warn_of(log_failure);

            if config.train.staleness == 0 || progress.step.is_multiple_of(STALE_STEPS_PER_CHECK) {
                let symptom = self.watch.symptom();
                let is_stopped = stop.load(Relaxed) || self.observer_error.is_some();
                let [has_diverged, is_stopped] =
                    self.on_any_rank([symptom.is_some(), is_stopped])?;
                if has_diverged {
                    return Ok(symptom.or(Some("another rank has found so".into())));
                }
                if is_stopped {
                    break;
                }
            }
            if is_due(config.ckpt_every, progress.step) && progress.step < config.steps {
                let _scope = profiler.scope("checkpoint");
                // Weights that have diverged must not push a sound checkpoint out.
                let symptom = self.examine()?;
                if symptom.is_none() {
                    self.checkpoints.start_saving(&mut self.state)?;
                }
                let was_saving = std::mem::replace(&mut is_saving, symptom.is_none());
                let news = symptom.filter(|_| was_saving);
                self.warn_of(news.map(|it| format!("{it}, so nothing is saved until that passes")));
            }
        }
        Ok(None)
    }

    /// Collective: what is wrong with the present weights, if they have diverged.
    fn examine(&mut self) -> Result<Option<String>> {
        self.state.settle()?;
        if self.on_any_rank([self.watch.is_stuck()])? == [true] {
            return Ok(Some("the gradient was not finite in the last steps in a row".into()));
        }
        if self.watch.accepts(probe(&mut self.state.trainer, self.recipe, &self.sampler)?) {
            return Ok(None);
        }
        // A few samples can be unlucky, so the held-out data has the last word.
        let loss = self.validate(&CrossEntropy)?;
        let step = self.state.trainer.steps();
        let exploded = loss.filter(|_| !self.watch.accepts(loss));
        Ok(exploded.map(|loss| format!("the validation loss is {loss:.3e} after step {step}")))
    }

    /// Collective: for each flag, whether any rank has it set.
    fn on_any_rank<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let mut flags = flags.map(u8::from);
        self.group.all_reduce(&mut flags, ReduceOp::Max)?;
        Ok(flags.map(|flag| flag == 1))
    }

    fn tell(&mut self, event: Event) {
        if self.observer_error.is_none() {
            self.observer_error = (self.observe)(&event).err();
        }
    }

    /// Passes on `warning`, and one for each background save that has failed since the last call.
    fn warn_of(&mut self, warning: Option<String>) {
        for warning in warning.into_iter().chain(self.checkpoints.failures()) {
            self.tell(Event::Warning(warning));
        }
    }

    /// Collective: writes the trace.
    fn finish_side_outputs(&mut self) -> Result<()> {
        let mut failure = None;
        if self.recipe.config.trace.is_some() {
            let traces = trace::gather(self.group, self.state.trainer.profiler())?;
            failure = self.trace.as_ref().and_then(|file| file.write(&traces));
        }
        self.warn_of(failure);
        Ok(())
    }

    /// Collective: all that follows the last save.
    fn conclude(mut self, interrupted: bool, stop: &AtomicBool) -> Result<Report> {
        let Self { recipe, group, .. } = self;
        let config = &recipe.config;
        let mut report = self.report(interrupted)?;
        let language = recipe.data.language().filter(|_| config.sample_tokens > 0 && !interrupted);
        let folder = config.export.as_ref().filter(|_| !interrupted);
        let needs_weights = folder.is_some() || language.is_some();
        let weights = if needs_weights { self.weights()? } else { Weights::new() };
        // Before the trace, which could take the last room on the disk.
        if let Some(folder) = folder.filter(|_| group.rank() == 0) {
            export::write(recipe, &weights, report.steps, folder)?;
        }
        self.finish_side_outputs()?;
        group.barrier()?;
        if let Some(error) = self.observer_error.take() {
            return Err(error);
        }
        drop(self);
        // Last, so that no rank waits for it.
        if let Some(language) = language.filter(|_| group.rank() == 0) {
            report.sample = Some(sample(language, &weights, config, stop)?);
        }
        Ok(report)
    }

    fn step(&mut self) -> Result<Progress> {
        let (data, start) = (self.recipe.data.dataset(), Instant::now());
        let batch = self.sampler.batch(self.state.trainer.steps());
        let step = self.state.trainer.step(data, &batch, &CrossEntropy)?;
        let tokens_per_s =
            batch.len() as f64 * data.nominal_weight() / start.elapsed().as_secs_f64();
        self.rates.add(tokens_per_s);
        self.watch.record(&step);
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
    fn weights(&mut self) -> Result<Weights> {
        let mut weights = Weights::new();
        self.state.trainer.visit_weights(|name, _, values| {
            if self.group.rank() == 0 {
                weights.insert(name.to_owned(), values.to_vec());
            }
            Ok(())
        })?;
        Ok(weights)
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
            data: self.recipe.data_summary().clone(),
            sample: None,
            stats,
            profile,
        })
    }
}
