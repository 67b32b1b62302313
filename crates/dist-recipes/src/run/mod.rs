//! The training loop.

mod best;
mod conclusion;
mod records;
mod so_far;
mod start;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use dist_comm::{Group, ReduceOp};
use dist_core::{Error, Loss, Result, Trace};
use dist_train::{Keeper, Pair, Trainer};

use self::best::Best;
use self::records::Records;
use self::so_far::SoFar;
use crate::checkpoints::Checkpoints;
use crate::median::Median;
use crate::outputs::trace;
use crate::state::RunState;
use crate::validations::Validated;
use crate::{Diverged, Event, Progress, Recipe, Report};

/// Steps between checks for a stop when workers run ahead of their servers: a check makes them meet.
const STALE_STEPS_PER_CHECK: u64 = 32;

type Observer<'a> = &'a mut dyn FnMut(&Event) -> Result<()>;

type RunKeeper<'a> = Keeper<Pair<RunState<'a>, SoFar>>;

/// A run on one group. Only what it borrows from its keeper outlives that group.
struct Run<'r, 'a> {
    recipe: &'a Recipe,
    group: &'r Group,
    state: &'r mut RunState<'a>,
    so_far: &'r mut SoFar,
    /// The last step of the earlier groups, whose running totals this one's go on from.
    before_regroup: Option<Progress>,
    checkpoints: Checkpoints,
    best: Option<Best>,
    rates: Median,
    records: Records,
    observe: Observer<'r>,
    /// The observer's first error. It stops the run as a signal does, after a save.
    observer_error: Option<Error>,
}

impl Recipe {
    /// Trains to the configured step, or until `stop` is set on any rank, as
    /// [`StopSignal::flag`](dist_comm::StopSignal::flag) is by a signal. Every rank of `group` must
    /// call it. `observe` is told of each event, and an error from it ends the run too, after a
    /// save. A run that diverges fails with [`Diverged`].
    pub fn run(
        &self,
        group: &Group,
        stop: &AtomicBool,
        observe: &mut dyn FnMut(&Event) -> Result<()>,
    ) -> Result<Report> {
        self.run_with(group, &mut Keeper::default(), stop, observe)
    }

    /// Trains as [`Recipe::run`] does on all the ranks that a launcher has started, and [survives
    /// the loss of some](dist_train::run_elastic) where the launcher allows that. `observe` also
    /// gets the group, which is a new one after each regroup.
    pub fn run_elastic(
        &self,
        stop: &AtomicBool,
        observe: &mut dyn FnMut(&Group, &Event) -> Result<()>,
    ) -> Result<Report> {
        dist_train::run_elastic(&self.config.options()?, |group, keeper| {
            let report = self.run_with(group, keeper, stop, &mut |event| observe(group, event))?;
            // A run that a signal has stopped goes on if that was meant for another host alone.
            if !report.interrupted {
                observe(group, &Event::Finished(report.clone().into()))?;
            }
            Ok(report)
        })
    }

    fn run_with<'a>(
        &'a self,
        group: &Group,
        keeper: &mut RunKeeper<'a>,
        stop: &AtomicBool,
        observe: Observer<'_>,
    ) -> Result<Report> {
        run(self, group, keeper, stop, observe).inspect_err(|error| {
            if Diverged::of(error).is_none() {
                group.abort(error);
            }
        })
    }
}

fn run<'a>(
    recipe: &'a Recipe,
    group: &Group,
    keeper: &mut RunKeeper<'a>,
    stop: &AtomicBool,
    observe: Observer<'_>,
) -> Result<Report> {
    let config = &recipe.config;
    let mut run = Run::new(recipe, group, keeper, observe)?;
    let beginning = run.begin()?;
    let symptom = run.train(stop)?;
    let interrupted = !run.is_done();

    if let Some(symptom) = symptom.map_or_else(|| run.examine(), |it| Ok(Some(it)))? {
        let sound_step =
            run.checkpoints.wait().filter(|&step| beginning.is_sound || step > beginning.step);
        let failure = run.records.write_trace(&run.gather_traces()?);
        run.warn_of(failure);
        // Every rank has the same error, and none must lose it to another's leaving.
        group.barrier()?;
        return Err(Error::external(Diverged::new(symptom, config, sound_step)));
    }
    // If this save fails, an export may still rescue the weights.
    let saved = run.checkpoints.save(run.state);
    let ending = run.conclude(interrupted);
    // The export needs the memory. But a run that may yet regroup needs its state.
    if group.generation().is_none() {
        *keeper = Keeper::default();
    }
    saved.and(ending.and_then(|ending| ending.carry_out(recipe, group, stop, observe)))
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

impl Run<'_, '_> {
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
            self.so_far.logged = progress.step;
            self.tell(Event::Step(progress));
            self.warn_of(failures);

            if config.train.staleness == 0 || progress.step.is_multiple_of(STALE_STEPS_PER_CHECK) {
                let symptom = self.so_far.watch.symptom();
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
                    self.checkpoints.start_saving(self.state)?;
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
        if self.on_any_rank([self.so_far.watch.is_stuck()])? == [true] {
            return Ok(Some("the gradient was not finite in the last steps in a row".into()));
        }
        if self.so_far.watch.accepts(probe(&mut self.state.trainer, self.recipe)?) {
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
        let exploded = loss.filter(|_| !self.so_far.watch.accepts(loss));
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
        self.rates.add(tokens_per_s);
        self.so_far.watch.record(&step);
        self.state.loss = step.loss.mean();
        let number = self.state.trainer.steps();
        let stats = self.state.trainer.stats();
        let epoch = number as f64 / recipe.sampler.steps_per_epoch() as f64;
        let before = self.before_regroup;
        let mut progress = Progress {
            step: number,
            seconds: before.map_or(0.0, |it| it.seconds) + stats.step_time.as_secs_f64(),
            loss: step.loss.mean(),
            lr: step.lr,
            gradient_norm: step.gradient_norm,
            applied: step.applied,
            tokens_per_s,
            bytes_sent: before.map_or(0, |it| it.bytes_sent) + stats.bytes_sent,
            epoch: recipe.config.epochs.map(|_| epoch),
            val_loss: None,
        };
        // Before any collective, so that a rank which has the step's state has its line too.
        self.so_far.add(progress);
        if is_due(recipe.config.eval_every, number) {
            progress.val_loss = self.validate_on_schedule()?;
        }
        Ok(progress)
    }

    /// Collective: the last step's validation, which counts for `patience` and `keep-best`. It counts
    /// once, however often a regroup has it asked for.
    fn validate_on_schedule(&mut self) -> Result<Option<f64>> {
        let step = self.state.trainer.steps();
        let mut loss = self.so_far.recent.back().and_then(|progress| progress.val_loss);
        if loss.is_none() {
            loss = self.validate(self.recipe.data.loss())?;
            let Some(loss) = loss else { return Ok(None) };
            self.state.validations.record(Validated { step, loss });
            self.so_far.recent.back_mut().into_iter().for_each(|it| it.val_loss = Some(loss));
        }
        self.best.as_mut().map_or(Ok(()), |best| best.offer(self.state))?;
        Ok(loss)
    }

    /// Collective: the mean of what `judge` says of the held-out data, if there is any.
    fn validate(&mut self, judge: &dyn Loss) -> Result<Option<f64>> {
        self.state.settle()?;
        let Some((dataset, samples)) = self.recipe.data.validation() else { return Ok(None) };
        Ok(self.state.trainer.evaluate(dataset, &samples, judge)?.mean())
    }
}
