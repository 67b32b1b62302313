//! A GPT-2 as Hugging Face keeps it: a folder of `config.json`, `tokenizer.json` and safetensors.

mod architecture;
pub(crate) mod export;
mod tokenizer;
mod weights;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Error, Result};
use dist_nn::Gpt;
use serde_json::json;

pub(crate) use self::architecture::Architecture;
pub(crate) use self::tokenizer::Tokenizer;
pub(crate) use self::weights::{FILE as WEIGHTS_FILE, Pretrained, exported_name};
use crate::at_path;

pub(crate) const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Files that only other programs read, and that an export passes on.
const COMPANIONS: [&str; 7] = [
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
    "chat_template.jinja",
];

/// All of a GPT-2 but its weights.
pub(crate) struct Description {
    pub(crate) architecture: Architecture,
    pub(crate) tokenizer: Tokenizer,
    tokenizer_json: String,
    companions: BTreeMap<&'static str, String>,
}

impl Description {
    /// That of `gpt-tiny` at any size.
    pub(crate) fn over_bytes(gpt: &Gpt) -> Result<Self> {
        // GPT-2's own class would add an end-of-text token, which this model lacks.
        let settings =
            json!({"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": gpt.context});
        Ok(Self {
            architecture: Architecture::over_bytes(gpt)?,
            tokenizer: Tokenizer::Bytes,
            tokenizer_json: Tokenizer::bytes_json(),
            companions: [(TOKENIZER_CONFIG, format!("{settings:#}\n"))].into(),
        })
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let architecture = read_architecture(folder)?;
        let hint = "; transformers' AutoTokenizer writes one with save_pretrained";
        let tokenizer_json = read_text(folder, TOKENIZER)?.ok_or_else(|| {
            Error::invalid(folder.display(), format_args!("it has no {TOKENIZER}{hint}"))
        })?;
        let tokenizer = Tokenizer::parse(&tokenizer_json, architecture.gpt.vocabulary)
            .map_err(|error| Error::invalid(folder.join(TOKENIZER).display(), error))?;
        let mut companions = BTreeMap::new();
        for name in COMPANIONS {
            companions.extend(read_text(folder, name)?.map(|text| (name, text)));
        }
        Ok(Self { architecture, tokenizer, tokenizer_json, companions })
    }

    /// Adds what a checkpoint needs to write text by itself.
    pub(crate) fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let json = self.tokenizer_json.as_bytes();
        to.value(CONFIG, &self.architecture.to_json())?;
        to.tensor(TOKENIZER, &[json.len()], Placement::Replicated, json)
    }

    /// The reverse of [`Description::save`], if that was called.
    pub(crate) fn load(from: &Restore<'_>) -> Result<Option<Self>> {
        let (Some(config), Some(saved)) =
            (from.optional_value::<String>(CONFIG)?, from.describe(TOKENIZER)?)
        else {
            return Ok(None);
        };
        let mut json = vec![0; saved.shape.iter().product()];
        from.tensor(TOKENIZER, &saved.shape, &Placement::Replicated, &mut json)?;
        let tokenizer_json = String::from_utf8(json).map_err(Error::external)?;
        let architecture = Architecture::parse(&config)?;
        let tokenizer = Tokenizer::parse(&tokenizer_json, architecture.gpt.vocabulary)?;
        Ok(Some(Self { architecture, tokenizer, tokenizer_json, companions: BTreeMap::new() }))
    }

    /// Fails if the tokenizer gave a token that the model has no embedding for.
    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.architecture.gpt.vocabulary;
        tokens.iter().find(|&&token| token as usize >= vocabulary).map_or(Ok(()), |token| {
            let reason = format_args!("it gave token {token}, and vocab_size is {vocabulary}");
            Err(Error::invalid("the tokenizer does not fit the model", reason))
        })
    }
}

pub(crate) fn read_architecture(folder: &Path) -> Result<Architecture> {
    if !folder.is_dir() {
        let reason = "no such folder; a model from a hub must be downloaded first";
        return Err(Error::invalid(
            folder.display(),
            if folder.exists() { "it is not a folder" } else { reason },
        ));
    }
    let text = read_text(folder, CONFIG)?
        .ok_or_else(|| Error::invalid(folder.display(), format_args!("it has no {CONFIG}")))?;
    Architecture::parse(&text).map_err(|error| Error::invalid(folder.join(CONFIG).display(), error))
}

fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let path = folder.join(name);
    let refuse = |reason| Err(Error::invalid(path.display(), reason));
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(entry) if !entry.is_file() => return refuse("it is not a regular file"),
        _ => {}
    }
    let text = std::fs::read_to_string(&path).map_err(at_path(&path))?;
    if text.starts_with("version https://git-lfs") {
        return refuse("it is a Git LFS pointer; `git lfs pull` fetches the real file");
    }
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}
