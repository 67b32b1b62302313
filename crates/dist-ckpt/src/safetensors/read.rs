use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::{Entry, JSON_PREFIX, MAX_HEADER_BYTES, METADATA_KEY};
use crate::format::index::{Chunk, Index, Part, Shard, check_file_name};
use crate::identify::{FileType, identify};
use crate::label::Label;
use crate::options::CHUNK_BYTES;
use crate::storage::{OpenFile, Storage};
use crate::{ByteOrder, Codec, ElementType, Error, Result};

/// Builds an index as the header streams by.
struct HeaderVisitor {
    data_start: u64,
    data_bytes: u64,
    /// What the tensors so far add up to, which bounds the chunks that a header can ask for.
    claimed: u64,
}

impl HeaderVisitor {
    fn part(&mut self, name: &str, entry: Entry) -> Result<Part, String> {
        let Entry { dtype, shape, data_offsets: [start, end] } = entry;
        let dtype = ElementType::named(&dtype).ok_or(format!("unknown element type {dtype:?}"))?;
        let tensor = Label::whole(name, dtype, &shape);
        tensor.check()?;
        let bytes = tensor.bytes() as u64;
        if end.checked_sub(start) != Some(bytes) {
            return Err(format!("{dtype}{shape:?} does not fit bytes {start}..{end}"));
        }
        self.claimed += bytes;
        if end.max(self.claimed) > self.data_bytes {
            return Err(format!("it lies beyond the file's {} bytes of data", self.data_bytes));
        }
        let chunk =
            |at: u64| Chunk(self.data_start + at, (end - at).min(CHUNK_BYTES as u64) as u32, 0);
        let mut chunks: Vec<Chunk> = (start..end).step_by(CHUNK_BYTES).map(chunk).collect();
        chunks.shrink_to_fit();
        let (codec, order, chunk_bytes) = (Codec::None, ByteOrder::Little, CHUNK_BYTES as u32);
        Ok(Part { tensor, shard: None, codec, order, chunk_bytes, chunks })
    }
}

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Index;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Index, A::Error> {
        let mut index = Index::default();
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                let metadata: Option<BTreeMap<String, String>> = map.next_value()?;
                index.values.extend(metadata.into_iter().flatten().map(|(key, text)| {
                    match key.strip_prefix(JSON_PREFIX) {
                        Some(name) => (name.to_owned(), text),
                        None => (key, serde_json::Value::String(text).to_string()),
                    }
                }));
            } else {
                let refuse = |why| de::Error::custom(format_args!("tensor `{name}`: {why}"));
                index.parts.push(self.part(&name, map.next_value()?).map_err(refuse)?);
            }
        }
        Ok(index)
    }
}

/// Sorts an index in which every name must be there once.
fn arranged(mut index: Index, file: &OpenFile) -> Result<Index> {
    index.arrange(file.path())?;
    if let Some(parts) = index.tensors().find(|parts| parts.len() > 1) {
        let twice = Error::damaged(file.path(), "it is listed twice");
        return Err(twice.in_tensor(&parts[0].tensor.name));
    }
    Ok(index)
}

pub(crate) fn read_file(file: &OpenFile) -> Result<Index> {
    let damaged = |reason: String| Error::damaged(file.path(), reason);
    let (mut prefix, len) = ([0; 8], file.len()?);
    file.read_at(0, &mut prefix)?;
    let (header_bytes, most) = (u64::from_le_bytes(prefix), len.saturating_sub(8));
    if header_bytes > most.min(MAX_HEADER_BYTES) {
        let reason = format!("its safetensors header claims {header_bytes} bytes");
        return Err(damaged(format!("{reason}; the file has {len}, and the limit is 100 MB")));
    }
    let data_start = 8 + header_bytes;
    let visitor = HeaderVisitor { data_start, data_bytes: len - data_start, claimed: 0 };
    let text = BufReader::new(file.reader(8, header_bytes));
    let mut json = serde_json::Deserializer::from_reader(text);
    let parsed = json.deserialize_map(visitor).and_then(|index| json.end().map(|()| index));
    let mut index = parsed.map_err(|error| damaged(format!("its safetensors header: {error}")))?;

    // The format asks that the tensors tile the data, so that nothing can hide between them.
    index.parts.sort_unstable_by_key(|part| part.chunks.first().map(|chunk| chunk.0));
    let mut end = data_start;
    for part in index.parts.iter().filter(|part| !part.chunks.is_empty()) {
        if part.chunks[0].0 != end {
            let reason = "it does not start where the tensor before it ends".to_owned();
            return Err(damaged(reason).in_tensor(&part.tensor.name));
        }
        end += part.tensor.bytes() as u64;
    }
    if end != len {
        return Err(damaged(format!("it has {} bytes after its last tensor", len - end)));
    }
    arranged(index, file)
}

/// The name of each tensor's file, as a Hugging Face index gives it.
fn read_weight_map(file: &OpenFile) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Listing {
        weight_map: BTreeMap<String, String>,
    }
    let (path, len) = (file.path(), file.len()?);
    if len > MAX_HEADER_BYTES {
        return Err(Error::foreign(path, "JSON of more than 100 MB, too large for an index"));
    }
    let Listing { weight_map } = serde_json::from_reader(BufReader::new(file.reader(0, len)))
        .map_err(|why| {
            Error::foreign(path, format_args!("JSON, but no Hugging Face index: {why}"))
        })?;
    Ok(weight_map)
}

/// The files in its own folder that a Hugging Face index lists, whether or not they exist.
pub(crate) fn listed_files(storage: &Storage, index: &Path) -> Result<Vec<PathBuf>> {
    let names: BTreeSet<String> = read_weight_map(&storage.open(index)?)?.into_values().collect();
    let inside = names.iter().filter(|name| check_file_name(name, index).is_ok());
    Ok(inside.map(|name| index.with_file_name(name)).collect())
}

pub(crate) fn read_index(storage: &Storage, file: &OpenFile) -> Result<Index> {
    let path = file.path();
    let weight_map = read_weight_map(file)?;
    let mut index = Index::default();
    for name in weight_map.values().collect::<BTreeSet<_>>() {
        check_file_name(name, path)?;
        let shard = storage.open_member(&path.with_file_name(name))?;
        if identify(&shard)? != FileType::Safetensors {
            return Err(Error::damaged(shard.path(), "it is not a safetensors file"));
        }
        let Index { parts, values, .. } = read_file(&shard)?;
        let number = Some(index.shards.len() as u32);
        let is_here = |part: &Part| weight_map.get(&*part.tensor.name).is_none_or(|at| at == name);
        index
            .parts
            .extend(parts.into_iter().filter(is_here).map(|part| Part { shard: number, ..part }));
        index.values.extend(values);
        index.shards.push(Shard { file: name.clone(), bytes: shard.len()?, save_id: None });
    }
    let index = arranged(index, file)?;
    match weight_map.iter().find(|(tensor, _)| index.parts_of(tensor).is_empty()) {
        Some((tensor, name)) => {
            let reason = "the index puts it in this file, which lacks it";
            Err(Error::damaged(&path.with_file_name(name), reason).in_tensor(tensor))
        }
        None => Ok(index),
    }
}
