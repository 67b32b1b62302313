//! The `.dkpt` file, which `docs/checkpoint-format.md` specifies.
//!
//! A *part* is what is stored together of one tensor: all of it, or a piece. Its bytes are cut into
//! *chunks*, each compressed and checksummed alone. The *index* lists the parts and small values.

pub(crate) mod codec;
pub(crate) mod draft;
pub(crate) mod header;
pub(crate) mod index;
pub(crate) mod writer;

/// The largest raw chunk that the format allows.
pub(crate) const MAX_CHUNK_BYTES: usize = 4 << 20;
pub(crate) const MAX_INDEX_BYTES: u64 = 1 << 30;
