use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::header::{HEADER_BYTES, Header};
use super::{MAX_CHUNK_BYTES, MAX_INDEX_BYTES, draft};
use crate::geometry::{self, Region};
use crate::label::Label;
use crate::storage::OpenFile;
use crate::{ByteOrder, Codec, Error, Result};

/// A chunk's offset in its file, its stored length, and the CRC-32 of those bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Chunk(pub(crate) u64, pub(crate) u32, pub(crate) u32);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) tensor: Label,
    /// The position among the index's shards of the file with the chunks. `None` is this file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) shard: Option<u32>,
    pub(crate) codec: Codec,
    pub(crate) order: ByteOrder,
    pub(crate) chunk_bytes: u32,
    pub(crate) chunks: Vec<Chunk>,
}

impl Part {
    /// The size of a chunk when it is not compressed.
    pub(crate) fn raw_bytes(&self, chunk: usize) -> usize {
        let full = self.chunk_bytes as usize;
        full.min(self.tensor.bytes() - chunk * full)
    }

    fn check(&self, chunks_end: u64) -> Result<(), String> {
        self.tensor.check()?;
        let (bytes, full) = (self.tensor.bytes(), self.chunk_bytes as usize);
        if !(1..=MAX_CHUNK_BYTES).contains(&full) || !full.is_multiple_of(8) {
            return Err(format!("{full} is not a valid chunk size"));
        }
        if self.chunks.len() != bytes.div_ceil(full) {
            return Err(format!("{} chunks cannot hold {bytes} bytes", self.chunks.len()));
        }
        for (number, &Chunk(offset, len, _)) in self.chunks.iter().enumerate() {
            let raw = self.raw_bytes(number);
            let least = if self.codec == Codec::None { raw } else { 1 };
            if !(least..=raw).contains(&(len as usize)) {
                return Err(format!("chunk {number} stores {raw} bytes in {len}"));
            }
            if offset < HEADER_BYTES || offset.saturating_add(len.into()) > chunks_end {
                return Err(format!("chunk {number} lies outside its file"));
            }
        }
        Ok(())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) file: String,
    pub(crate) bytes: u64,
    /// The save that wrote it, if that is an earlier one than the manifest's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) save_id: Option<u64>,
}

/// Refuses a name, taken from a file, that could lead out of that file's folder.
pub(crate) fn check_file_name(name: &str, named_in: &Path) -> Result<()> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '\\', '\0']) {
        let reason = format_args!("it names {name:?}, which is not a file in its own folder");
        return Err(Error::damaged(named_in, reason));
    }
    Ok(())
}

/// One line of an index.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Record<'a> {
    Shard(Shard),
    Part(Part),
    /// The text goes on in any later lines of the same name.
    Value {
        name: Cow<'a, str>,
        json: Cow<'a, str>,
    },
}

/// What a checkpoint holds, and where.
#[derive(Debug, Default)]
pub(crate) struct Index {
    pub(crate) shards: Vec<Shard>,
    /// In order of name and rank, once [`Index::arrange`] has run.
    pub(crate) parts: Vec<Part>,
    pub(crate) values: BTreeMap<String, String>,
}

impl Index {
    /// Reads and checks the index of `file`. Nothing is parsed until the checksum has passed.
    pub(crate) fn read(file: &OpenFile, header: &Header) -> Result<Self> {
        let path = file.path();
        if header.index_bytes > MAX_INDEX_BYTES {
            return Err(Error::damaged(path, "its index is over the limit of 1 GiB"));
        }
        let text = || {
            BufReader::with_capacity(1 << 16, file.reader(header.index_offset, header.index_bytes))
        };
        let mut checksum = crc32fast::Hasher::new();
        draft::for_each_block(text(), Error::io("read", path), |block| {
            checksum.update(block);
            Ok(())
        })?;
        if checksum.finalize() != header.index_checksum {
            return Err(Error::damaged(path, "its index fails its checksum"));
        }
        Self::parse(text(), path, header.index_offset)
    }

    /// Parses and checks the index of a file whose own chunks end at `chunks_end`.
    pub(crate) fn parse(text: impl BufRead, path: &Path, chunks_end: u64) -> Result<Self> {
        let mut index = Self::default();
        for (number, line) in (1u64..).zip(text.split(b'\n')) {
            let malformed =
                |error| Error::damaged(path, format_args!("line {number} of its index: {error}"));
            let line = line.map_err(Error::io("read", path))?;
            match serde_json::from_slice(&line).map_err(malformed)? {
                Record::Shard(shard) => {
                    check_file_name(&shard.file, path)?;
                    index.shards.push(shard);
                }
                Record::Part(mut part) => {
                    let end = match part.shard {
                        None => Ok(chunks_end),
                        Some(shard) => (index.shards.get(shard as usize).map(|shard| shard.bytes))
                            .ok_or_else(|| format!("there is no shard {shard}")),
                    };
                    end.and_then(|end| part.check(end))
                        .map_err(|why| Error::damaged(path, why).in_tensor(&part.tensor.name))?;
                    part.chunks.shrink_to_fit();
                    index.parts.push(part);
                }
                Record::Value { name, json } => {
                    index.values.entry(name.into()).or_default().push_str(&json)
                }
            }
        }
        index.arrange(path)?;
        Ok(index)
    }

    /// Sorts the parts, and checks that those of one name describe the same tensor.
    pub(crate) fn arrange(&mut self, path: &Path) -> Result<()> {
        fn key(part: &Part) -> impl Ord {
            let Label { name, rank, piece, .. } = &part.tensor;
            (name, rank, piece, part.chunks.first().map(|chunk| (part.shard, chunk.0)))
        }
        self.parts.sort_unstable_by(|a, b| key(a).cmp(&key(b)));
        for [Part { tensor: a, .. }, Part { tensor: b, .. }] in self.parts.array_windows() {
            let reason = if a.name != b.name {
                continue;
            } else if (a.dtype, &a.shape) != (b.dtype, &b.shape) {
                format!("it is both {}{:?} and {}{:?}", a.dtype, a.shape, b.dtype, b.shape)
            } else if a.rank.is_some() != b.rank.is_some() {
                "it is both shared and per rank".to_owned()
            } else {
                continue;
            };
            return Err(Error::damaged(path, reason).in_tensor(&a.name));
        }
        Ok(())
    }

    /// The parts of one tensor.
    pub(crate) fn parts_of(&self, name: &str) -> &[Part] {
        let rest = &self.parts[self.parts.partition_point(|part| *part.tensor.name < *name)..];
        &rest[..rest.iter().take_while(|part| *part.tensor.name == *name).count()]
    }

    /// The parts, a tensor at a time.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &[Part]> {
        self.parts.chunk_by(|a, b| a.tensor.name == b.tensor.name)
    }

    /// The parts, a tensor or one rank's copy of it at a time.
    pub(crate) fn copies(&self) -> impl Iterator<Item = &[Part]> {
        self.tensors().flat_map(|parts| parts.chunk_by(|a, b| a.tensor.rank == b.tensor.rank))
    }

    /// Fails if any element of any tensor is in no part.
    pub(crate) fn check_coverage(&self, path: &Path) -> Result<()> {
        for parts in self.copies().filter(|parts| parts[0].tensor.piece.is_some()) {
            let tensor = &parts[0].tensor;
            let held: Vec<Region> = parts.iter().map(|part| part.tensor.region()).collect();
            geometry::cover(&tensor.tensor_region(), &held)
                .map_err(|gap| Error::damaged(path, gap).in_tensor(&tensor.name))?;
        }
        Ok(())
    }
}
