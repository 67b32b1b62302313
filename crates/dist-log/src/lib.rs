//! The files that a training run writes beside its real work: a [`Log`] with one line of JSON for
//! each step, and a [`TraceFile`]. Open them on one rank. With the feature `tensorboard`,
//! `TensorBoard` writes curves too.
//!
//! ```
//! use dist_log::{Log, Position};
//! use serde::Serialize;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("log.jsonl");
//!
//! #[derive(Serialize)]
//! struct Line {
//!     loss: f64,
//! }
//!
//! let mut log = Log::open(&path, None)?;
//! log.append(1, &Line { loss: 2.5 });
//! log.append(2, &Line { loss: 2.0 });
//! drop(log);
//!
//! // The run was killed, and goes on from a checkpoint of step 1.
//! let mut log = Log::open(&path, Some(Position::after(1)))?;
//! if let Some(warning) = log.append(2, &Line { loss: 1.5 }) {
//!     eprintln!("warning: {warning}");
//! }
//! let text = std::fs::read_to_string(&path)?;
//! assert_eq!(text, "{\"step\":1,\"loss\":2.5}\n{\"step\":2,\"loss\":1.5}\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! None replaces a file that holds something else, and once one is open, no failure to write it
//! is an error: a full disk or a closed pipe must not cost a run its weights.
#![forbid(unsafe_code)]

mod log;
mod side_file;
pub mod streams;
mod succession;
#[cfg(feature = "tensorboard")]
mod tensorboard;
mod trace;

pub use log::{Log, Position};
pub use side_file::check_writable;
#[cfg(feature = "tensorboard")]
pub use tensorboard::TensorBoard;
pub use trace::TraceFile;
