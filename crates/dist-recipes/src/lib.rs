//! Whole runs: a model and its data, the training loop, checkpoints and the report. The model is
//! one of the reference models, or a language model from Hugging Face to fine-tune. A [`Generator`]
//! writes text with the result. `distkit train`, `sample`, `eval` and `data` are this crate with a
//! command line.
//!
//! ```
//! use std::sync::atomic::AtomicBool;
//!
//! use dist_recipes::{Config, Recipe};
//!
//! let mut config = Config::default();
//! config.data = "src".into();
//! config.steps = 2;
//! config.layers = Some(1);
//! config.width = Some(16);
//! let recipe = Recipe::load(config)?;
//! let reports = dist_comm::run_ranks(2, &Default::default(), |group| {
//!     recipe.run(&group, &AtomicBool::new(false), &mut |_progress| Ok(()))
//! })?;
//! assert_eq!(reports[0].weights_hash, reports[1].weights_hash);
//! # Ok::<(), dist_core::Error>(())
//! ```
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod accuracy;
mod checkpoints;
mod config;
mod data;
mod divergence;
mod fit;
mod inference;
mod language;
mod median;
mod memory;
mod outputs;
mod paths;
mod places;
mod recipe;
mod report;
mod run;
mod schedule;
mod settings;
mod state;
mod validations;

pub use config::{Config, Model, Synchronization};
pub use dist_data::{Conversation, DataSummary, Fields, LeftOut};
pub use divergence::Diverged;
pub use inference::{DataOptions, Evaluation, Generator, Preview, Sampling, ShownSample};
pub use recipe::Recipe;
pub use report::{Event, Progress, Report};
pub use settings::Settings;

/// The most that a thread pool takes.
const MAX_THREADS: usize = 1024;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}
