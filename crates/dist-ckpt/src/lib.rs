//! Checkpoints that a crash cannot lose and damage cannot slip through, and safetensors.
//!
//! ```
//! use dist_ckpt::ndarray::Array2;
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Debug, PartialEq, Serialize, Deserialize)]
//! struct Model {
//!     weight: Array2<f32>,
//!     bias: Option<Vec<f32>>,
//!     epoch: u32,
//! }
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.dkpt");
//! let model = Model { weight: Array2::eye(3), bias: Some(vec![0.5; 3]), epoch: 7 };
//! dist_ckpt::save(&path, &model)?;
//! assert_eq!(dist_ckpt::load::<Model>(&path)?, model);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | save or load a struct | [`save`], [`load`] |
//! | compress, follow the progress, save a [`State`](dist_core::State), or convert | [`SaveOptions`] |
//! | list what a file holds, read one tensor or a slice, or verify | [`Checkpoint`] |
//! | save every few steps, in the background or on many ranks, and resume | [`Directory`] |
//!
//! The feature `comm` adds `Directory::shared`, with which every rank of a group writes its own
//! shard. With the feature `s3`, every path may be `s3://bucket/key` on an S3-compatible store,
//! which the standard `AWS_…` variables describe. Without them the crate has no networking.

mod checkpoint;
mod directory;
mod element;
mod encoding;
mod error;
pub mod files;
mod format;
mod geometry;
mod identify;
mod label;
mod layout;
mod memory;
mod options;
mod safetensors;
mod save;
mod sink;
mod storage;
mod structs;
mod target;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use checkpoint::{Checkpoint, StoredTensor};
pub use directory::{Directory, Resumed};
pub use element::ElementType;
pub use encoding::{ByteOrder, Codec, Encoding};
pub use error::{Error, Result, Skipped};
pub use ndarray;
pub use options::{Progress, SaveOptions};

/// Saves anything that serde can, atomically and durably, with the default [`SaveOptions`].
///
/// Each `Vec`, slice and ndarray array (of any strides) of an [`Element`](dist_core::Element) type
/// is streamed to the file as a tensor, named by its path: `layers.0.weight`.
pub fn save(path: impl AsRef<Path>, value: &(impl serde::Serialize + ?Sized)) -> Result<()> {
    SaveOptions::new().save(path, value)
}

/// Loads a value from anything that [`Checkpoint::open`] takes, checking every checksum.
///
/// A file that [`save`] did not write, such as a model from Hugging Face, is read by its names: a
/// struct takes the part up to the next dot as its field, a `Vec` takes numbers from 0, and a map
/// takes every tensor by the whole rest of its name. Tensors that no field wants are not read.
pub fn load<T: serde::de::DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    Checkpoint::open(path)?.load()
}
