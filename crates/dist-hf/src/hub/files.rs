//! Which of a model's files are fetched, and whether a snapshot has them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::cache::{Snapshot, read_json};
use super::failure::{Outcome, at_path, refuse};
use super::name::is_plain;
use crate::files::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG,
    SENTENCEPIECE, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE, WEIGHTS,
    WEIGHTS_INDEX,
};

const DESCRIPTION: [&str; 13] = [
    CONFIG,
    ADAPTER_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "vocab.json",
    "merges.txt",
    SENTENCEPIECE,
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
    "chat_template.json",
];
/// `tokenizer.json` holds what these do, so Python may not have fetched them.
const VOCABULARIES: [&str; 3] = ["vocab.json", "merges.txt", SENTENCEPIECE];

const MAX_SHARDS: usize = 10_000;
const MAX_DESCRIPTION_BYTES: u64 = 256 << 20;

/// Which of a model's files are fetched. Pickles and ONNX files never are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// Fetches no weights: only the configuration of the model or adapter, the tokenizer with its
    /// side files, the chat templates and the settings for generation, as far as the model has them.
    Description,
    /// Fetches all that [`Files::Description`] does, and the weights: `model.safetensors` or else
    /// an index with its shards, and an adapter's `adapter_model.safetensors`.
    WithWeights,
}

impl Files {
    /// The files to fetch next, or none if the snapshot is whole. They come in rounds because each
    /// depends on the last: the description, the weights, the index in their place, its shards.
    pub(super) fn next_round(self, snapshot: &Snapshot) -> Outcome<Vec<String>> {
        let mut round = DESCRIPTION.to_vec();
        round.retain(|file| snapshot.needs(file));
        if round.is_empty() && self == Self::WithWeights {
            if snapshot.has(ADAPTER_CONFIG) && snapshot.needs(ADAPTER_WEIGHTS) {
                round.push(ADAPTER_WEIGHTS);
            } else if snapshot.needs(WEIGHTS) {
                round.push(WEIGHTS);
            } else if !snapshot.has(WEIGHTS) && snapshot.needs(WEIGHTS_INDEX) {
                round.push(WEIGHTS_INDEX);
            } else {
                let mut shards = shards(snapshot)?;
                shards.retain(|shard| snapshot.needs(shard));
                return Ok(shards);
            }
        }
        Ok(round.into_iter().map(str::to_owned).collect())
    }

    /// Says what the snapshot lacks without which it is of no use, if anything.
    pub(super) fn lacking(self, snapshot: &Snapshot) -> Outcome<Option<String>> {
        if !DESCRIPTION.iter().any(|file| snapshot.has(file)) {
            return Ok(Some(format!("no {CONFIG} and no tokenizer")));
        }
        if self == Self::Description {
            return Ok(None);
        }
        if ![WEIGHTS, WEIGHTS_INDEX, ADAPTER_WEIGHTS].iter().any(|file| snapshot.has(file)) {
            return Ok(Some("no weights in the safetensors format".to_owned()));
        }
        let missing = shards(snapshot)?.into_iter().find(|shard| !snapshot.has(shard));
        Ok(missing.map(|shard| format!("no {shard}, which its index lists")))
    }
}

/// The files of the description that are known to exist, could matter, and are not cached.
pub(super) fn left_out(snapshot: &Snapshot) -> Vec<&'static str> {
    let mut files = DESCRIPTION.to_vec();
    files.retain(|file| snapshot.is_in_commit(file) == Some(true) && !snapshot.has(file));
    files.retain(|file| !(snapshot.has(TOKENIZER) && VOCABULARIES.contains(file)));
    files
}

/// Refuses a file that is too large to be what its name says, before it fills the disk.
pub(super) fn check_size(file: &str, bytes: u64) -> Outcome<()> {
    if bytes > MAX_DESCRIPTION_BYTES && !file.ends_with(".safetensors") {
        let limit = MAX_DESCRIPTION_BYTES >> 20;
        return refuse(format!("its {file} has {bytes} bytes, and the limit is {limit} MiB"));
    }
    Ok(())
}

/// The files that the index lists, or none if the weights are not in shards.
fn shards(snapshot: &Snapshot) -> Outcome<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if snapshot.has(WEIGHTS) || !snapshot.has(WEIGHTS_INDEX) {
        return Ok(Vec::new());
    }
    let path = snapshot.folder.join(WEIGHTS_INDEX);
    let index: Index = read_json(&path).map_err(at_path(&path))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    if !(1..=MAX_SHARDS).contains(&shards.len()) {
        return refuse(format!(
            "{WEIGHTS_INDEX} lists {} shards, not 1 to {MAX_SHARDS}",
            shards.len()
        ));
    }
    let is_shard = |file: &str| is_plain(file) && file.ends_with(".safetensors");
    if let Some(file) = shards.iter().find(|file| !is_shard(file)) {
        return refuse(format!(
            "{WEIGHTS_INDEX} lists \"{file:.80}\", which is no safetensors file beside it"
        ));
    }
    Ok(shards.into_iter().collect())
}
