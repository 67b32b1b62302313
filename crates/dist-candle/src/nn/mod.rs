//! All of [`candle_nn`], with a backward pass for every operation that a transformer needs.
//!
//! candle's fused norms, `softmax_last_dim`, RoPE and `sdpa` have none. One line at the top of a
//! model's file replaces them, in paths such as `candle_nn::ops::softmax_last_dim` too:
//!
//! ```
//! use dist_candle::nn as candle_nn;
//!
//! use candle_core::{Device, Module, Tensor, Var};
//!
//! let x = Var::new(&[[1f32, 2.0, 3.0]], &Device::Cpu)?;
//! let norm = candle_nn::RmsNorm::new(Tensor::new(&[1f32, 1.0, 1.0], &Device::Cpu)?, 1e-5);
//! assert!(norm.forward(&x)?.sum_all()?.backward()?.get(&x).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! On the CPU each is one fused operation in f32, whose bits do not depend on the number of
//! threads. On another device, and in f64, each is composed of candle's differentiable operations.

mod dropout;
pub mod layer_norm;
pub mod linear;
pub mod loss;
pub mod ops;
pub mod rotary_emb;
mod sdpa;

pub use candle_nn::*;

pub use self::dropout::Dropout;
pub use self::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use self::linear::{Linear, linear, linear_b, linear_no_bias};
