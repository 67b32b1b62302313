//! All that follows a run's last save: the last validation, the report, the export and the sample.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dist_ckpt::Checkpoint;
use dist_comm::{Environment, Group, ReduceOp};
use dist_core::state::Restore;
use dist_core::{DType, Error, Result, Trace};
use dist_hf::WholeWeights;

use super::records::Records;
use super::{Observer, Run, is_due};
use crate::accuracy::Accuracy;
use crate::checkpoints::Checkpoints;
use crate::inference::{Sampling, Trained};
use crate::language::Language;
use crate::outputs::export;
use crate::recipe::Data;
use crate::validations::Validated;
use crate::{Config, Event, Recipe, Report, memory};

const MIB: f64 = (1 << 20) as f64;

/// What is left to do once the ranks have no more to say to each other. No rank waits for it in a
/// collective, since for a large model it takes longer than any timeout.
pub(super) struct Ending {
    report: Report,
    weights: WholeWeights,
    traces: Vec<Trace>,
    records: Records,
    observer_error: Option<Error>,
    /// The folder stays this job's until the export, which may lie in it, is written.
    _checkpoints: Checkpoints,
}

/// The language model, if the run ends with a sample of what it writes.
fn sampled(recipe: &Recipe, interrupted: bool) -> Option<&Language> {
    recipe.data.language().filter(|_| recipe.config.sample_tokens > 0 && !interrupted)
}

impl Ending {
    pub(super) fn carry_out(
        self,
        recipe: &Recipe,
        group: &Group,
        stop: &AtomicBool,
        observe: Observer<'_>,
    ) -> Result<Report> {
        let Self { mut report, mut weights, traces, records, observer_error, .. } = self;
        let config = &recipe.config;
        if let Some(folder) =
            config.export.as_ref().filter(|_| group.rank() == 0 && !report.interrupted)
        {
            export::write(recipe, &mut weights, report.best_step.unwrap_or(report.steps), folder)?;
        }
        // After the export, since the trace could take the last room on the disk.
        let failure = records.write_trace(&traces);
        observer_error.map_or(Ok(()), Err)?;
        failure.map_or(Ok(()), |warning| observe(&Event::Warning(warning)))?;
        if let Some(language) = sampled(recipe, report.interrupted).filter(|_| group.rank() == 0) {
            report.sample = Some(sample(language, weights, config, stop)?);
        }
        Ok(report)
    }
}

impl Run<'_, '_> {
    /// Collective.
    pub(super) fn conclude(mut self, interrupted: bool) -> Result<Ending> {
        let recipe = self.recipe;
        let is_sampled = sampled(recipe, interrupted).is_some();
        let is_exported = recipe.config.export.is_some() && !interrupted;
        let validated = if interrupted { None } else { self.end_on_final_weights()? };
        let mut report = self.report(interrupted, validated)?;
        let weights = self.weights(&mut report, |name| {
            is_sampled || (is_exported && export::needs(recipe, name))
        })?;
        let traces = self.gather_traces()?;
        self.warn_of(None);
        self.group.barrier()?;
        let Self { records, observer_error, checkpoints, .. } = self;
        Ok(Ending { report, weights, traces, records, observer_error, _checkpoints: checkpoints })
    }

    /// Collective: validates the last weights, and loads the best in their place if the run keeps
    /// those. It returns the validation of the weights that it leaves.
    fn end_on_final_weights(&mut self) -> Result<Option<Validated>> {
        let step = self.state.trainer.steps();
        let is_known =
            is_due(self.recipe.config.eval_every, step) && !self.so_far.recent.is_empty();
        if !is_known {
            let loss = self.validate(self.recipe.data.loss())?;
            self.state.validations.latest = loss.map(|loss| Validated { step, loss });
            let failure = self.records.add_validation(step, loss);
            self.warn_of(failure);
        }
        let last = self.state.validations.latest;
        let Some(best) = &mut self.best else { return Ok(last) };
        best.offer(self.state)?;
        let Some((kept, path)) = best.kept().filter(|&(kept, _)| Some(kept) != last) else {
            return Ok(last);
        };
        self.so_far.is_spent = true;
        self.state.trainer.load_weights(&Restore::new(&Checkpoint::open(path)?).nest("model"))?;
        Ok(Some(kept))
    }

    /// Collective: fills in the report's hash, and gives rank 0 the whole weights that are `wanted`.
    fn weights(
        &mut self,
        report: &mut Report,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<WholeWeights> {
        let storage =
            self.recipe.data.language().map(|it| it.model.frozen_storage()).unwrap_or_default();
        let mut weights = WholeWeights::default();
        let mut hash = blake3::Hasher::new();
        self.state.trainer.visit_weights(|name, shape, values| {
            hash.update(bytemuck::cast_slice(values));
            match self.group.rank() == 0 && wanted(name) {
                true => {
                    weights.insert(name, shape, values, *storage.get(name).unwrap_or(&DType::F32))
                }
                false => Ok(()),
            }
        })?;
        report.weights_hash = hash.finalize().to_hex().to_string();
        Ok(weights)
    }

    /// Collective: all but the hash and the sample.
    fn report(&mut self, interrupted: bool, validated: Option<Validated>) -> Result<Report> {
        let recipe = self.recipe;
        let stats = self.state.trainer.stats();
        let profile = self.state.trainer.profiler().summary();
        let val_accuracy = match recipe.data {
            Data::Images(_) if !interrupted => self.validate(&Accuracy)?,
            _ => None,
        };
        let mut bytes_sent = [stats.bytes_sent];
        self.group.all_reduce(&mut bytes_sent, ReduceOp::Sum)?;
        let mut peaks = [memory::peak_resident().unwrap_or(0), stats.peak_activation_bytes as u64];
        self.group.all_reduce(&mut peaks, ReduceOp::Max)?;
        let trainer = &self.state.trainer;
        let generation = self.group.generation();
        let environment = Environment::detect().map_err(Error::external)?;
        Ok(Report {
            steps: trainer.steps(),
            skipped_steps: trainer.steps() - trainer.updates(),
            restarts: generation.map_or(environment.restarts(), |it| it.restarts),
            regroups: generation.map_or(0, |it| it.regroups),
            interrupted,
            stopped_early: !interrupted && trainer.steps() < recipe.config.steps,
            best_step: validated.filter(|_| recipe.config.keep_best).map(|it| it.step),
            loss: self.state.loss,
            val_loss: validated.map(|it| it.loss),
            val_accuracy,
            tokens_per_s: self.rates.value(),
            bytes_sent: bytes_sent[0],
            peak_rss_mb: peaks[0] as f64 / MIB,
            peak_activation_mb: peaks[1] as f64 / MIB,
            weights_hash: String::new(),
            data: recipe.data_summary().clone(),
            val_data: recipe.validation_summary().cloned(),
            sample: None,
            stats,
            profile,
        })
    }
}

/// What the model writes after the data's prompt, until it is asked to stop.
fn sample(
    language: &Language,
    weights: WholeWeights,
    config: &Config,
    stop: &AtomicBool,
) -> Result<String> {
    let model = &language.model;
    // A merged export has left no adapters.
    let lora = model.lora.clone().filter(|_| !config.merge);
    let trained = Trained { description: model.description.clone(), lora, weights };
    let sampling = Sampling {
        tokens: config.sample_tokens,
        seed: config.train.seed,
        threads: config.train.threads,
        ..Sampling::default()
    };
    let mut written = String::new();
    let result = trained.continue_tokens(language.prompt()?, &[], &sampling, &mut |piece| {
        written += piece;
        if stop.load(Relaxed) { Err(Error::invalid("the sample", "interrupted")) } else { Ok(()) }
    });
    if stop.load(Relaxed) { Ok(written) } else { result.map(|()| written) }
}
