//! An input is an index, the byte FF, and the chunks. It is put in a file and in a shard `s`, with
//! every checksum made right so that the fuzzer gets past them. An input that starts with FF is
//! taken for a whole file, such as safetensors.

use std::collections::BTreeMap;
use std::fs;

use dist_ckpt::{Checkpoint, Codec, Encoding, SaveOptions};
use serde_json::{Value, json};

const SEPARATOR: u8 = 0xff;
const HEADER_BYTES: usize = 48;
const PATH: &str = "input";
/// More than this is only verified: a few bytes may rightly stand for many zeros.
const MOST_LOADED_BYTES: u64 = 1 << 20;

fn file(is_shard: bool, chunks: &[u8], index: &[u8]) -> Vec<u8> {
    let mut header = b"\x89DKPT\r\n\x1a\x01\0\0\0".to_vec();
    header.extend(u32::from(is_shard).to_le_bytes());
    header.extend([7, HEADER_BYTES + chunks.len(), index.len()].map(usize::to_le_bytes).concat());
    header.extend(crc32fast::hash(index).to_le_bytes());
    header.extend(crc32fast::hash(&header).to_le_bytes());
    [&header, chunks, index].concat()
}

/// The line with the checksums and the size that `shard` really has.
fn mended(line: &[u8], shard: &[u8]) -> Vec<u8> {
    let Ok(mut record) = serde_json::from_slice::<Value>(line) else { return line.to_vec() };
    if let Some(bytes) = record.pointer_mut("/shard/bytes").filter(|bytes| **bytes == 0) {
        *bytes = shard.len().into();
    }
    let chunks = record.pointer_mut("/part/chunks").and_then(Value::as_array_mut);
    for chunk in chunks.into_iter().flatten() {
        let number = |at: usize| Some(chunk.get(at)?.as_u64()? as usize);
        if let Some(stored) = (|| shard.get(number(0)?..)?.get(..number(1)?))() {
            *chunk = json!([chunk[0], chunk[1], crc32fast::hash(stored)]);
        }
    }
    format!("{record}\n").into_bytes()
}

pub(crate) fn parse(bytes: &[u8]) {
    let mut halves = bytes.splitn(2, |&byte| byte == SEPARATOR);
    let [index, rest] = [(); 2].map(|()| halves.next().unwrap_or_default());
    // ext4 sends a file to the disk when it is overwritten, but not when it is new.
    _ = (fs::remove_file(PATH), fs::remove_file("s"));
    if index.is_empty() {
        fs::write(PATH, rest).unwrap();
    } else {
        let (shard, lines) = (file(true, rest, &[]), index.split_inclusive(|&byte| byte == b'\n'));
        let index = Vec::from_iter(lines.flat_map(|line| mended(line, &shard)));
        fs::write(PATH, file(false, rest, &index)).and(fs::write("s", shard)).unwrap();
    }
    let Ok(checkpoint) = Checkpoint::open(PATH) else { return };
    let verified = checkpoint.verify(drop).is_ok();
    if checkpoint.tensors().map(|tensor| tensor.bytes).sum::<u64>() > MOST_LOADED_BYTES {
        return;
    }
    _ = checkpoint.load::<Value>();
    for tensor in checkpoint.tensors().filter(|it| it.element_type.to_string() == "f32") {
        let loaded = checkpoint.tensor::<f32>(tensor.name);
        let is_plain = tensor.ranks.is_empty() && !tensor.shape.contains(&0);
        assert!(loaded.is_ok() || !(verified && is_plain), "it is verified, yet: {loaded:?}");
        let inner = Vec::from_iter(tensor.shape.iter().map(|&extent| extent / 2..extent));
        _ = checkpoint.slice::<f32>(tensor.name, &inner);
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let value = (vec![0.5f32; 40], BTreeMap::from([("b", Some((vec![true], f32::NAN, -3i128)))]));
    let saved = |name: &str, codec: Codec| {
        SaveOptions::new().with_encoding(move |_| Encoding::new(codec)).save(name, &value).unwrap();
        fs::read(name).unwrap()
    };
    let split = |codec| {
        let file = saved(PATH, codec);
        let end = usize::from_le_bytes(*file[24..].first_chunk().unwrap());
        [&file[end..], &[SEPARATOR], &file[HEADER_BYTES..end]].concat()
    };
    let part = |mut tensor: Value| {
        (tensor["dtype"], tensor["shape"]) = ("f32".into(), json!([2, 2]));
        let chunks = [[48, 8, 0], [56, 8, 0]];
        let chunks = &chunks[..if tensor["piece"].is_null() { 2 } else { 1 }];
        json!({"part": {"tensor": tensor, "shard": 0, "codec": "none", "order": "big",
            "chunk_bytes": 8, "chunks": chunks}})
    };
    let column = |at: usize| json!({"offset": [0, at], "shape": [2, 1], "start": 0, "end": 2});
    let manifest = [
        json!({"shard": {"file": "s", "bytes": 0}}),
        part(json!({"name": "w", "piece": column(0)})),
        part(json!({"name": "w", "piece": column(1)})),
        part(json!({"name": "own.0", "rank": 1})),
        json!({"value": {"name": "step", "json": "3"}}),
    ];
    let manifest = manifest.map(|record| format!("{record}\n")).concat();
    let others = [
        [manifest.as_bytes(), &[SEPARATOR], &[1; 16]].concat(),
        [&[SEPARATOR][..], &saved("seed.safetensors", Codec::None)].concat(),
        [&[SEPARATOR][..], br#"{"weight_map": {"0": "seed.safetensors"}}"#].concat(),
    ];
    let codecs = [Codec::None, Codec::Zstd, Codec::Gzip, Codec::Zlib, Codec::Deflate];
    codecs.map(split).into_iter().chain(others).collect()
}
