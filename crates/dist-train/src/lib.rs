//! Trains one model across ranks, and ends with the same weights, bit for bit, on any layout.
//!
//! A [`Trainer`] runs a model given as a sequence of [`Layer`](dist_core::Layer)s, with any of the
//! strategies in [`Config`]. [`DataParallel`] serves a model that keeps its own weights and runs
//! its own backward pass, and [`Segmented`] such a model once it is cut into segments. All three
//! are fronts of one [`engine`].
//!
//! ```
//! use dist_comm::{Options, run_ranks};
//! use dist_core::{BufferPool, Layer, Result, Tensor};
//! use dist_nn::{Linear, MeanSquaredError};
//! use dist_train::{Config, Dataset, Mesh, Sampler, Trainer};
//!
//! /// Points on the line y = 2x.
//! struct Line;
//!
//! fn column(samples: &[usize], slope: f32, pool: &BufferPool) -> Result<Vec<Tensor>> {
//!     let values: Vec<f32> = samples.iter().map(|&sample| slope * sample as f32 / 50.0).collect();
//!     Ok(vec![Tensor::from_slice(pool, &[samples.len(), 1], &values)?])
//! }
//!
//! impl Dataset for Line {
//!     fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
//!         column(samples, 1.0, pool)
//!     }
//!     fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
//!         column(samples, 2.0, pool)
//!     }
//! }
//!
//! let train = |group| -> Result<Option<f64>> {
//!     let mut config = Config::default();
//!     config.lr = 0.1;
//!     let layers: Vec<Box<dyn Layer>> = vec![Box::new(Linear::new("line", 1, 1))];
//!     let mut trainer = Trainer::new(Mesh::new(&group, &config)?, layers)?;
//!     let sampler = Sampler::new(50, 16, config.seed)?;
//!     for step in 0..100 {
//!         trainer.step(&Line, &sampler.batch(step), &MeanSquaredError)?;
//!     }
//!     Ok(trainer.evaluate(&Line, &[10, 40], &MeanSquaredError)?.mean())
//! };
//! let alone = run_ranks(1, &Options::default(), train)?[0];
//! assert!(alone < Some(0.01));
//! assert_eq!(run_ranks(3, &Options::default(), train)?, [alone; 3]);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! Every rank makes the same calls with the same global batch. An error on one rank ends the job
//! on all of them. Within [`run_elastic`], the loss of a rank or a host does not.
//!
//! The features `pipeline` and `compress` add their options to [`Config`]. The types of all its
//! fields are exported here.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod agreement;
mod assignment;
mod background;
mod block;
mod config;
mod data;
mod device;
mod elastic;
pub mod engine;
mod exact;
mod fronts;
mod gradients;
mod layout;
mod mesh;
mod optimizer;
mod rules;
mod stats;
mod storage;
mod totals;
mod warning;
mod weights;

pub use config::{Config, Decay, LrSchedule, Optimizer, ParameterGroup};
pub use data::{Batch, Batches, Dataset};
pub use dist_amp::{Precision, ScalerConfig};
#[cfg(feature = "compress")]
pub use dist_compress::{Compression, SumConfig};
pub use dist_core::Sampler;
#[cfg(feature = "pipeline")]
pub use dist_pipeline::ScheduleKind;
pub use elastic::{Keeper, Pair, run_elastic};
pub use engine::Step;
pub use fronts::{
    Backward, DataParallel, DeviceBackward, DeviceSegment, GradientSink, MicroBatch, Segment,
    Segmented, Task, Trainer, WeightCopy,
};
pub use mesh::Mesh;
pub use rules::{AdamW, Muon, Rule, Sgd, StateSpec, Update, UpdateRule};
pub use stats::Stats;
