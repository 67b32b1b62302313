//! From a model's files to its tokenizer.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use dist_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::boundaries::Boundaries;
use super::class::{Class, model_type};
use super::settings::{Settings, in_file, keys_of};
use super::{Parts, Tokenizer};
use crate::files::{
    ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG,
    TOOL_TEMPLATE, read_text,
};
use crate::keys::Keys;

/// The least [`Parts::reach`].
const MIN_REACH: usize = 32;

impl Tokenizer {
    /// The names of the files that a tokenizer is built from. Only `tokenizer.json` is required.
    pub const FILES: [&str; 7] = [
        CONFIG,
        TOKENIZER,
        TOKENIZER_CONFIG,
        SPECIAL_TOKENS,
        ADDED_TOKENS,
        CHAT_TEMPLATE,
        TOOL_TEMPLATE,
    ];

    /// Reads the tokenizer of the model in `folder`, like `AutoTokenizer.from_pretrained`. It fails
    /// if the folder has no `tokenizer.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut files = BTreeMap::new();
        for name in Self::FILES {
            files.extend(read_text(folder, name)?.map(|text| (name.into(), text)));
        }
        Self::from_files(&files).map_err(|error| match folder.is_dir() {
            true => Error::invalid(folder.display(), error),
            false => Error::invalid(folder.display(), "no such folder"),
        })
    }

    /// Builds a tokenizer from the text of each of a model's [files](Self::FILES), by its name.
    /// Other files are ignored. An error names the file that is at fault.
    pub fn from_files(files: &BTreeMap<String, String>) -> Result<Self> {
        Self::build(files, true)
    }

    /// Builds a tokenizer from the `tokenizer.json` among `files` as it is, with no settings from
    /// `tokenizer_config.json` and no end-of-text token. Its ids may differ from `transformers`',
    /// so prefer [`Tokenizer::from_files`].
    pub fn from_files_without_settings(files: &BTreeMap<String, String>) -> Result<Self> {
        Self::build(files, false)
    }

    /// Returns the tokenizer whose tokens are the 256 bytes. It has no special tokens.
    pub fn bytes() -> Self {
        Self(Arc::new(Parts::of_bytes()))
    }

    /// Returns the text of a `tokenizer.json` for [`Tokenizer::bytes`]: GPT-2's byte-level BPE,
    /// with no merges.
    pub fn bytes_json() -> String {
        // GPT-2 writes a visible Latin-1 byte as itself, and the others as U+0100 and up.
        let mut stand_ins = '\u{100}'..;
        let letter = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some((char::from(byte), byte)),
            _ => Some((stand_ins.next()?, byte)),
        };
        let vocabulary: BTreeMap<_, _> = (0..=u8::MAX).filter_map(letter).collect();
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model})
            .to_string()
    }

    fn build(files: &BTreeMap<String, String>, applies_settings: bool) -> Result<Self> {
        let hint = "transformers' AutoTokenizer writes one with save_pretrained";
        let json = files.get(TOKENIZER);
        let json = json.ok_or_else(|| Error::external(format!("it has no {TOKENIZER}; {hint}")))?;
        let config = with_defaults(keys_of(files, CONFIG)?);
        let vocabulary = config.get(&["vocab_size"], usize::MAX).map_err(in_file(CONFIG))?;
        let keys = match applies_settings {
            true => keys_of(files, TOKENIZER_CONFIG)?,
            false => Keys::default(),
        };
        let templates = chat_templates(files, &keys).map_err(in_file(TOKENIZER_CONFIG))?;
        let mut parts = Parts { templates, ..Parts::of_bytes() };
        if vocabulary == 256 && *json == Self::bytes_json() {
            return Ok(Self(Arc::new(parts)));
        }

        let class = Class::choose(&keys, &config, json).map_err(in_file(TOKENIZER_CONFIG))?;
        let settings = applies_settings.then(|| Settings::parse(keys, files, class)).transpose()?;
        let (mut learned, boundaries) =
            parse(json, settings.as_ref()).map_err(in_file(TOKENIZER))?;
        if let Some(settings) = settings {
            let named = settings.add_tokens(&mut learned)?;
            let listed = config.tokens("eos_token_id", vocabulary).map_err(in_file(CONFIG))?;
            let mut ends = named.into_iter().chain(listed);
            parts.end_of_text = ends.find(|&token| (token as usize) < vocabulary);
            parts.named_tokens = settings.named_tokens();
        }
        let added = learned.get_added_vocabulary().get_vocab().keys();
        parts.reach = added.map(|content| 2 * content.len()).fold(MIN_REACH, usize::max);
        parts.boundaries = boundaries;
        parts.learned = Some(learned);

        let mut hash = blake3::Hasher::new();
        hash.update(format!("{class:?} {applies_settings} {:?}", parts.end_of_text).as_bytes());
        for name in [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS] {
            hash.update(blake3::hash(files.get(name).map_or(&[], String::as_bytes)).as_bytes());
        }
        parts.fingerprint = hash.finalize().to_string();
        Ok(Self(Arc::new(parts)))
    }
}

impl Parts {
    fn of_bytes() -> Self {
        Self {
            learned: None,
            boundaries: Boundaries::Unsplit(Default::default()),
            reach: MIN_REACH,
            end_of_text: None,
            named_tokens: BTreeMap::new(),
            templates: BTreeMap::new(),
            fingerprint: "bytes".into(),
        }
    }
}

/// `config.json` with the values that `transformers` leaves out of it because they are its defaults.
fn with_defaults(mut config: Keys) -> Keys {
    let (vocabulary, end) = match model_type(&config) {
        Some("gpt2") => (50257, 50256),
        Some("llama" | "mistral") => (32000, 2),
        _ => return config,
    };
    config.0.entry("vocab_size").or_insert(vocabulary.into());
    config.0.entry("eos_token_id").or_insert(end.into());
    config
}

fn parse(json: &str, settings: Option<&Settings>) -> Result<(tokenizers::Tokenizer, Boundaries)> {
    let mut file = Value::Object(Keys::parse(json)?.0);
    // The first two are left over from the last batch that it encoded, and would cut or pad the
    // text. The third would encode it differently on each rank.
    for setting in ["/truncation", "/padding", "/model/dropout"] {
        file.pointer_mut(setting).map(Value::take);
    }
    if let Some(settings) = settings {
        settings.rebuild(&mut file);
    }
    let boundaries = Boundaries::of(&file);
    let json = file.to_string();
    drop(file);
    Ok((tokenizers::Tokenizer::from_bytes(json).map_err(Error::external)?, boundaries))
}

/// The templates by name. Those in files of their own hide those in `tokenizer_config.json`.
fn chat_templates(
    files: &BTreeMap<String, String>,
    settings: &Keys,
) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    const KEY: &str = "chat_template";

    let in_files = [("default", CHAT_TEMPLATE), ("tool_use", TOOL_TEMPLATE)].into_iter();
    let in_files =
        in_files.filter_map(|(name, file)| Some((name.into(), files.get(file)?.clone())));
    let in_files = BTreeMap::from_iter(in_files);
    Ok(match settings.0.get(KEY) {
        _ if !in_files.is_empty() => in_files,
        Some(Value::String(only)) => [("default".into(), only.clone())].into(),
        Some(Value::Object(_)) => settings.get(&[KEY], BTreeMap::new())?,
        _ => settings.list::<Named>(KEY)?.into_iter().map(|it| (it.name, it.template)).collect(),
    })
}
