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
//! # Fused operations have no backward pass
//!
//! candle's `LayerNorm` and `RmsNorm` modules, `softmax_last_dim` and `rope` end the gradient
//! without a word. Use `layer_norm_slow`, `rms_norm_slow`, `softmax` and `rope_slow`. A step fails
//! with the name of any variable that got no gradient, which catches most such models, but not a
//! variable that some other path still reaches.
#![forbid(unsafe_code)]

mod boundary;
mod host;
mod loss;
mod model;
mod segment;
mod task;

pub use boundary::Boundary;
pub use dist_comm::{Group, Options, StopSignal};
pub use dist_core::Role;
pub use dist_train::{
    Batch, Batches, Compression, Config, DataParallel, Decay, LrSchedule, Mesh, Optimizer,
    ParameterGroup, Precision, Rule, Sampler, ScheduleKind, Segmented, StateSpec, Step, Update,
    UpdateRule,
};
pub use loss::MeanLoss;
pub use model::Model;
