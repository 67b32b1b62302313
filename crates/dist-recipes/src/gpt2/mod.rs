//! A GPT-2 as Hugging Face keeps it: a folder of `config.json`, `tokenizer.json` and safetensors.

mod architecture;
pub(crate) mod export;
mod generation;
mod keys;
mod tokenizer;
mod tokenizer_settings;
mod weights;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Error, Result};
use dist_nn::Gpt;
use serde::de::IgnoredAny;
use serde_json::json;

pub(crate) use self::architecture::Architecture;
use self::generation::Generation;
use self::keys::Keys;
pub(crate) use self::tokenizer::Tokenizer;
use self::tokenizer_settings::TokenizerSettings;
pub(crate) use self::weights::{FILE as WEIGHTS_FILE, Pretrained, exported_name};
use crate::at_path;
use crate::encoding::to_utf8;

pub(crate) const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// The files that a model may lack, and that an export passes on.
const COMPANIONS: [&str; 7] = [
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "vocab.json",
    "merges.txt",
    GENERATION_CONFIG,
    "chat_template.jinja",
];
/// The value in a checkpoint that holds the companions which bear on the tokenizer.
const TOKENIZER_SETTINGS: &str = "tokenizer_settings";
/// The most that one of a model's text files may hold. The largest tokenizers have a tenth of it.
const MAX_TEXT_BYTES: u64 = 512 << 20;

/// The text of each of the [`COMPANIONS`] that a model has.
type Companions = BTreeMap<&'static str, String>;

/// All of a GPT-2 but its weights.
pub(crate) struct Description {
    pub(crate) architecture: Architecture,
    pub(crate) tokenizer: Tokenizer,
    /// The token that ends each document of the training data.
    pub(crate) end_of_text: Option<u32>,
    pub(crate) generation: Generation,
    tokenizer_json: String,
    companions: Companions,
    /// False in a run that version 0.1.0 began, whose tokenizer is `tokenizer.json` alone.
    applies_settings: bool,
}

impl Description {
    /// An error names the file that is at fault.
    fn new(
        architecture: Architecture,
        tokenizer_json: String,
        companions: Companions,
        applies_settings: bool,
    ) -> Result<Self> {
        let in_file = |name: &'static str| move |error| Error::invalid(name, error);
        let vocabulary = architecture.gpt.vocabulary;
        let config = architecture.keys_with_default_tokens();
        let mut tokenizer =
            Tokenizer::parse(&tokenizer_json, vocabulary).map_err(in_file(TOKENIZER))?;
        let mut end_of_text = None;
        if applies_settings && let Tokenizer::Learned(tokenizer) = &mut tokenizer {
            let named = TokenizerSettings::parse(&companions, &config)?.apply(tokenizer)?;
            let listed = config.tokens("eos_token_id", vocabulary).map_err(in_file(CONFIG))?;
            end_of_text = named.into_iter().chain(listed).find(|&it| (it as usize) < vocabulary);
        }
        let generation = match companions.get(GENERATION_CONFIG) {
            Some(json) => Keys::parse(json)
                .and_then(|keys| Generation::parse(&keys, vocabulary))
                .map_err(in_file(GENERATION_CONFIG))?,
            None => Generation::parse(&config, vocabulary).map_err(in_file(CONFIG))?,
        };
        Ok(Self {
            architecture,
            tokenizer,
            end_of_text,
            generation,
            tokenizer_json,
            companions,
            applies_settings,
        })
    }

    /// That of `gpt-tiny` at any size.
    pub(crate) fn over_bytes(gpt: &Gpt) -> Result<Self> {
        // GPT-2's own class would add an end-of-text token, which this model lacks.
        let settings =
            json!({"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": gpt.context});
        let companions = [(TOKENIZER_CONFIG, format!("{settings:#}\n"))].into();
        Self::new(Architecture::over_bytes(gpt)?, Tokenizer::bytes_json(), companions, true)
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let architecture = read_architecture(folder)?;
        let hint = "; transformers' AutoTokenizer writes one with save_pretrained";
        let tokenizer_json = read_text(folder, TOKENIZER)?.ok_or_else(|| {
            Error::invalid(folder.display(), format_args!("it has no {TOKENIZER}{hint}"))
        })?;
        let mut companions = BTreeMap::new();
        for name in COMPANIONS {
            companions.extend(read_text(folder, name)?.map(|text| (name, text)));
        }
        Self::new(architecture, tokenizer_json, companions, true)
            .map_err(|error| Error::invalid(folder.display(), error))
    }

    /// The same model as version 0.1.0 understood it.
    pub(crate) fn without_tokenizer_settings(&self) -> Result<Self> {
        let Self { architecture, tokenizer_json, companions, .. } = self;
        Self::new(architecture.clone(), tokenizer_json.clone(), companions.clone(), false)
    }

    /// False for every checkpoint of a run that goes on as version 0.1.0 began it.
    pub(crate) fn has_tokenizer_settings(checkpoint: &Restore<'_>) -> bool {
        matches!(checkpoint.optional_value::<IgnoredAny>(TOKENIZER_SETTINGS), Ok(Some(_)))
    }

    /// Adds what a checkpoint needs to write text by itself.
    pub(crate) fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        let json = self.tokenizer_json.as_bytes();
        to.value(CONFIG, &self.architecture.to_json())?;
        if let Some(generation) = self.companions.get(GENERATION_CONFIG) {
            to.value(GENERATION_CONFIG, generation)?;
        }
        if self.applies_settings {
            let names = [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];
            let files = names.into_iter().filter_map(|name| self.companions.get_key_value(name));
            to.value(TOKENIZER_SETTINGS, &BTreeMap::from_iter(files))?;
        }
        to.tensor(TOKENIZER, &[json.len()], Placement::Replicated, json)
    }

    /// The reverse of [`Description::save`], if that was called.
    pub(crate) fn load(from: &Restore<'_>) -> Result<Option<Self>> {
        let Some(config) = from.optional_value::<String>(CONFIG)? else { return Ok(None) };
        let Some(saved) = from.describe(TOKENIZER)? else { return Ok(None) };
        let mut json = vec![0; saved.shape.iter().product()];
        from.tensor(TOKENIZER, &saved.shape, &Placement::Replicated, &mut json)?;
        let tokenizer_json = String::from_utf8(json).map_err(Error::external)?;
        let settings = from.optional_value::<BTreeMap<String, String>>(TOKENIZER_SETTINGS)?;
        let applies_settings = settings.is_some();
        let mut files = settings.unwrap_or_default();
        if let Some(generation) = from.optional_value(GENERATION_CONFIG)? {
            files.insert(GENERATION_CONFIG.into(), generation);
        }
        let companions = COMPANIONS.into_iter().filter_map(|it| Some((it, files.remove(it)?)));
        let architecture = Architecture::parse(&config)?;
        Self::new(architecture, tokenizer_json, companions.collect(), applies_settings).map(Some)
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

/// Whether a model's folder has, or an export writes, a file of this name.
pub(crate) fn is_model_file(name: &str) -> bool {
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    is_weights || export::side_files().any(|it| it == name)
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
        Ok(entry) if entry.len() > MAX_TEXT_BYTES => return refuse("it is larger than 512 MiB"),
        _ => {}
    }
    let mut text = String::new();
    File::open(&path)
        .and_then(|file| to_utf8(file).read_to_string(&mut text))
        .map_err(at_path(&path))?;
    if text.starts_with("version https://git-lfs") {
        return refuse("it is a Git LFS pointer; `git lfs pull` fetches the real file");
    }
    Ok(Some(text))
}
