//! The data sets: text as tokens, and IDX images.

mod corpus;
mod exclusions;
pub(crate) mod first_release;
mod idx;
mod images;
mod packed;
mod summary;
mod text;

pub(crate) use images::Images;
pub use summary::{DataSummary, LeftOut};
pub(crate) use text::Text;

/// What a run's identity calls the data that consists of these parts.
pub(crate) fn fingerprint(parts: &[&[u8]]) -> String {
    let mut hash = blake3::Hasher::new();
    for part in parts {
        hash.update(part);
    }
    format!("{} bytes with hash {:.16}", hash.count(), hash.finalize().to_hex())
}
