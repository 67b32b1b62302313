//! The tokens of a corpus, in one file that is read in place.
//!
//! | part | holds |
//! |---|---|
//! | tokens | each in 1 or 4 bytes. In an example, the top bit says whether the token has a loss |
//! | index | for each example: its first token, its number of tokens, and how many have a loss |
//! | footer | a [`Footer`] as JSON |
//! | seal | the footer's size in 4 bytes, and a hash of everything before it |
//!
//! Numbers are little-endian. The file is read with `pread`, since mapped pages would count as the
//! process's memory, and a file that shrank would kill it.

pub(crate) mod cache;
mod writer;

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

pub(crate) use self::writer::Writer;
use crate::Sample;
use crate::remarks::Remarks;

const LOSS_BIT: u32 = 1 << 31;
const INDEX_ENTRY_BYTES: usize = 16;
const SEAL_BYTES: u64 = 4 + blake3::OUT_LEN as u64;
const MAX_FOOTER_BYTES: u64 = 64 << 10;
/// How much is read at once when the whole file is.
const READ_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footer {
    /// A hash of all that the tokens were made from.
    pub(crate) key: String,
    /// Whether a token takes 1 byte, and not 4.
    pub(crate) has_byte_tokens: bool,
    pub(crate) tokens: usize,
    pub(crate) examples: usize,
    pub(crate) largest_token: u32,
    pub(crate) records: usize,
    pub(crate) remarks: Remarks,
}

/// Where an example is.
pub(crate) struct IndexEntry {
    pub(crate) tokens: Range<usize>,
    pub(crate) tokens_with_loss: usize,
}

#[derive(Debug)]
pub(crate) struct Store {
    file: File,
    pub(crate) footer: Footer,
    /// The [`fingerprint`] of the tokens and the index.
    pub(crate) fingerprint: String,
}

/// Returns a fingerprint of `parts` joined end to end, such as `12 bytes with hash …`. A run stores
/// it in its checkpoints, to tell whether it resumes on the same data.
pub fn fingerprint(parts: &[&[u8]]) -> String {
    let mut hash = blake3::Hasher::new();
    for part in parts {
        hash.update(part);
    }
    fingerprint_of(&hash)
}

/// Checkpoints hold this text, so it must never change.
fn fingerprint_of(hash: &blake3::Hasher) -> String {
    format!("{} bytes with hash {:.16}", hash.count(), hash.finalize().to_hex())
}

/// The footer and the seal, for tokens and an index with this hash.
pub(crate) fn ending(body: &blake3::Hasher, footer: &[u8]) -> Vec<u8> {
    let size = (footer.len() as u32).to_le_bytes();
    let hash = body.clone().update(footer).update(&size).finalize();
    [footer, &size, hash.as_bytes()].concat()
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the cached tokens are damaged")
}

fn read_at(file: &File, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    file.read_exact_at(&mut buffer, bytes.start).map(|()| buffer)
}

impl Footer {
    fn token_bytes(&self) -> usize {
        if self.has_byte_tokens { 1 } else { 4 }
    }

    /// The size of the tokens and the index together.
    fn body_bytes(&self) -> Option<u64> {
        let tokens = self.tokens.checked_mul(self.token_bytes())?;
        Some(tokens.checked_add(self.examples.checked_mul(INDEX_ENTRY_BYTES)?)? as u64)
    }
}

impl Store {
    /// Takes `file` if it was made with this `key` and every byte of it is as it was written.
    pub(crate) fn open(file: File, key: &str) -> io::Result<Self> {
        let end = file.metadata()?.len();
        let seal_at = end.checked_sub(SEAL_BYTES).ok_or_else(damaged)?;
        let mut size = [0; 4];
        file.read_exact_at(&mut size, seal_at)?;
        let size = Some(u32::from_le_bytes(size).into()).filter(|&size| size <= MAX_FOOTER_BYTES);
        let footer_at = size.and_then(|size| seal_at.checked_sub(size)).ok_or_else(damaged)?;
        let json = read_at(&file, footer_at..seal_at)?;
        let footer: Footer = serde_json::from_slice(&json)?;
        if footer.key != key || footer.body_bytes() != Some(footer_at) {
            return Err(damaged());
        }
        let mut hash = blake3::Hasher::new();
        for start in (0..footer_at).step_by(READ_BYTES as usize) {
            hash.write_all(&read_at(&file, start..footer_at.min(start + READ_BYTES))?)?;
        }
        if read_at(&file, footer_at..end)? != ending(&hash, &json) {
            return Err(damaged());
        }
        Ok(Self { file, footer, fingerprint: fingerprint_of(&hash) })
    }

    /// These tokens of the stream. Those of examples still have their [`LOSS_BIT`].
    pub(crate) fn tokens(&self, range: Range<usize>) -> io::Result<Vec<u32>> {
        if range.start > range.end || range.end > self.footer.tokens {
            return Err(damaged());
        }
        let at = |token| (token * self.footer.token_bytes()) as u64;
        let bytes = read_at(&self.file, at(range.start)..at(range.end))?;
        Ok(match self.footer.has_byte_tokens {
            true => bytes.into_iter().map(u32::from).collect(),
            false => bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
        })
    }

    /// The index entries of these examples.
    pub(crate) fn index(&self, examples: Range<usize>) -> io::Result<Vec<IndexEntry>> {
        let start = self.footer.tokens * self.footer.token_bytes();
        let at = |example| (start + example * INDEX_ENTRY_BYTES) as u64;
        let bytes = read_at(&self.file, at(examples.start)..at(examples.end))?;
        let parse = |entry: &[u8; INDEX_ENTRY_BYTES]| {
            let entry = u128::from_le_bytes(*entry);
            let start = entry as u64 as usize;
            let len = (entry >> 64) as u32 as usize;
            let end = start.checked_add(len).filter(|&end| end <= self.footer.tokens && len > 1);
            let tokens = start..end.ok_or_else(damaged)?;
            Ok(IndexEntry { tokens, tokens_with_loss: (entry >> 96) as usize })
        };
        bytes.as_chunks().0.iter().map(parse).collect()
    }

    /// An example, cut to at most `most` tokens and then to its last token with a loss.
    pub(crate) fn example(&self, entry: &IndexEntry, most: usize) -> io::Result<Sample> {
        let start = entry.tokens.start;
        let stored = self.tokens(start..start + entry.tokens.len().min(most))?;
        let (tokens, has_loss) =
            stored.iter().map(|it| (it & !LOSS_BIT, it & LOSS_BIT != 0)).unzip();
        let mut sample = Sample { tokens, has_loss };
        sample.trim();
        Ok(sample)
    }
}
