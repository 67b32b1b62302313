//! The header comes first in the file, so the contents are walked twice: to list, then to write.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::ser::{SerializeMap, Serializer};

use super::{Entry, JSON_PREFIX, MAX_HEADER_BYTES, METADATA_KEY};
use crate::format::codec;
use crate::label::Label;
use crate::options::CHUNK_BYTES;
use crate::sink::{Contents, Sink};
use crate::storage::{Kind, OpenFile, Replacement};
use crate::{ByteOrder, Codec, Error, Result, SaveOptions};

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// Whether `path` asks for safetensors.
pub(crate) fn is_named(path: &Path) -> bool {
    let name = path.to_string_lossy();
    name.ends_with(".safetensors") || name.ends_with(INDEX_SUFFIX)
}

fn refusal(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("saving {}", path.display()), reason)
}

#[derive(Default)]
struct Listing {
    tensors: Vec<Label>,
    metadata: BTreeMap<String, String>,
}

impl Sink for Listing {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        match serde_json::from_str(json) {
            Ok(text) if !name.starts_with(JSON_PREFIX) => self.metadata.insert(name.into(), text),
            _ => self.metadata.insert(format!("{JSON_PREFIX}{name}"), json.into()),
        };
        Ok(())
    }

    fn begin(&mut self, mut label: Label) -> Result<bool> {
        if let Some(rank) = label.rank {
            label.name = format!("{}.rank{rank}", label.name).into();
        }
        self.tensors.push(label);
        Ok(false)
    }

    fn write(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

impl Listing {
    fn check(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        let mut names: Vec<&str> = self.tensors.iter().map(|label| &*label.name).collect();
        let is_encoded = |name: &&&str| {
            let encoding = options.encoding_of(name);
            (encoding.codec, encoding.order) != (Codec::None, ByteOrder::Little)
        };
        if let Some(name) = names.iter().find(is_encoded) {
            let reason = "safetensors is always uncompressed and little-endian";
            return Err(refusal(path, format_args!("tensor `{name}`: {reason}")));
        }
        names.push(METADATA_KEY);
        names.sort_unstable();
        match names.array_windows().find(|[a, b]| a == b) {
            Some([name, _]) => Err(refusal(path, format_args!("the name `{name}` is taken"))),
            None => Ok(()),
        }
    }

    /// Runs of tensors of at most `max_bytes` each, unless one tensor is larger.
    fn shards(&self, max_bytes: u64) -> Vec<Range<usize>> {
        let (mut shards, mut start, mut filled) = (Vec::new(), 0, 0);
        for (at, label) in self.tensors.iter().enumerate() {
            if at > start && filled + label.bytes() as u64 > max_bytes {
                shards.push(start..at);
                (start, filled) = (at, 0);
            }
            filled += label.bytes() as u64;
        }
        shards.push(start..self.tensors.len());
        shards
    }

    /// Writes the header for `range` of the tensors, and returns where in the file each one goes.
    fn write_header(&self, file: &OpenFile, range: Range<usize>) -> Result<Vec<u64>> {
        // Every shard says what `transformers` looks for; our own long values go in the first.
        let wanted = |(key, _): &(&String, _)| range.start == 0 || !key.starts_with(JSON_PREFIX);
        let metadata: BTreeMap<_, _> = self.metadata.iter().filter(wanted).collect();
        let tensors = &self.tensors[range];
        // Wide types first, so that a mapped file has every element aligned.
        let mut order: Vec<usize> = (0..tensors.len()).collect();
        order.sort_by_key(|&at| Reverse(tensors[at].dtype.size()));
        let mut offsets = vec![0; tensors.len()];
        let mut output = BufWriter::with_capacity(1 << 16, Appender { file, end: 8 });
        let written = (|| -> io::Result<()> {
            let mut json = serde_json::Serializer::new(&mut output);
            let (mut map, mut end) = (json.serialize_map(None)?, 0);
            if !metadata.is_empty() {
                map.serialize_entry(METADATA_KEY, &metadata)?;
            }
            for at in order {
                let Label { name, dtype, shape, .. } = &tensors[at];
                offsets[at] = end;
                end += tensors[at].bytes() as u64;
                let (dtype, data_offsets) = (dtype.name().to_uppercase(), [offsets[at], end]);
                map.serialize_entry(name, &Entry { dtype, shape: shape.clone(), data_offsets })?;
            }
            map.end()?;
            output.flush()
        })();
        written
            .map_err(|error| error.downcast().unwrap_or_else(Error::io("write", file.path())))?;
        let end = output.get_ref().end;
        let data_start = end.next_multiple_of(8);
        if data_start - 8 > MAX_HEADER_BYTES {
            return Err(refusal(file.path(), "the header is over safetensors' limit of 100 MB"));
        }
        file.write_at(end, &[b' '; 8][..(data_start - end) as usize])?;
        file.write_at(0, &(data_start - 8).to_le_bytes())?;
        offsets.iter_mut().for_each(|offset| *offset += data_start);
        Ok(offsets)
    }
}

struct Appender<'a> {
    file: &'a OpenFile,
    end: u64,
}

impl Write for Appender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_at(self.end, bytes).map_err(io::Error::other)?;
        self.end += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Puts each tensor where its file's header says, one file after another.
struct Placer<'a> {
    listing: &'a Listing,
    options: &'a SaveOptions,
    later_files: std::slice::Iter<'a, (PathBuf, Range<usize>)>,
    file: Option<Replacement>,
    offsets: std::vec::IntoIter<u64>,
    offset: u64,
    word: usize,
}

impl Placer<'_> {
    fn next_file(&mut self) -> Result<()> {
        self.file.take().map_or(Ok(()), Replacement::commit)?;
        if let Some((path, range)) = self.later_files.next() {
            let file = self.file.insert(Replacement::begin(&self.options.storage, path)?);
            self.offsets = self.listing.write_header(file.file(), range.clone())?.into_iter();
        }
        Ok(())
    }
}

impl Sink for Placer<'_> {
    fn value(&mut self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        if self.offsets.len() == 0 {
            self.next_file()?;
        }
        self.offset = self.offsets.next().expect("the same tensors as were listed");
        self.word = label.dtype.word();
        Ok(true)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let file = self.file.as_ref().expect("a part has begun").file();
        for chunk in bytes.chunks(CHUNK_BYTES) {
            if ByteOrder::NATIVE == ByteOrder::Little {
                file.stream_at(self.offset, chunk)?;
            } else {
                let mut swapped = chunk.to_vec();
                codec::reorder(&mut swapped, self.word, ByteOrder::Little);
                file.stream_at(self.offset, &swapped)?;
            }
            self.offset += chunk.len() as u64;
        }
        Ok(())
    }
}

fn write_files(
    files: &[(PathBuf, Range<usize>)],
    listing: &Listing,
    contents: Contents<'_>,
    options: &SaveOptions,
) -> Result<()> {
    let (later_files, offsets) = (files.iter(), Vec::new().into_iter());
    let mut placer =
        Placer { listing, options, later_files, file: None, offsets, offset: 0, word: 1 };
    placer.next_file()?;
    options.emit(contents, &mut placer)?;
    placer.next_file()
}

/// A save whose files are known and not yet written, so that the caller can still refuse them.
pub(crate) struct Export<'a> {
    listing: Listing,
    /// Each file of tensors, with its range of the listing.
    files: Vec<(PathBuf, Range<usize>)>,
    /// Hugging Face's index, or `None` for a single file.
    index: Option<&'a Path>,
}

impl<'a> Export<'a> {
    /// Lists `contents`, and fails if they cannot be saved at `path`.
    pub(crate) fn plan(
        path: &'a Path,
        contents: Contents<'_>,
        options: &SaveOptions,
    ) -> Result<Self> {
        let mut listing = Listing::default();
        contents(&mut listing)?;
        listing.check(path, options)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(stem) = name.strip_suffix(INDEX_SUFFIX) else {
            let files = vec![(path.to_owned(), 0..listing.tensors.len())];
            return Ok(Self { listing, files, index: None });
        };
        if options.storage.kind(path)? != Kind::Missing {
            let reason =
                "it exists, and a set of files cannot be replaced at once; use a new folder";
            return Err(refusal(path, reason));
        }
        if listing.tensors.is_empty() && !listing.metadata.is_empty() {
            let reason =
                "with no tensor, an index lists no file to hold the values; use a single file";
            return Err(refusal(path, reason));
        }
        let shards = listing.shards(options.max_shard_bytes);
        let count = shards.len();
        let names =
            (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.safetensors"));
        let files = names.map(|name| path.with_file_name(name)).zip(shards).collect();
        Ok(Self { listing, files, index: Some(path) })
    }

    pub(crate) fn has_index(&self) -> bool {
        self.index.is_some()
    }

    /// The files that will hold the tensors.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    /// The index is written last, so that it never lists a file that is missing.
    pub(crate) fn write(&self, contents: Contents<'_>, options: &SaveOptions) -> Result<()> {
        write_files(&self.files, &self.listing, contents, options)?;
        let Some(index) = self.index else { return Ok(()) };
        let replacement = Replacement::begin(&options.storage, index)?;
        replacement.file().write_at(0, &self.index_text())?;
        replacement.commit()
    }

    fn index_text(&self) -> Vec<u8> {
        #[derive(serde::Serialize)]
        struct Index<Map> {
            metadata: serde_json::Value,
            weight_map: Map,
        }
        let tensors = &self.listing.tensors;
        let mut weight_map = BTreeMap::new();
        for (path, range) in &self.files {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            weight_map
                .extend(tensors[range.clone()].iter().map(|label| (&label.name, file.clone())));
        }
        let total_size: usize = tensors.iter().map(Label::bytes).sum();
        let index = Index { metadata: serde_json::json!({ "total_size": total_size }), weight_map };
        serde_json::to_vec_pretty(&index).expect("the keys are strings")
    }
}
