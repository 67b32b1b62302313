//! What `transformers`' `AutoTokenizer` takes from the files beside `tokenizer.json`.

use std::collections::BTreeMap;

use dist_core::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::keys::Keys;
use super::{ADDED_TOKENS, Companions, SPECIAL_TOKENS, TOKENIZER_CONFIG};

/// The roles of special tokens, in the order in which those that are new get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The roles that `GPT2Tokenizer` gives to [`END_OF_TEXT`] unless a file says otherwise.
const GPT2_ROLES: [&str; 3] = ["bos_token", "eos_token", "unk_token"];
const END_OF_TEXT: &str = "<|endoftext|>";
/// The keys that list special tokens with no role, by their new name and their old one.
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const DECODER: &str = "added_tokens_decoder";

/// A token as the files declare it: its text alone, or its text and how that is matched.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its `content`")]
enum Declared {
    Text(String),
    Object {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        #[serde(default)]
        special: bool,
    },
}

impl Declared {
    fn into_token(self, is_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_special),
            Self::Object { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = special || is_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

/// `add_bos_token` and `add_eos_token` are not among these: where there is a `tokenizer.json`,
/// `transformers` too goes by the post-processor in it.
pub(super) struct TokenizerSettings {
    is_gpt2_class: bool,
    add_prefix_space: bool,
    split_special_tokens: bool,
    /// The tokens that are declared with an id, by that id.
    numbered: BTreeMap<u32, AddedToken>,
    /// Whether `numbered` also overrides how the tokens of `tokenizer.json` are matched.
    overrides: bool,
    special: Vec<AddedToken>,
    /// The `eos_token`, if a file names one.
    end: Option<String>,
    /// Whether no file mentions `eos_token`, so that the class's own applies.
    has_default_end: bool,
}

impl TokenizerSettings {
    /// `config` is the model's `config.json`. An error names the file that is at fault.
    pub(super) fn parse(companions: &Companions, config: &Keys) -> Result<Self> {
        let in_file = |name: &'static str| move |error| Error::invalid(name, error);
        let keys_of = |name: &'static str| match companions.get(name) {
            Some(json) => Keys::parse(json).map_err(in_file(name)),
            None => Ok(Keys::default()),
        };
        let mut keys = keys_of(TOKENIZER_CONFIG)?;
        // The two older files count only if the newer key is absent.
        if keys.0.contains_key(DECODER) {
            return Self::from_keys(keys, config).map_err(in_file(TOKENIZER_CONFIG));
        }
        let older = keys_of(SPECIAL_TOKENS)?;
        special_tokens(&older).map_err(in_file(SPECIAL_TOKENS))?;
        for (key, value) in older.0 {
            match (keys.0.get_mut(&key), value) {
                (Some(Value::Array(listed)), Value::Array(more)) => listed.extend(more),
                (_, value) => _ = keys.0.insert(key, value),
            }
        }
        let mut settings = Self::from_keys(keys, config).map_err(in_file(TOKENIZER_CONFIG))?;
        let added = keys_of(ADDED_TOKENS)?;
        for content in added.0.keys() {
            let id = added.get(&[content], 0).map_err(in_file(ADDED_TOKENS))?;
            let is_special = settings.special.iter().any(|token| token.content == *content);
            settings.numbered.insert(id, AddedToken::from(content, is_special));
        }
        Ok(settings)
    }

    fn from_keys(mut keys: Keys, config: &Keys) -> Result<Self> {
        let class = keys.get::<Option<String>>(&["tokenizer_class"], None)?;
        let class = class.or(config.get(&["tokenizer_class"], None)?);
        let is_gpt2_class = class.is_none_or(|it| it.trim_end_matches("Fast") == "GPT2Tokenizer");
        let has_default_end = is_gpt2_class && !keys.0.contains_key("eos_token");
        let end = keys.get::<Option<Declared>>(&["eos_token"], None)?;
        if is_gpt2_class {
            for role in GPT2_ROLES {
                keys.0.entry(role).or_insert(END_OF_TEXT.into());
            }
        }
        let flag = |name| keys.get::<Option<bool>>(&[name], None).map(Option::unwrap_or_default);
        let numbered: BTreeMap<u32, Declared> = keys.get(&[DECODER], BTreeMap::new())?;
        Ok(Self {
            is_gpt2_class,
            add_prefix_space: flag("add_prefix_space")?,
            split_special_tokens: flag("split_special_tokens")?,
            numbered: numbered.into_iter().map(|(id, it)| (id, it.into_token(false))).collect(),
            overrides: keys.0.contains_key(DECODER),
            special: special_tokens(&keys)?,
            end: end.map(|token| token.into_token(true).content),
            has_default_end,
        })
    }

    /// Makes `tokenizer` give the ids that `transformers` gives, and returns its end-of-text token.
    pub(super) fn apply(self, tokenizer: &mut tokenizers::Tokenizer) -> Result<Option<u32>> {
        if self.is_gpt2_class && is_byte_level_bpe(tokenizer) {
            // That class takes the vocabulary and the merges from the file, and brings the rest.
            tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(Error::external)?;
            let splitter = ByteLevel::default().add_prefix_space(self.add_prefix_space);
            tokenizer.with_pre_tokenizer(Some(splitter));
        }
        tokenizer.set_encode_special_tokens(self.split_special_tokens);

        // As in transformers, a new token gets the next free id, whichever one it is declared with.
        let numbered = self.numbered.into_values();
        let numbered = numbered.filter(|token| self.overrides || !is_added(tokenizer, token));
        let numbered: Vec<_> = numbered.map(|it| marked(it, &self.special)).collect();
        tokenizer.add_tokens(numbered).map_err(Error::external)?;

        // A token that only the class asks for is not one that the model has learned to end with.
        let default_end = tokenizer.token_to_id(END_OF_TEXT).filter(|_| self.has_default_end);
        let special: Vec<_> =
            self.special.into_iter().filter(|token| !is_added(tokenizer, token)).collect();
        tokenizer.add_tokens(special).map_err(Error::external)?;
        Ok(self.end.and_then(|content| tokenizer.token_to_id(&content)).or(default_end))
    }
}

/// The tokens with a standard role, then those with one such as `image_token`, then the listed ones.
fn special_tokens(keys: &Keys) -> Result<Vec<AddedToken>> {
    let own_roles = keys.0.iter().filter(|(key, value)| {
        let is_token = value.is_string() || value.is_object();
        is_token && key.ends_with("_token") && !ROLES.contains(&key.as_str())
    });
    let mut declared: Vec<Declared> = Vec::new();
    for role in ROLES.into_iter().chain(own_roles.map(|(key, _)| key.as_str())) {
        declared.extend(keys.get::<Option<Declared>>(&[role], None)?);
    }
    for name in LISTS {
        if keys.0.get(name).is_some_and(Value::is_object) {
            let by_role: BTreeMap<String, Declared> = keys.get(&[name], BTreeMap::new())?;
            declared.extend(by_role.into_values());
        } else {
            declared.extend(keys.list::<Declared>(name)?);
        }
    }
    Ok(declared.into_iter().map(|token| token.into_token(true)).collect())
}

/// `token`, which is special if any of `special` has its text.
fn marked(mut token: AddedToken, special: &[AddedToken]) -> AddedToken {
    token.special |= special.iter().any(|other| other.content == token.content);
    token
}

fn is_added(tokenizer: &tokenizers::Tokenizer, token: &AddedToken) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content)
}

fn is_byte_level_bpe(tokenizer: &tokenizers::Tokenizer) -> bool {
    let steps = match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        only => only.map(std::slice::from_ref).unwrap_or_default(),
    };
    matches!(tokenizer.get_model(), ModelWrapper::BPE(_))
        && steps.iter().any(|step| matches!(step, PreTokenizerWrapper::ByteLevel(_)))
}
