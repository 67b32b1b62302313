//! Trains a [candle](candle_core) model across processes, to the same bits on any number of them.
//!
//! Keep the model, and wrap its `VarMap` in a [`Model`]. A [`DataParallel`] then takes the place of
//! the optimizer:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap, linear, loss::mse};
//! use dist_candle::{Config, DataParallel, Group, Mesh, Model, Options};
//!
//! let vars = VarMap::new();
//! let line = linear(1, 1, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//!
//! // One rank here, and as many as `distkit run -n N` starts.
//! let group = Group::from_env(&Options::default())?;
//! let mut config = Config::default();
//! config.lr = 0.05;
//! let mut trainer = DataParallel::new(Mesh::new(&group, &config)?, Model::new(&vars)?)?;
//! for _ in 0..400 {
//!     trainer.step(&[0, 1, 2, 3, 4, 5, 6, 7], |model, micro| {
//!         let x = micro.samples.iter().map(|&sample| sample as f32 / 4.0);
//!         let x = Tensor::from_iter(x, &Device::Cpu)?.unsqueeze(1)?;
//!         model.backward(micro, mse(&line.forward(&x)?, &(x * 2.0)?)?)
//!     })?;
//! }
//! assert!((line.weight().sum_all()?.to_scalar::<f32>()? - 2.0).abs() < 0.1);
//! # Ok::<(), dist_core::BoxError>(())
//! ```
//!
//! [`Config`] has the optimizer, clipping, loss scaling, compression and ZeRO, and dist-ckpt's
//! `Directory` saves and resumes a trainer. For pipeline stages and overlap, cut the model with
//! [`Model::segment`] and train it as a [`Segmented`].
//!
//! | for | take |
//! |---|---|
//! | norms, softmax, RoPE and attention that have a backward pass, and dropout that repeats | [`nn`] |
//! | variables from a pretrained model, or from a seed | [`pretrained_variables`], [`seeded_variables`] |
//! | this rank's GPU, on which the optimizer's state then stays | [`device()`], and the feature `cuda` |
//! | a model that no rank can hold whole | [`Segments`] |
//! | adapters on a frozen model | [`Lora`] |
//! | in-batch negatives across ranks | [`WholeBatchLoss`] |
//!
//! # The gradient check
//!
//! candle's fused operations end the gradient without a word. So the first step moves the weights a
//! little, runs its first micro-batch again, and fails if the loss does not change as the gradient
//! says. The error tells where the gradient is cut, and by what. No bit of the run depends on this.
//!
//! Write [`stop_gradient`] for a `detach` that is meant. A closure that counts or records something
//! can skip that when `micro.is_trial()`, and [`Model::without_gradient_check`] turns the check
//! off.
#![forbid(unsafe_code)]

mod boundary;
mod builders;
mod check;
mod contrastive;
mod device;
mod host;
mod kernels;
mod lora;
mod loss;
mod model;
pub mod nn;
mod pass;
mod segment;
mod segments;
mod statistics;
mod task;
mod variable;

pub use boundary::Boundary;
pub use builders::{pretrained_variables, seeded_variables, seeded_weights};
pub use contrastive::WholeBatchLoss;
pub use device::device;
pub use dist_comm::{Backend, Group, Options, StopSignal};
pub use dist_core::Role;
pub use dist_train::{
    Batch, Batches, Compression, Config, DataParallel, Decay, Keeper, LrSchedule, Mesh, Optimizer,
    Pair, ParameterGroup, Precision, Rule, Sampler, ScheduleKind, Segmented, StateSpec, Step,
    Update, UpdateRule, run_elastic,
};
pub use lora::Lora;
pub use loss::MeanLoss;
pub use model::Model;
pub use pass::stop_gradient;
pub use segments::Segments;
