//! Pipeline parallelism for any [`Layer`](dist_core::Layer): schedules as data, their simulator
//! and their executor.
//!
//! ```
//! use dist_comm::{Options, run_ranks};
//! use dist_core::{BufferPool, Result, Tensor};
//! use dist_pipeline::{Pipeline, PipelineOptions, Schedule, ScheduleKind};
//!
//! // Two ranks as threads. Under a launcher, each process calls `Group::from_env` instead.
//! run_ranks(2, &Options::default(), |group| -> Result<()> {
//!     let schedule = Schedule::generate(ScheduleKind::OneFOneB, group.size(), 1, 3)?;
//!     let layers = dist_nn::mlp::<f32>(2, 2);
//!     let loss = dist_nn::CrossEntropy;
//!     let options = PipelineOptions::default();
//!     let mut pipeline = Pipeline::new(&group, schedule, layers, loss, &options)?;
//!
//!     let pool = BufferPool::default();
//!     let inputs = [Tensor::from_slice(&pool, &[4, 2], &[0.0f32, 0., 0., 1., 1., 0., 1., 1.])?];
//!     let labels = [Tensor::from_slice(&pool, &[4], &[0u32, 1, 1, 0])?];
//!     let before = pipeline.evaluate(&inputs, &labels)?;
//!     for step in 0..10 {
//!         pipeline.forward_backward(step, &inputs, &labels)?;
//!         pipeline.visit(|_, weights, gradient| {
//!             let pairs = weights.iter_mut().zip(gradient.unwrap_or_default());
//!             pairs.for_each(|(weight, gradient)| *weight -= 0.1 * gradient);
//!             Ok(())
//!         })?;
//!     }
//!     assert!(pipeline.evaluate(&inputs, &labels)?.sum < before.sum);
//!     Ok(())
//! })?;
//! # Result::<()>::Ok(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | get the gradients of a list of layers | [`Pipeline`] |
//! | pick a schedule, or write one | [`Schedule`] |
//! | see its bubble and memory beforehand | [`Schedule::simulate`] |
//! | run it on stages that keep their own weights | [`execute`], [`Stages`], [`balance`] |
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod balance;
mod drawing;
mod executor;
mod links;
mod pipeline;
mod schedule;
mod simulator;
mod tensors;

pub use balance::balance;
pub use dist_amp::Precision;
pub use executor::{Stages, Timings, execute};
#[cfg(fuzzing)]
pub use links::fuzzing;
pub use pipeline::{Pipeline, PipelineOptions};
pub use schedule::{Action, Pass, Schedule, ScheduleError, ScheduleKind, Span};
pub use simulator::Simulation;
