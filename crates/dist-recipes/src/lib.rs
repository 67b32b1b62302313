//! Whole runs of the reference models: data sets, the training loop, checkpoints and the report.
//! A GPT can start from a Hugging Face GPT-2 and be exported as one, and a [`Generator`] writes
//! text with it. `distkit train` and `distkit sample` are this crate with a command line.
//!
//! ```
//! use std::sync::atomic::AtomicBool;
//!
//! use dist_recipes::{Config, Recipe};
//!
//! let mut config = Config::default();
//! config.data = "src".into();
//! (config.steps, config.layers, config.width) = (2, Some(1), Some(16));
//! let recipe = Recipe::load(config)?;
//! let reports = dist_comm::run_ranks(2, &Default::default(), |group| {
//!     recipe.run(&group, &AtomicBool::new(false), &mut |_progress| Ok(()))
//! })?;
//! assert_eq!(reports[0].weights_hash, reports[1].weights_hash);
//! # Ok::<(), dist_core::Error>(())
//! ```
#![forbid(unsafe_code)]

mod accuracy;
mod checkpoints;
mod config;
mod data;
mod divergence;
mod encoding;
mod gpt2;
mod median;
mod memory;
mod outputs;
mod paths;
mod places;
mod recipe;
mod report;
mod run;
mod sample;
mod schedule;
mod settings;
mod shapes;
mod state;

pub use config::{Config, Model, Synchronization};
pub use data::{DataSummary, LeftOut};
pub use divergence::Diverged;
pub use recipe::Recipe;
pub use report::{Event, Progress, Report};
pub use sample::{Generator, Sampling};
pub use settings::Settings;

/// The most that a thread pool takes.
const MAX_THREADS: usize = 1024;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// An I/O error, with the path that it is about.
fn at_path(path: &std::path::Path) -> impl Fn(std::io::Error) -> dist_core::Error {
    move |error| dist_core::Error::invalid(path.display(), error)
}
