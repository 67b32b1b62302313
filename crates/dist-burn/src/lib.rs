//! Trains a [burn] model across processes, to the same bits on any number of them.
//!
//! Keep the module, and wrap it in a [`Model`]. A [`DataParallel`] then takes the place of the
//! optimizer:
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::prelude::{Device, Tensor};
//! use dist_burn::{Config, DataParallel, Group, Mesh, Model, Options};
//!
//! let device = Device::flex().autodiff();
//! let line = LinearConfig::new(1, 1).init(&device);
//!
//! // One rank here, and as many as `distkit run -n N` starts.
//! let group = Group::from_env(&Options::default())?;
//! let mut config = Config::default();
//! config.lr = 0.05;
//! let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Model::new(line)?)?;
//! for _ in 0..400 {
//!     trainer.step(&[0, 1, 2, 3, 4, 5, 6, 7], |line, micro| {
//!         let x = Vec::from_iter(micro.samples.iter().map(|&sample| sample as f32 / 4.0));
//!         let x: Tensor<2> = Tensor::<1>::from_data(&x[..], &device).unsqueeze_dim(1);
//!         line.backward(micro, (line.forward(x.clone()) - x * 2.0).square().mean())
//!     })?;
//! }
//! let slope: f32 = trainer.model().weight.val().into_scalar();
//! assert!((slope - 2.0).abs() < 0.1);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! [`Config`] has the optimizer, clipping, loss scaling, compression and ZeRO, and dist-ckpt's
//! `Directory` saves and resumes a trainer. For pipeline stages and overlap, cut the model with
//! [`Model::segment`] and train it as a [`Segmented`], under which a rank holds only its own part.
//!
//! On a GPU, the gradient's sums and the optimizer's state stay there. The feature `wgpu` adds
//! `gpu`, which gives each rank its own.
//!
//! The device is seeded before each forward pass, from [`Config::seed`], the step and the
//! micro-batch. So dropout too is the same on any number of processes, and after a resume.
#![forbid(unsafe_code)]

mod array;
mod boundary;
mod buffers;
mod device;
mod host;
mod lending;
mod loss;
mod model;
mod segment;
mod table;
mod task;
mod weights;

pub use boundary::Boundary;
#[cfg(feature = "wgpu")]
pub use device::gpu;
pub use dist_comm::{Group, Options, StopSignal};
pub use dist_core::Role;
pub use dist_train::{
    Batch, Batches, Compression, Config, DataParallel, Decay, Keeper, LrSchedule, Mesh, Optimizer,
    Pair, ParameterGroup, Precision, Rule, Sampler, ScheduleKind, Segmented, StateSpec, Step,
    Update, UpdateRule, run_elastic,
};
pub use loss::MeanLoss;
pub use model::Model;
