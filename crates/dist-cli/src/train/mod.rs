//! `distkit train`: starts the ranks if nobody has, and runs a recipe on each.

mod args;
mod display;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use dist_comm::launch::{Job, Output};
use dist_comm::{Backend, Environment, Group, run_ranks};
use dist_recipes::{Config, Recipe, Report, Settings};
use signal_hook::consts::{SIGINT, SIGTERM};

pub(crate) use self::args::Args;
use self::display::Display;
use crate::Usage;

/// How long interrupted ranks get to finish their step and save.
const GRACE: Duration = Duration::from_secs(120);

pub(crate) fn main(args: &Args) -> Result<ExitCode> {
    let environment = Environment::detect()?;
    let launched = environment.launcher().map(|_| environment.size());
    let (config, ranks) = configure(args, launched).map_err(|error| Usage(error.to_string()))?;
    let recipe = Recipe::load(config.clone())?;
    let on_threads = launched.is_none() && config.backend == Backend::Memory;
    if launched.is_none() {
        // Found here, a mistake is reported once and not by every rank.
        recipe.check_memory(ranks, ranks)?;
        recipe.check_outputs()?;
        if config.max_restarts > 0 || (ranks > 1 && !on_threads) {
            drop(recipe);
            let job = Job::this_program(ranks)?
                .with_output(Output::Inherited)
                .with_heartbeat(config.options()?.heartbeat);
            return Ok(crate::run::run_to_exit_code(
                &job.with_max_restarts(config.max_restarts).with_grace(GRACE),
            ));
        }
    }

    let (stop, signal) =
        (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(SIGTERM as usize)));
    for number in [SIGINT, SIGTERM] {
        if launched.is_none() {
            // A second signal ends the process at once. Under a launcher, that is its job.
            signal_hook::flag::register_conditional_default(number, stop.clone())?;
        }
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
        signal_hook::flag::register(number, stop.clone())?;
    }
    let train = |group: Group| -> dist_core::Result<Report> {
        let mut display = (group.rank() == 0).then(|| Display::new(&config, &group, args.json));
        let report = recipe.run(&group, &stop, &mut |event| {
            display.iter_mut().for_each(|display| display.show(event));
            Ok(())
        })?;
        display.map_or(Ok(()), |display| display.finish(&report))?;
        Ok(report)
    };
    let report = match on_threads {
        true => run_ranks(ranks, &config.options()?, train)?.swap_remove(0),
        false => train(Group::from_env(&config.options()?)?)?,
    };
    Ok(if report.interrupted {
        ExitCode::from(128 + signal.load(Relaxed) as u8)
    } else {
        ExitCode::SUCCESS
    })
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
