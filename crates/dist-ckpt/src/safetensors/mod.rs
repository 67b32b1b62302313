//! Safetensors files and Hugging Face's index of several.
//!
//! The `safetensors` crate wants a whole file in memory or mapped, and its writer never syncs.
//! Here a file is one more kind of index over chunks, so it streams like any checkpoint.

mod read;
mod write;

use serde::{Deserialize, Serialize};

pub(crate) use read::{listed_files, read_file, read_index};
pub(crate) use write::{Export, is_named};

/// The limit of the reference library.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";
/// Metadata are strings. A value that is not is kept as JSON text, under its name with this prefix.
const JSON_PREFIX: &str = "distkit.json.";

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: String,
    shape: Box<[usize]>,
    data_offsets: [u64; 2],
}
