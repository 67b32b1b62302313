//! A model's `config.json`.

use std::path::Path;

use dist_core::{DType, Error, Result};
use dist_nn::Gpt;
use serde_json::{Value, json};

use super::gpt2;
use super::llama::{self, Family};
use super::network::Network;
use crate::files::{CONFIG, read_text};
use crate::keys::Keys;

/// One `model_type`.
struct Kind {
    name: &'static str,
    /// Its class in `transformers`, with a head and without.
    classes: [&'static str; 2],
    /// `None` for GPT-2.
    family: Option<Family>,
    /// The tokens that begin and end a text unless the file names others.
    default_tokens: Option<[u32; 2]>,
}

const KINDS: [Kind; 5] = [
    Kind {
        name: "gpt2",
        classes: ["GPT2LMHeadModel", "GPT2Model"],
        family: None,
        default_tokens: Some([50256; 2]),
    },
    Kind {
        name: "llama",
        classes: ["LlamaForCausalLM", "LlamaModel"],
        family: Some(llama::LLAMA),
        default_tokens: Some([1, 2]),
    },
    Kind {
        name: "mistral",
        classes: ["MistralForCausalLM", "MistralModel"],
        family: Some(llama::MISTRAL),
        default_tokens: Some([1, 2]),
    },
    Kind {
        name: "qwen2",
        classes: ["Qwen2ForCausalLM", "Qwen2Model"],
        family: Some(llama::QWEN2),
        default_tokens: None,
    },
    Kind {
        name: "qwen3",
        classes: ["Qwen3ForCausalLM", "Qwen3Model"],
        family: Some(llama::QWEN3),
        default_tokens: None,
    },
];

/// A model's parsed `config.json`: its type and its sizes.
#[derive(Clone, Debug)]
pub struct Architecture {
    network: Network,
    /// An index into [`KINDS`].
    kind: usize,
    keys: Keys,
}

impl Architecture {
    /// Reads and parses the `config.json` in `folder`. It fails if there is none, or as
    /// [`Architecture::parse`] does.
    pub fn read(folder: &Path) -> Result<Self> {
        if !folder.is_dir() {
            let reason = if folder.exists() { "it is not a folder" } else { "no such folder" };
            return Err(Error::invalid(folder.display(), reason));
        }
        let text = read_text(folder, CONFIG)?
            .ok_or_else(|| Error::invalid(folder.display(), format_args!("it has no {CONFIG}")))?;
        Self::parse(&text).map_err(|error| Error::invalid(folder.join(CONFIG).display(), error))
    }

    /// Parses the text of a `config.json`. It fails unless the model is a GPT-2, Llama, Mistral,
    /// Qwen2 or Qwen3. A key that would change the result and is not implemented is an error that
    /// names it.
    pub fn parse(text: &str) -> Result<Self> {
        let keys = Keys::parse(text)?;
        let kind = kind_of(&keys)?;
        keys.require_plain([
            ("add_cross_attention", json!(false)),
            ("pruned_heads", json!({})),
            ("auto_map", json!(null)),
            ("quantization_config", json!(null)),
        ])?;
        let network = match &KINDS[kind].family {
            Some(family) => Network::Llama(llama::parse(&keys, family)?),
            None => Network::Gpt2(gpt2::parse(&keys)?),
        };
        Ok(Self { network, kind, keys })
    }

    /// That of `gpt-tiny` at any size.
    pub(super) fn over_bytes(gpt: &Gpt) -> Result<Self> {
        gpt.validate(1)?;
        Self::parse(&gpt2::over_bytes(gpt).to_string())
    }

    /// Returns the model's sizes, from which its layers are built.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Returns the `model_type` of `config.json`, such as `qwen3`.
    pub fn model_type(&self) -> &'static str {
        KINDS[self.kind].name
    }

    /// The keys, with the class's own first and last token where the file leaves them out.
    pub(super) fn keys_with_default_tokens(&self) -> Keys {
        let mut keys = self.keys.clone();
        let defaults = KINDS[self.kind].default_tokens.into_iter().flatten();
        for (name, token) in ["bos_token_id", "eos_token_id"].into_iter().zip(defaults) {
            keys.0.entry(name).or_insert(token.into());
        }
        keys
    }

    /// Returns the text of a `config.json` for weights stored in `dtype`. It keeps every key that
    /// was read, except those that say how the weights are stored.
    pub fn to_json(&self, dtype: DType) -> String {
        let mut keys = self.keys.0.clone();
        keys.retain(|key, _| !["torch_dtype", "transformers_weights"].contains(&key.as_str()));
        let dtype = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        keys.insert("dtype".into(), dtype.into());
        keys.insert("model_type".into(), self.model_type().into());
        keys.insert("architectures".into(), json!([KINDS[self.kind].classes[0]]));
        format!("{:#}\n", Value::Object(keys))
    }
}

/// By `model_type`, or if that is missing, by `architectures`.
fn kind_of(keys: &Keys) -> Result<usize> {
    let name: Option<String> = keys.get(&["model_type"], None)?;
    let classes: Vec<String> = keys.list("architectures")?;
    let found = match (&name, classes.first()) {
        (Some(name), _) => KINDS.iter().position(|kind| kind.name == name),
        (None, Some(class)) => KINDS.iter().position(|kind| kind.classes.contains(&class.as_str())),
        (None, None) => None,
    };
    let Some(index) = found else {
        let known = KINDS.map(|kind| format!("`{}`", kind.name)).join(", ");
        let reason = match name {
            Some(name) => format!("`{name}` is not supported, only {known}"),
            None => format!("it is missing, and must be one of {known}"),
        };
        return Err(Error::invalid("model_type", reason));
    };
    let own = KINDS[index].classes;
    // The first conversions of Llama spell it `LLaMA`.
    match classes.iter().find(|class| !own.iter().any(|own| own.eq_ignore_ascii_case(class))) {
        Some(class) => {
            let reason = format_args!("`{class}` is not supported, only `{}`", own[0]);
            Err(Error::invalid("architectures", reason))
        }
        None => Ok(index),
    }
}
