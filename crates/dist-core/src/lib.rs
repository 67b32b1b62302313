//! What the distkit crates share: element types, tensors, pools, kernels, random numbers, a
//! profiler, and the traits through which a model meets the rest.
//!
//! ```
//! use dist_core::{BufferPool, RandomKey, Tensor, kernels};
//!
//! let pool = BufferPool::new(1 << 20);
//! let mut tensor = Tensor::zeros::<f32>(&pool, &[2, 3])?;
//! let key = RandomKey::new(7).named("weights");
//! for (index, value) in tensor.as_slice_mut::<f32>()?.iter_mut().enumerate() {
//!     *value = key.normal(index as u64) as f32;
//! }
//! assert!(kernels::sum_squares(tensor.as_slice::<f32>()?) > 0.0);
//! assert_eq!(tensor.view::<f32>()?.shape(), [2, 3]);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! | trait | implement it for |
//! |---|---|
//! | [`Layer`], [`Loss`] | a model that lets the trainer place its weights and gradients |
//! | [`Parameters`] | a model that keeps its own storage and runs its own backward pass |
//! | those of [`device`] | a framework whose tensors should stay on its GPU |
//! | [`State`] | anything that a checkpoint should hold |

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod buffer;
pub mod device;
mod element;
mod error;
mod health;
pub mod kernels;
mod layer;
mod loss;
pub mod math;
mod parameter;
pub mod paths;
mod prefetch;
mod profiler;
mod random;
mod sampler;
mod simd;
mod stash;
pub mod state;
mod tensor;
mod threads;
mod tree;
mod weights;

pub use buffer::{Buffer, BufferPool, BufferPoolStats};
pub use element::{DType, Element, Float, Number, Real};
pub use error::{BoxError, Error, Result};
pub use half::{bf16, f16};
pub use health::Health;
pub use layer::{Context, Layer, Mode, NarrowLayer};
pub use loss::{Loss, LossSum};
pub use ndarray;
pub use parameter::{
    BufferVisitor, Init, Parameter, ParameterSpec, Parameters, Releasable, Role, Split, Visitor,
};
pub use profiler::{Profiler, Scope, ScopeTotal, Summary, Trace};
pub use random::RandomKey;
pub use sampler::Sampler;
pub use stash::Stash;
pub use state::State;
pub use tensor::{Tensor, element_count};
pub use threads::{ThreadPool, ThreadPoolStats};
pub use tree::{Subtree, TreeSum};
pub use weights::Weights;
