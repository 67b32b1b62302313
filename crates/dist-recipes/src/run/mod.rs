//! The training loop.

mod best;
mod conclusion;
mod records;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use dist_comm::{Environment, Group, ReduceOp};
use dist_core::state::Restore;
use dist_core::{Error, Loss, Result, Trace};
use dist_nn::Lora;
use dist_train::{Mesh, Trainer};

use self::best::Best;
use self::records::Records;
use crate::checkpoints::Checkpoints;
use crate::divergence::Watch;
use crate::median::Median;
use crate::outputs::trace;
use crate::state::RunState;
use crate::validations::Validated;
use crate::{Diverged, Event, Progress, Recipe, Report};

/// Steps between checks for a stop when workers run ahead of their servers: a check makes them meet.
const STALE_STEPS_PER_CHECK: u64 = 32;

type Observer<'a> = &'a mut dyn FnMut(&Event) -> Result<()>;

struct Run<'a> {
    recipe: &'a Recipe,
    group: &'a Group,
    state: RunState<'a>,
    checkpoints: Checkpoints,
    best: Option<Best>,
    watch: Watch,
    rates: Median,
    records: Records,
    /// Whether this process has taken a step.
    has_stepped: bool,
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
    let interrupted = !run.is_done();

    if let Some(symptom) = symptom.map_or_else(|| run.examine(), |it| Ok(Some(it)))? {
        let sound_step = run.checkpoints.wait().filter(|&step| began_sound || step > first_step);
        let failure = run.records.write_trace(&run.gather_traces()?);
        run.warn_of(failure);
        // Every rank has the same error, and none must lose it to another's leaving.
        group.barrier()?;
        return Err(Error::external(Diverged::new(symptom, config, sound_step)));
    }
    // If this save fails, an export may still rescue the weights.
    let saved = run.checkpoints.save(&mut run.state);
    let report = run.conclude(interrupted, stop);
    saved.and(report)
}

fn is_due(every: Option<u64>, step: u64) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}

/// Collective: the mean loss of the present weights on one micro-batch of the next step.
fn probe(trainer: &mut Trainer, recipe: &Recipe) -> Result<Option<f64>> {
    let mut samples = recipe.sampler.batch(trainer.steps());
    samples.truncate(recipe.config.train.micro_batch);
    Ok(trainer.evaluate(recipe.data.training(), &samples, recipe.data.loss())?.mean())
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
        if let Some(model) = recipe.data.language().and_then(|it| it.model.pretrained.as_ref()) {
            // A new adapter keeps the weights that were drawn for it.
            let is_stored = |name: &str| model.lora().is_some() || !Lora::has(name);
            state.trainer.load_pretrained(&Restore::new(model), is_stored)?;
        }
        let watch = Watch::new(config, recipe.data.classes(), probe(&mut state.trainer, recipe)?);
        Ok(Self {
            recipe,
            group,
            best: None,
            state,
            checkpoints,
            watch,
            rates: Median::new(),
            records: Records::default(),
            has_stepped: false,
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
        if let Some(ckpt) = config.ckpt.as_ref().filter(|_| config.keep_best) {
            let (best, warning) =
                Best::open(ckpt, config, self.group, resumed.as_ref().map(|_| &self.state))?;
            self.best = Some(best);
            self.warn_of(warning);
        }
        // A checkpoint that records no schedule gives nothing to hold this one against.
        let is_comparable = resumed.is_none() || self.state.saved_decay.is_some();
        if let Some(decay) = self.state.decay.filter(|_| is_comparable && step < config.steps) {
            decay.check(config, self.state.saved_decay.flatten(), self.state.trainer.updates())?;
        }
        if self.group.rank() == 0 {
            let is_restarted = Environment::detect().map_err(Error::external)?.restarts() > 0;
            // With stale updates, a step's line has the loss of an earlier step.
            let loss = self.state.loss.filter(|_| config.train.staleness == 0);
            let position = (resumed.is_some() || is_restarted).then_some((step, loss));
            self.records = Records::open(config, position)?;
        }
        self.checkpoints.save(&mut self.state)?;
        let sizes = self.recipe.sizes()?;
        self.tell(Event::Started {
            parameters: sizes.trained + sizes.frozen,
            frozen: sizes.frozen,
            step,
        });
        self.warn_of(self.recipe.doubts(self.group.size()));
        Ok(())
    }

    /// Whether it has taken its last step, or has run out of patience.
    fn is_done(&self) -> bool {
        let config = &self.recipe.config;
        self.state.trainer.steps() >= config.steps
            || self.state.validations.exhaust(config.patience)
    }

    /// Takes steps until the last, a stop or a divergence, and returns what showed the divergence.
    fn train(&mut self, stop: &AtomicBool) -> Result<Option<String>> {
        let config = &self.recipe.config;
        let profiler = self.state.trainer.profiler().clone();
        profiler.set_enabled(true);
        profiler.set_tracing(config.trace.is_some());
        let mut is_saving = true;
        while !self.is_done() {
            let progress = self.step()?;
            let failures = self.records.add_step(&progress);
            self.tell(Event::Step(progress));
            self.warn_of(failures);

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
            if is_due(config.ckpt_every, progress.step) && !self.is_done() {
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
        if self.watch.accepts(probe(&mut self.state.trainer, self.recipe)?) {
            return Ok(None);
        }
        // A few samples can be unlucky, so the held-out data has the last word.
        let data = &self.recipe.data;
        let step = self.state.trainer.steps();
        let (kind, (dataset, samples)) = match data.validation() {
            Some(held_out) => ("validation", held_out),
            None => ("training", (data.training(), self.recipe.sampler.batch(step))),
        };
        let loss = self.state.trainer.evaluate(dataset, &samples, data.loss())?.mean();
        let exploded = loss.filter(|_| !self.watch.accepts(loss));
        Ok(exploded.map(|loss| format!("the {kind} loss is {loss:.3e} after step {step}")))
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

    /// Passes on `warnings`, and one for each background save that has failed since the last call.
    fn warn_of(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings.into_iter().chain(self.checkpoints.failures()) {
            self.tell(Event::Warning(warning));
        }
    }

    /// Collective: every rank's trace on rank 0, if the run writes one.
    fn gather_traces(&self) -> Result<Vec<Trace>> {
        match self.recipe.config.trace {
            Some(_) => trace::gather(self.group, self.state.trainer.profiler()),
            None => Ok(Vec::new()),
        }
    }

    fn step(&mut self) -> Result<Progress> {
        let recipe = self.recipe;
        let start = Instant::now();
        let (batch, tokens) = recipe.batch(self.state.trainer.steps())?;
        let step = self.state.trainer.step(recipe.data.training(), &batch, recipe.data.loss())?;
        let tokens_per_s = tokens as f64 / start.elapsed().as_secs_f64();
        self.has_stepped = true;
        self.rates.add(tokens_per_s);
        self.watch.record(&step);
        self.state.loss = step.loss.mean();
        let number = self.state.trainer.steps();
        let stats = self.state.trainer.stats();
        let epoch = number as f64 / recipe.sampler.steps_per_epoch() as f64;
        Ok(Progress {
            step: number,
            seconds: stats.step_time.as_secs_f64(),
            loss: step.loss.mean(),
            lr: step.lr,
            gradient_norm: step.gradient_norm,
            applied: step.applied,
            tokens_per_s,
            bytes_sent: stats.bytes_sent,
            epoch: recipe.config.epochs.map(|_| epoch),
            val_loss: if is_due(recipe.config.eval_every, number) {
                self.validate_on_schedule()?
            } else {
                None
            },
        })
    }

    /// Collective: a validation that counts for `patience` and `keep-best`.
    fn validate_on_schedule(&mut self) -> Result<Option<f64>> {
        let Some(loss) = self.validate(self.recipe.data.loss())? else { return Ok(None) };
        self.state.validations.record(Validated { step: self.state.trainer.steps(), loss });
        self.best.as_mut().map_or(Ok(()), |best| best.offer(&self.state))?;
        Ok(Some(loss))
    }

    /// Collective: the mean of what `judge` says of the held-out data, if there is any.
    fn validate(&mut self, judge: &dyn Loss) -> Result<Option<f64>> {
        self.state.settle()?;
        let Some((dataset, samples)) = self.recipe.data.validation() else { return Ok(None) };
        Ok(self.state.trainer.evaluate(dataset, &samples, judge)?.mean())
    }
}
