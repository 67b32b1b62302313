//! dist-recipes through its public API.

mod gpt2;
mod images;
mod settings;
mod text;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use dist_core::Result;
use dist_recipes::{Config, Recipe, Report};

fn small_gpt(data: &Path) -> Config {
    let mut config = Config::default();
    (config.data, config.steps, config.batch) = (data.into(), 2, 4);
    (config.layers, config.width, config.context) = (Some(1), Some(16), Some(8));
    config
}

fn run(config: Config, ranks: usize) -> Result<Report> {
    let recipe = Recipe::load(config)?;
    let run = |group| recipe.run(&group, &AtomicBool::new(false), &mut |_| Ok(()));
    Ok(dist_comm::run_ranks(ranks, &Default::default(), run)?.swap_remove(0))
}

#[track_caller]
fn assert_fails<R>(result: Result<R>, expected: &str) {
    let error = result.err().expect("it should have failed").to_string();
    assert!(error.contains(expected) && !error.contains('\n'), "{error}");
}
