//! One pass over a file's bytes: whether it can be data, how large it is, and its hash.

use std::io::{self, Read};
use std::path::Path;

use crate::files::encoding::{Chunks, to_utf8, unify_line_ends};
use crate::files::exclusions::why_generated;
use crate::files::{self, Contents};
use crate::records::Format;

/// Packed files may together unpack to this many times their size. Prose unpacks to about 3.
const MAX_UNPACKING_RATIO: u64 = 100;
/// What they may unpack to on top of that, since a small file can be very repetitive.
pub(super) const UNPACKING_ALLOWANCE: u64 = 64 << 20;

pub(super) struct Scan {
    /// `None` for plain text.
    pub(super) format: Option<Format>,
    pub(super) is_packed: bool,
    pub(super) starts_like_json: bool,
    /// The size of the text once it is unpacked and decoded.
    pub(super) bytes: u64,
    /// The hash of that text.
    pub(super) hash: blake3::Hash,
}

/// Scans a file of `size` bytes, or says why it is no data. `room` is how many more bytes the packed
/// files so far may unpack to.
pub(super) fn scan(path: &Path, size: u64, room: &mut u64) -> io::Result<Result<Scan, String>> {
    let Contents { reader, is_packed } = files::open(path)?;
    let limit = match is_packed {
        true => room.saturating_add(size.saturating_mul(MAX_UNPACKING_RATIO)),
        false => u64::MAX,
    };
    let mut chunks = Chunks::new(to_utf8(reader).take(limit.saturating_add(1)));
    let start = chunks.next()?.unwrap_or_default();
    let mut counts = ByteCounts::default();
    counts.add(&start);

    // The start is judged first, so that a large binary file is not read to its end.
    let not_text = counts.why_not_text(&start);
    let is_parquet = start.starts_with(b"PAR1") && not_text.is_some();
    let format = if is_parquet { Some(Format::Parquet) } else { Format::by_name(path) };
    let is_text = format != Some(Format::Parquet);
    let mut reason = not_text.filter(|_| is_text).or(why_generated(&start).map(String::from));

    let mut hash = blake3::Hasher::new();
    let mut next = reason.is_none().then(|| start.clone());
    while let Some(mut chunk) = next {
        if is_text {
            unify_line_ends(&mut chunk);
        }
        hash.update(&chunk);
        next = chunks.next()?.inspect(|chunk| counts.add(chunk));
    }
    if is_packed {
        *room = limit.checked_sub(counts.all).ok_or_else(too_large)?;
    }
    if reason.is_none() && is_text {
        reason = counts.why_not_text(&start);
    }
    let starts_like_json = matches!(start.trim_ascii_start(), [b'{' | b'[', ..]);
    let bytes = hash.count();
    let scan = Scan { format, is_packed, starts_like_json, bytes, hash: hash.finalize() };
    Ok(reason.map_or(Ok(scan), Err))
}

/// What tells text from other bytes.
#[derive(Default)]
struct ByteCounts {
    all: u64,
    zeros: u64,
    /// Control characters that do not occur in text, zeros included.
    controls: u64,
    is_not_utf8: bool,
}

impl ByteCounts {
    fn add(&mut self, chunk: &[u8]) {
        self.all += chunk.len() as u64;
        for &byte in chunk {
            self.zeros += u64::from(byte == 0);
            // Bell, backspace, the blanks and escape do occur in text.
            self.controls += u64::from(matches!(byte, 0..=6 | 14..=26 | 28..=31));
        }
        // A file may end in the middle of a character.
        self.is_not_utf8 |= str::from_utf8(chunk).is_err_and(|error| error.error_len().is_some());
    }

    /// Why the bytes so far, which begin with `start`, are not text.
    fn why_not_text(&self, start: &[u8]) -> Option<String> {
        let Self { all, zeros, controls, is_not_utf8 } = *self;
        if !is_not_utf8 && zeros == 0 {
            return None;
        }
        let zeros_are_stray = controls <= all / 10 && (!is_not_utf8 || controls == zeros);
        // A tar file of texts has as few zeros as a damaged text, so archives go by their signature.
        if !infer::is_archive(start) && (zeros == 0 || zeros_are_stray) {
            return None;
        }
        Some(match infer::get(start) {
            Some(format) => format!("it is not text, but in the format {}", format.extension()),
            None => "it is binary, or UTF-16 with no byte-order mark".into(),
        })
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!(
        "packed files may unpack to {MAX_UNPACKING_RATIO} times their size plus {} MiB, and this \
         one goes past that; unpack it first",
        UNPACKING_ALLOWANCE >> 20
    ))
}
