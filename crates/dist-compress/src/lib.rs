//! Gradient compressors with validated wire forms, and error feedback.
//!
//! ```
//! use dist_compress::{PayloadCodec, Compression};
//!
//! let codec = PayloadCodec::<f32>::new("topk:0.5".parse::<Compression>()?);
//! let mut payload = Vec::new();
//! codec.compress(&[2, 2], &[0.1, -9.0, 4.0, 0.2], 0, &mut payload)?;
//!
//! let restored = codec.decompress(&payload, 1 << 20)?;
//! assert_eq!(restored.shape(), [2, 2]);
//! assert_eq!(restored.as_slice::<f32>()?, [0.0, -9.0, 4.0, 0.0]);
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! | item | its job |
//! |---|---|
//! | [`Compression`] | the built-in methods |
//! | [`Compressor`] | the trait that they implement, and that yours can |
//! | [`PayloadCodec`] | puts a compressor's bytes in a checked payload, with the type and shape |
//! | [`ErrorFeedback`] | adds what a step failed to send to the next |
//! | `CompressedSum` (feature `comm`) | sums gradients across ranks, sending only compressed bytes |

#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

const _: () = assert!(cfg!(target_endian = "little"), "payloads hold little-endian values");

mod codec;
mod compression;
mod compressor;
mod feedback;
mod methods;
mod residuals;
#[cfg(feature = "comm")]
mod sum;
mod wire;

pub use codec::PayloadCodec;
pub use compression::{Compression, Keep};
pub use compressor::{Call, Compressor, Exchange};
pub use feedback::ErrorFeedback;
pub use methods::quantize::Rounding;
pub use methods::random_k::Estimate;
#[cfg(feature = "comm")]
pub use sum::{CompressedSum, SumConfig};
