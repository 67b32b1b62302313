//! `distkit train`: starts the ranks if nobody has, and runs a recipe on each.

mod advice;
mod args;
mod display;
mod reporter;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use dist_comm::launch::{Job, Output};
use dist_comm::{Backend, Environment, Group, Options, StopSignal, run_ranks};
use dist_recipes::{Config, Diverged, Recipe, Report, Settings};

pub(crate) use self::args::Args;
use self::reporter::Reporter;
use crate::Usage;

/// How long interrupted ranks get to finish their step and save.
const GRACE: Duration = Duration::from_secs(120);

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    let environment = Environment::detect()?;
    let launched = environment.launcher().map(|_| environment.size());
    let (config, ranks) = configure(args, launched).map_err(|error| Usage(error.to_string()))?;
    let recipe = match environment.rank() {
        0 => Recipe::load_with_progress(config, &mut crate::progress::tokenizing())?,
        _ => Recipe::load(config)?,
    };
    // Again, now that the model is at hand and every default is chosen.
    let config = recipe.config().clone();
    config.validate(ranks).map_err(|error| Usage(error.to_string()))?;
    let on_threads = launched.is_none() && config.backend == Backend::Memory;
    if launched.is_none() {
        // Found here, a mistake is reported once and not by every rank.
        recipe.check_memory(ranks, ranks)?;
        recipe.check_outputs()?;
        if config.max_restarts > 0 || (ranks > 1 && !on_threads) {
            drop(recipe);
            let mut job = Job::this_program(ranks)?
                .with_output(Output::Inherited)
                .with_max_restarts(config.max_restarts)
                .with_grace(GRACE);
            let heartbeat = config.options()?.heartbeat;
            // At its default, the launcher and the ranks all go by `DISTKIT_HEARTBEAT`.
            if heartbeat != Options::default().heartbeat {
                job = job.with_heartbeat(heartbeat);
            }
            return Ok(crate::run::run_to_exit_code(&job));
        }
    }

    let stop = StopSignal::catch()?;
    let mut reporter = Reporter::new(&recipe, args.json);
    let outcome = match on_threads {
        true => on_one_thread_each(&recipe, ranks, &stop, args.json),
        false => {
            let report = recipe.run_elastic(stop.flag(), &mut |group, it| reporter.show(group, it));
            report.and_then(|report| reporter.finish(&report).map(|()| report))
        }
    };
    match outcome {
        Ok(report) if report.interrupted => Ok(stop.exit_code()),
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(error) => match Diverged::of(&error) {
            // Every rank has this error, and one says it.
            Some(_) if !(on_threads || reporter.is_rank_0()) => Ok(ExitCode::FAILURE),
            Some(diverged) => Err(anyhow::anyhow!(advice::after(diverged, &config))),
            None => Err(error.into()),
        },
    }
}

fn on_one_thread_each(
    recipe: &Recipe,
    ranks: usize,
    stop: &StopSignal,
    json: bool,
) -> dist_core::Result<Report> {
    let train = |group: Group| -> dist_core::Result<Report> {
        let mut reporter = Reporter::new(recipe, json);
        let report = recipe.run(&group, stop.flag(), &mut |event| reporter.show(&group, event))?;
        reporter.finish(&report).map(|()| report)
    };
    run_ranks(ranks, &recipe.config().options()?, train).map(|mut all| all.swap_remove(0))
}

/// The checked configuration, and the number of ranks. `launched` is that of a launcher.
fn configure(args: &Args, launched: Option<usize>) -> Result<(Config, usize)> {
    let mut settings = Settings::default();
    if args.json {
        // For a large model the sample takes longer than a short run, and scripts seldom read it.
        settings = settings.with(&serde_json::json!({"sample-tokens": 0}))?;
    }
    if let Some(path) = &args.config {
        settings = settings.with_file(path)?;
    }
    let config = settings.with(args)?.into_config()?;
    let ranks = launched.or(config.ranks).unwrap_or(1);
    if let Some(asked) = config.ranks.filter(|&asked| asked != ranks) {
        anyhow::bail!("ranks: {asked} were asked for, but the launcher started {ranks}");
    }
    if config.backend == Backend::Memory && config.max_restarts > 0 {
        anyhow::bail!(
            "max-restarts: the ranks of the memory back end are threads, and cannot be restarted"
        );
    }
    config.backend.check_built_in()?;
    config.validate(ranks)?;
    Ok((config, ranks))
}
