//! Loss scaling and 16-bit training over f32 master weights.
//!
//! ```
//! use dist_amp::{LossScaler, Precision, WorkingCopy};
//!
//! let mut master = vec![1.0f32, 2.0];
//! let mut working = WorkingCopy::new(Precision::F16, &master)?;
//! let mut scaler = LossScaler::default();
//!
//! // A backward pass on `working.weights(&master)`, seeded with the scale, gives:
//! let mut gradient = [0.5 * scaler.scale(), -0.25 * scaler.scale()];
//!
//! let finite = scaler.unscale(&mut gradient);
//! if scaler.update(finite)? {
//!     master.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= slope);
//!     working.refresh(&master)?;
//! }
//! assert_eq!(master, [0.5, 2.25]);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! [`MixedLayer`] runs any [`Layer`](dist_core::Layer) with its weights, activations and activation
//! gradients held in 16 bits. The feature `comm` adds `all_finite`, by which ranks agree on a skip.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[cfg(feature = "comm")]
mod agreement;
mod layer;
mod precision;
mod scaler;
mod weights;

#[cfg(feature = "comm")]
pub use agreement::all_finite;
pub use dist_core::Weights;
pub use layer::MixedLayer;
pub use precision::Precision;
pub use scaler::{LossScaler, ScalerConfig};
pub use weights::WorkingCopy;
