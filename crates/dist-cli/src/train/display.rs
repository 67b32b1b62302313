//! What rank 0 shows: progress on standard error, and the report on standard output.

use std::fmt::Write as _;
use std::io::{IsTerminal, Write};

use dist_comm::Group;
use dist_core::{Error, Result};
use dist_recipes::{Config, DataSummary, Event, Model, Progress, Recipe, Report};
use indicatif::{HumanBytes, HumanCount, ProgressBar};

use crate::sample::printable;

/// Lines of progress in a run, when there is no terminal for a bar.
const PLAIN_LINES: u64 = 10;

pub(super) struct Display<'a> {
    config: &'a Config,
    recipe: &'a Recipe,
    ranks: String,
    json: bool,
    bar: Option<ProgressBar>,
}

impl<'a> Display<'a> {
    pub(super) fn new(recipe: &'a Recipe, group: &Group, json: bool) -> Self {
        let ranks = match group.size() {
            1 => "1 rank".into(),
            size => format!("{size} ranks over {}", group.backend()),
        };
        Self { config: recipe.config(), recipe, ranks, json, bar: None }
    }

    fn unit(&self) -> &'static str {
        if self.config.model == Model::GptTiny { "tokens/s" } else { "images/s" }
    }

    /// Progress is not worth failing a run for, so a closed standard error is ignored.
    fn say(&self, line: &str) {
        match &self.bar {
            Some(bar) => bar.println(line),
            None => _ = std::io::stderr().write_all(format!("{line}\n").as_bytes()),
        }
    }

    pub(super) fn show(&mut self, event: &Event) {
        match event {
            Event::Started { parameters, frozen, step, .. } => {
                self.show_data(*step > 0);
                let resumed =
                    if *step > 0 { format!(", resuming after step {step}") } else { String::new() };
                let [trained, all] =
                    [parameters - frozen, *parameters].map(|it| HumanCount(it as u64));
                let parameters =
                    if *frozen > 0 { format!("{trained} of {all}") } else { all.to_string() };
                self.say(&format!("training {parameters} parameters on {}{resumed}", self.ranks));
                if let Some(epochs) = self.config.epochs {
                    let Config { steps, batch, train, .. } = self.config;
                    let plural = if epochs == 1.0 { "" } else { "s" };
                    self.say(&format!(
                        "{epochs} epoch{plural} in {steps} steps of {batch} samples, {} at a time, at a learning rate of {}",
                        train.micro_batch, train.lr
                    ));
                }
                self.start_bar(*step);
            }
            Event::Regrouped { step, .. } => {
                self.say(&format!("going on after step {step} on {}", self.ranks));
                self.start_bar(*step);
            }
            Event::Warning(warning) => self.say(&format!("warning: {warning}")),
            Event::Step(progress) => self.show_step(progress),
            _ => {}
        }
    }

    fn start_bar(&mut self, step: u64) {
        self.bar = std::io::stderr().is_terminal().then(|| {
            let template = "{bar:24} {pos}/{len}  {msg}  {eta} left";
            let bar = crate::progress::bar(template, self.config.steps).with_position(step);
            bar.reset_eta();
            bar
        });
    }

    fn show_data(&self, is_resumed: bool) {
        // In a new run, the process that started the ranks may have only just filled the cache.
        let shown = |summary: &DataSummary| {
            let mut summary = summary.clone();
            summary.from_cache &= is_resumed;
            summary
        };
        self.say(&shown(self.recipe.data_summary()).to_string());
        match self.recipe.validation_summary().map(shown) {
            Some(summary) if !self.config.val_data.is_empty() => {
                self.say(&format!("for validation, {summary}"))
            }
            Some(summary) => {
                summary.samples.iter().for_each(|it| self.say(&format!("held out {it}")))
            }
            None => {}
        }
    }

    fn show_step(&self, progress: &Progress) {
        let (step, steps) = (progress.step, self.config.steps);
        let rate = HumanCount(progress.tokens_per_s as u64);
        let status = format!("loss {}  {rate} {}", decimals(progress.loss), self.unit());
        if let Some(bar) = &self.bar {
            bar.set_message(status.clone());
            bar.set_position(step);
        }
        if let Some(val_loss) = progress.val_loss {
            self.say(&format!("step {step}/{steps}  {status}  validation loss {val_loss:.4}"));
        } else if self.bar.is_none()
            && (step == steps || step.is_multiple_of(steps.div_ceil(PLAIN_LINES).min(100)))
        {
            self.say(&format!("step {step}/{steps}  {status}"));
        }
    }

    pub(super) fn finish(mut self, report: &Report) -> Result<()> {
        self.bar = None;
        if report.interrupted {
            let saved =
                self.config.ckpt.as_ref().map(|folder| format!("saved in {}", folder.display()));
            let saved = saved.unwrap_or("not saved, since there is no --ckpt".into());
            self.say(&format!("interrupted after step {}: {saved}", report.steps));
        }
        let text = match (self.json, report.interrupted) {
            (true, _) => serde_json::to_string(report).map_err(Error::external)?,
            (false, true) => return Ok(()),
            (false, false) => self.prose(report).map_err(Error::external)?,
        };
        writeln!(std::io::stdout(), "{text}")
            .map_err(|error| Error::invalid("writing the report", error))
    }

    fn prose(&self, report: &Report) -> Result<String, std::fmt::Error> {
        let (mut text, stats) = (String::new(), &report.stats);
        writeln!(
            text,
            "\nsteps            {} ({} skipped, {} restarts)",
            report.steps, report.skipped_steps, report.restarts
        )?;
        if report.regroups > 0 {
            writeln!(text, "regroups         {}", report.regroups)?;
        }
        if report.stopped_early {
            writeln!(text, "stopped early    since the validation loss no longer fell")?;
        }
        if let Some(step) = report.best_step {
            writeln!(text, "best step        {step}, whose weights the run ended with")?;
        }
        writeln!(text, "training loss    {}", decimals(report.loss))?;
        match report.val_loss {
            Some(loss) => writeln!(text, "validation loss  {loss:.4}")?,
            None => writeln!(
                text,
                "validation loss  none, since there is no --val-data or --val-share"
            )?,
        }
        if let Some(accuracy) = report.val_accuracy {
            writeln!(text, "test accuracy    {:.2}%", 100.0 * accuracy)?;
        }
        if let Some(rate) = report.tokens_per_s {
            let computing = 100.0 * stats.efficiency();
            writeln!(
                text,
                "speed            {} {}, {computing:.0}% of the time computing",
                HumanCount(rate as u64),
                self.unit()
            )?;
        }
        if stats.bytes_sent > 0 {
            let (sent, bandwidth) =
                (HumanBytes(stats.bytes_sent), HumanBytes(stats.bandwidth() as u64));
            writeln!(
                text,
                "rank 0 sent      {sent} in {} calls, at {bandwidth}/s",
                HumanCount(stats.calls)
            )?;
        }
        writeln!(text, "peak memory      {:.0} MiB in the largest rank", report.peak_rss_mb)?;
        write!(text, "weights hash     {}", report.weights_hash)?;
        if stats.steps > 0 {
            write!(text, "\n\nWhere rank 0's time went:\n{}", report.profile)?;
        }
        if let Some(sample) = &report.sample {
            write!(text, "\n\nA sample of what it writes:\n{}", printable(sample))?;
        }
        Ok(text)
    }
}

fn decimals(loss: Option<f64>) -> String {
    loss.map_or("none".into(), |loss| format!("{loss:.4}"))
}
