//! Reference layers and models with written-out backward passes, for `f32` and `f64`. There is no
//! autograd, and nothing here has access that a user's own [`Layer`](dist_core::Layer) lacks.
//!
//! ```
//! use dist_core::{BufferPool, Context, Layer, Mode, Stash, Tensor, ThreadPool};
//! use dist_nn::Linear;
//!
//! let buffers = BufferPool::default();
//! let threads = ThreadPool::new(1)?;
//! let context = Context::new(Mode::Evaluate, &buffers, &threads);
//! let input = Tensor::from_slice(&buffers, &[1, 2], &[1.0f32, 2.0])?;
//! let weight = [3.0f32, 4.0];
//! let bias = [0.5];
//! let layer = Linear::new("fc", 2, 1);
//! let output = layer.forward(&context, &[&weight, &bias], vec![input], &mut Stash::new())?;
//! assert_eq!(output[0].as_slice::<f32>()?, [11.5]);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! No result depends on the number of threads or on the width of the processor's vectors.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod arguments;
mod layers;
mod losses;
mod matmul;
mod models;

pub use layers::llama::{Rope, RopeScaling};
pub use layers::{
    CausalAttention, Conv2d, Dropout, Embedding, ErfGelu, Flatten, Gelu, LayerNorm, Linear, Lora,
    Pool2d, Relu, Residual, Sequential,
};
pub use losses::{CrossEntropy, MeanSquaredError, OwnLoss};
pub use matmul::matmul;
pub use models::{Activation, Decoder, Gpt, Llama, ModelOptions, cnn, mlp};
