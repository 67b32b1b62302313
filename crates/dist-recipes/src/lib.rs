//! Whole runs of the reference models: data sets, the training loop, checkpoints and the report.
//! `distkit train` is this crate with a command line.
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

mod checkpoints;
mod config;
mod data;
mod judges;
mod memory;
mod recipe;
mod report;
mod run;
mod settings;

pub use config::{Config, Model, Synchronization};
pub use recipe::Recipe;
pub use report::{Event, Progress, Report};
pub use settings::Settings;

/// An I/O error, with the path that it is about.
fn at_path(path: &std::path::Path) -> impl Fn(std::io::Error) -> dist_core::Error {
    move |error| dist_core::Error::invalid(path.display(), error)
}
