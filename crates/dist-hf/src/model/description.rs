//! All of a model but its weights, in a folder or in a checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{DType, Error, Result};
use dist_nn::Gpt;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Architecture, Generation, Network};
use crate::files::{
    CHAT_TEMPLATE, COMPANIONS, CONFIG, GENERATION_CONFIG, SENTENCEPIECE, TOKENIZER,
    TOKENIZER_CONFIG, TOOL_TEMPLATE, read_text,
};
use crate::keys::Keys;
use crate::tokenizer::Tokenizer;
use crate::write::replace;

/// The value in a checkpoint that holds the files beside `tokenizer.json` which bear on the tokenizer.
const TOKENIZER_SETTINGS: &str = "tokenizer_settings";

/// All of a language model but its weights: the architecture, the tokenizer, and the settings for
/// generation.
#[derive(Clone)]
pub struct Description {
    architecture: Architecture,
    tokenizer: Tokenizer,
    generation: Generation,
    /// The text of each file by its name, `config.json` too.
    files: BTreeMap<String, String>,
    /// A file that an export passes on, and that nothing here reads.
    sentencepiece: Option<PathBuf>,
    /// False in a run that version 0.1.0 began, whose tokenizer is `tokenizer.json` alone.
    applies_settings: bool,
}

impl std::fmt::Debug for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Description").field("network", self.network()).finish_non_exhaustive()
    }
}

/// The text files that go with a model, but for `config.json`.
fn text_files() -> impl Iterator<Item = &'static str> {
    COMPANIONS.into_iter().chain([TOOL_TEMPLATE, TOKENIZER])
}

impl Description {
    /// An error names the file that is at fault.
    fn new(
        architecture: Architecture,
        mut files: BTreeMap<String, String>,
        applies_settings: bool,
    ) -> Result<Self> {
        let vocabulary = architecture.network().vocabulary();
        files.insert(CONFIG.into(), architecture.to_json(DType::F32));
        let tokenizer = match applies_settings {
            true => Tokenizer::from_files(&files)?,
            false => Tokenizer::from_files_without_settings(&files)?,
        };
        let (name, keys) = match files.get(GENERATION_CONFIG) {
            Some(json) => (GENERATION_CONFIG, Keys::parse(json)),
            None => (CONFIG, Ok(architecture.keys_with_default_tokens())),
        };
        let generation = keys.and_then(|keys| Generation::parse(&keys, vocabulary));
        let generation = generation.map_err(|error| Error::invalid(name, error))?;
        Ok(Self {
            architecture,
            tokenizer,
            generation,
            files,
            sentencepiece: None,
            applies_settings,
        })
    }

    /// Describes `gpt` as a model whose tokens are the 256 bytes. It fails if `gpt` has an invalid
    /// setting.
    pub fn over_bytes(gpt: &Gpt) -> Result<Self> {
        // GPT-2's own class would add an end-of-text token, which this model lacks.
        let settings =
            json!({"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": gpt.context});
        let files = [
            (TOKENIZER_CONFIG.into(), format!("{settings:#}\n")),
            (TOKENIZER.into(), Tokenizer::bytes_json()),
        ];
        Self::new(Architecture::over_bytes(gpt)?, files.into(), true)
    }

    /// Reads the description of the model in `folder`. If the `adapter`'s folder has a tokenizer, a
    /// chat template or settings for generation of its own, those are used instead.
    pub fn read(folder: &Path, adapter: Option<&Path>) -> Result<Self> {
        let architecture = Architecture::read(folder)?;
        let with = |name: &str| adapter.filter(|it| it.join(name).exists()).unwrap_or(folder);
        let mut files = BTreeMap::new();
        for name in text_files() {
            let source = match name {
                GENERATION_CONFIG => with(name),
                CHAT_TEMPLATE if with(name) != folder => with(name),
                _ => with(TOKENIZER),
            };
            files.extend(read_text(source, name)?.map(|text| (name.into(), text)));
        }
        let description = Self::new(architecture, files, true);
        let description =
            description.map_err(|error| Error::invalid(with(TOKENIZER).display(), error))?;
        let sentencepiece = Some(with(TOKENIZER).join(SENTENCEPIECE)).filter(|path| path.is_file());
        Ok(Self { sentencepiece, ..description })
    }

    fn with_files(&self, files: BTreeMap<String, String>, applies_settings: bool) -> Result<Self> {
        let changed = Self::new(self.architecture.clone(), files, applies_settings)?;
        Ok(Self { sentencepiece: self.sentencepiece.clone(), ..changed })
    }

    /// Returns a copy whose tokenizer is `tokenizer.json` alone, as
    /// [`Tokenizer::from_files_without_settings`] builds it. It serves to resume a checkpoint for
    /// which [`Description::has_tokenizer_settings`] is false.
    pub fn without_tokenizer_settings(&self) -> Result<Self> {
        self.with_files(self.files.clone(), false)
    }

    /// Returns a copy whose chat template is the Jinja source `template`, for conversations with or
    /// without tools.
    pub fn with_chat_template(&self, template: &str) -> Result<Self> {
        let mut files = self.files.clone();
        files.remove(TOOL_TEMPLATE);
        files.insert(CHAT_TEMPLATE.into(), template.into());
        // Older tools read only this file's template, and must not find one that is out of date.
        if let Some(text) = files.get_mut(TOKENIZER_CONFIG) {
            let mut settings = Keys::parse(text)?.0;
            if settings.contains_key("chat_template") {
                settings.insert("chat_template".into(), template.into());
                *text = format!("{:#}\n", Value::Object(settings));
            }
        }
        self.with_files(files, self.applies_settings)
    }

    /// Adds `tokens` to those at which generation stops, here and in the exported
    /// `generation_config.json`. A model that has learned to chat needs that for the tokens that
    /// end a turn.
    pub fn add_stop_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let ends = &mut self.generation.ends;
        let new = Vec::from_iter(tokens.iter().filter(|token| !ends.contains(token)));
        if new.is_empty() {
            return Ok(());
        }
        ends.extend(new);
        let mut keys = match self.files.get(GENERATION_CONFIG) {
            Some(json) => Keys::parse(json)?.0,
            None => self
                .generation
                .start
                .map(|it| ("bos_token_id".into(), it.into()))
                .into_iter()
                .collect(),
        };
        // With this key, `transformers` may make the settings afresh from `config.json`.
        keys.remove("_from_model_config");
        keys.insert("eos_token_id".into(), json!(ends));
        self.files.insert(GENERATION_CONFIG.into(), format!("{:#}\n", Value::Object(keys)));
        Ok(())
    }

    /// Returns the model's parsed `config.json`.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Returns the model's sizes, from which its layers are built.
    pub fn network(&self) -> &Network {
        self.architecture.network()
    }

    /// Returns the model's tokenizer, which also has its chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Returns the settings that say where generated text starts and stops.
    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    /// Fails if any of `tokens` is outside the model's vocabulary, which means that the tokenizer
    /// does not fit the model.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.network().vocabulary();
        tokens.iter().find(|&&token| token as usize >= vocabulary).map_or(Ok(()), |token| {
            let reason = format_args!("it gave token {token}, and vocab_size is {vocabulary}");
            Err(Error::invalid("the tokenizer does not fit the model", reason))
        })
    }

    /// Lists the names of the files that an export writes or removes beside the weights.
    pub fn file_names() -> impl Iterator<Item = &'static str> {
        [CONFIG, SENTENCEPIECE].into_iter().chain(text_files())
    }

    /// Writes every file but `config.json`, over those of any model that the folder held.
    pub(super) fn write_side_files(&self, folder: &Path) -> Result<()> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|error| Error::invalid(path.display(), error))
        };
        let sentencepiece = self.sentencepiece.as_ref().map(read).transpose()?;
        replace(&folder.join(SENTENCEPIECE), sentencepiece.as_deref())?;
        text_files().try_for_each(|name| {
            replace(&folder.join(name), self.files.get(name).map(String::as_bytes))
        })
    }

    /// Returns whether `checkpoint` holds the tokenizer's settings, such as
    /// `tokenizer_config.json`. If not, its run tokenizes with `tokenizer.json` alone.
    pub fn has_tokenizer_settings(checkpoint: &Restore<'_>) -> bool {
        matches!(checkpoint.optional_value::<IgnoredAny>(TOKENIZER_SETTINGS), Ok(Some(_)))
    }

    /// Adds the configuration, the tokenizer and the settings for generation to the snapshot `to`,
    /// so that text can be generated from the checkpoint alone.
    pub fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        for name in [CONFIG, GENERATION_CONFIG] {
            self.files.get(name).map_or(Ok(()), |text| to.value(name, text))?;
        }
        if self.applies_settings {
            let names =
                Tokenizer::FILES.into_iter().filter(|name| ![CONFIG, TOKENIZER].contains(name));
            let files = names.filter_map(|name| self.files.get_key_value(name));
            to.value(TOKENIZER_SETTINGS, &BTreeMap::from_iter(files))?;
        }
        let json = self.files[TOKENIZER].as_bytes();
        to.tensor(TOKENIZER, &[json.len()], Placement::Replicated, json)
    }

    /// Reads the description that [`Description::save`] put in a checkpoint, or returns `None` if
    /// the checkpoint has none.
    pub fn load(from: &Restore<'_>) -> Result<Option<Self>> {
        let Some(config) = from.optional_value::<String>(CONFIG)? else { return Ok(None) };
        let Some(saved) = from.describe(TOKENIZER)? else { return Ok(None) };
        let mut json = vec![0; saved.shape.iter().product()];
        from.tensor(TOKENIZER, &saved.shape, &Placement::Replicated, &mut json)?;
        let settings = from.optional_value::<BTreeMap<String, String>>(TOKENIZER_SETTINGS)?;
        let applies_settings = settings.is_some();
        let mut files = settings.unwrap_or_default();
        files.insert(TOKENIZER.into(), String::from_utf8(json).map_err(Error::external)?);
        files.extend(
            from.optional_value(GENERATION_CONFIG)?.map(|text| (GENERATION_CONFIG.into(), text)),
        );
        Self::new(Architecture::parse(&config)?, files, applies_settings).map(Some)
    }
}
