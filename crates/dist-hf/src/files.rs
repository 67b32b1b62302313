//! The names of the files in a model's folder, and reading those that are text.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use dist_core::{Error, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The file that describes a model's architecture.
pub const CONFIG: &str = "config.json";
/// The file with the vocabulary and the rules for splitting text, as the `tokenizers` library saves
/// them.
pub const TOKENIZER: &str = "tokenizer.json";
/// The file with the tokenizer's class and special tokens, and in older models its chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The file in which older models name their special tokens.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The file in which older models list the tokens that were added to the vocabulary.
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// The file with the defaults for generating text, such as the tokens to stop at.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The file with the Jinja template that turns a conversation into text.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The template for conversations with tools, in the few models that have a separate one. It lies
/// in a subfolder, and so is not one of the [`COMPANIONS`].
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// The file with a SentencePiece vocabulary, which some tools read in place of `tokenizer.json`.
pub const SENTENCEPIECE: &str = "tokenizer.model";
/// The file with a model's weights, if they are not sharded.
pub const WEIGHTS: &str = "model.safetensors";
/// The file that lists the shards of a model's weights, if there are several.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The file with the settings of a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The file with the weights of a PEFT adapter.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The text files that a model may lack, and that an export passes on.
pub const COMPANIONS: [&str; 7] = [
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "vocab.json",
    "merges.txt",
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
];
/// The most that one of a model's text files may hold. The largest tokenizers have a tenth of it.
const MAX_TEXT_BYTES: u64 = 512 << 20;

/// Returns whether `name` is that of a file which belongs to a model or an adapter: a
/// configuration, a tokenizer's file, or any safetensors file or index.
pub fn is_model_file(name: &str) -> bool {
    let others = [CONFIG, TOKENIZER, ADAPTER_CONFIG, "chat_template.json", "tokenizer.model"];
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    is_weights || COMPANIONS.contains(&name) || others.contains(&name)
}

/// Reads the text of the file `name` in `folder`, or returns `None` if there is no such file.
///
/// A byte-order mark is dropped. A file above 512 MiB and a Git LFS pointer are refused.
pub fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    dist_core::paths::require_local("a model's folder", folder)?;
    let path = folder.join(name);
    let refuse = |reason| Err(Error::invalid(path.display(), reason));
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(entry) if !entry.is_file() => return refuse("it is not a regular file"),
        Ok(entry) if entry.len() > MAX_TEXT_BYTES => return refuse("it is larger than 512 MiB"),
        _ => {}
    }
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.utf8_passthru(true).strip_bom(true);
    let mut text = String::new();
    File::open(&path)
        .and_then(|file| decoder.build(file).read_to_string(&mut text))
        .map_err(|error| Error::invalid(path.display(), error))?;
    if text.starts_with("version https://git-lfs") {
        return refuse("it is a Git LFS pointer; `git lfs pull` fetches the real file");
    }
    Ok(Some(text))
}
