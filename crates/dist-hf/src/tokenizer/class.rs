//! Which of its tokenizer classes `transformers` picks for a model, and what that class rebuilds.
//!
//! A model's own class takes only the vocabulary, the merges and the post-processor from
//! `tokenizer.json`. It brings its own way of normalizing and splitting text.

use dist_core::Result;
use serde_json::{Value, json};

use crate::keys::Keys;

/// How Qwen2 and Qwen3 split text into words.
pub(super) const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Gpt2,
    Llama,
    Qwen2,
    /// `tokenizer.json` applies as it is.
    Plain,
}

impl Class {
    /// `settings` is `tokenizer_config.json`, and `config` is `config.json`.
    pub(super) fn choose(settings: &Keys, config: &Keys, tokenizer_json: &str) -> Result<Self> {
        let named = settings.get::<Option<String>>(&["tokenizer_class"], None)?;
        let named = named.or(config.get(&["tokenizer_class"], None)?);
        let named = named.as_deref().map(|name| name.trim_end_matches("Fast"));
        Ok(match (model_type(config), named) {
            // For these two, transformers does not trust the class that the files name.
            (Some("mistral"), _) => Self::Plain,
            (Some("qwen2"), _) => Self::Qwen2,
            (_, Some("LlamaTokenizer")) if !tokenizer_json.contains("\"ByteLevel\"") => Self::Llama,
            (_, Some("GPT2Tokenizer")) | (Some("gpt2"), None) => Self::Gpt2,
            (_, Some("Qwen2Tokenizer")) | (Some("qwen3"), None) => Self::Qwen2,
            _ => Self::Plain,
        })
    }

    /// The special tokens that the class has unless a file says otherwise, by their role.
    pub(super) fn default_tokens(self) -> Vec<(&'static str, &'static str)> {
        let end_of_text_as = |roles: [_; 3]| roles.map(|role| (role, END_OF_TEXT)).into();
        match self {
            Self::Gpt2 => end_of_text_as(["bos_token", "eos_token", "unk_token"]),
            Self::Qwen2 => end_of_text_as(["pad_token", "eos_token", "unk_token"]),
            Self::Llama => {
                vec![("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Plain => Vec::new(),
        }
    }

    /// Replaces the parts of `tokenizer.json` that the class brings itself.
    pub(super) fn rebuild(self, file: &mut Value, add_prefix_space: Option<bool>, legacy: bool) {
        if !file["model"]["merges"].is_array() {
            return;
        }
        let is_byte_level = steps(&file["pre_tokenizer"]).any(|step| step["type"] == "ByteLevel");
        let add_prefix_space = add_prefix_space.unwrap_or(self == Self::Llama);
        let byte_level = |use_regex| {
            json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space,
                "trim_offsets": true, "use_regex": use_regex})
        };
        match self {
            Self::Gpt2 if is_byte_level => {
                file["normalizer"] = Value::Null;
                file["pre_tokenizer"] = byte_level(true);
                file["decoder"] = byte_level(true);
            }
            Self::Qwen2 => {
                let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_PATTERN},
                    "behavior": "Isolated", "invert": false});
                file["normalizer"] = json!({"type": "NFC"});
                file["pre_tokenizer"] =
                    json!({"type": "Sequence", "pretokenizers": [words, byte_level(false)]});
                file["decoder"] = byte_level(true);
            }
            Self::Llama => rebuild_llama(file, add_prefix_space, legacy),
            Self::Gpt2 | Self::Plain => return,
        }
        let model = &mut file["model"];
        for key in ["unk_token", "continuing_subword_prefix", "end_of_word_suffix"] {
            model[key] = Value::Null;
        }
        model["ignore_merges"] = false.into();
        model["fuse_unk"] = (self == Self::Llama).into();
        model["byte_fallback"] = (self == Self::Llama).into();
    }
}

/// With `legacy`, the text after each special token gets a blank before it, like the first.
fn rebuild_llama(file: &mut Value, add_prefix_space: bool, legacy: bool) {
    let scheme = match (add_prefix_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if add_prefix_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    file["normalizer"] = Value::Null;
    file["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    file["decoder"] = json!({"type": "Sequence", "decoders": decoders});
}

pub(super) fn model_type(config: &Keys) -> Option<&str> {
    config.0.get("model_type")?.as_str()
}

/// The steps of a normalizer or a pre-tokenizer, which may have none, one or a sequence of them.
pub(super) fn steps(part: &Value) -> impl Iterator<Item = &Value> {
    let listed = part["pretokenizers"].as_array().or(part["normalizers"].as_array());
    listed.map_or(std::slice::from_ref(part), Vec::as_slice).iter().filter(|step| !step.is_null())
}
