//! What `transformers`' `AutoTokenizer` takes from the files beside `tokenizer.json`.

use std::collections::BTreeMap;

use dist_core::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::class::Class;
use crate::files::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::keys::Keys;

/// The roles of special tokens, in the order in which those that are new get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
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

/// A special token, with its role if it has one.
type Special = (Option<String>, AddedToken);

/// `add_bos_token` and `add_eos_token` are not among these: where there is a `tokenizer.json`,
/// `transformers` too goes by the post-processor in it.
pub(super) struct Settings {
    class: Class,
    add_prefix_space: Option<bool>,
    legacy: bool,
    split_special_tokens: bool,
    /// The tokens that are declared with an id, by that id.
    numbered: BTreeMap<u32, AddedToken>,
    /// Whether `numbered` also overrides how the tokens of `tokenizer.json` are matched.
    overrides: bool,
    special: Vec<Special>,
    /// Whether no file mentions `eos_token`, so that the class's own applies.
    has_default_end: bool,
}

/// The keys of the JSON file `name`, or none if the model lacks it. An error names the file.
pub(super) fn keys_of(files: &BTreeMap<String, String>, name: &'static str) -> Result<Keys> {
    files.get(name).map_or(Ok(Keys::default()), |json| Keys::parse(json).map_err(in_file(name)))
}

pub(super) fn in_file(name: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::invalid(name, error)
}

impl Settings {
    /// `keys` are those of `tokenizer_config.json`. An error names the file that is at fault.
    pub(super) fn parse(
        mut keys: Keys,
        files: &BTreeMap<String, String>,
        class: Class,
    ) -> Result<Self> {
        // The two older files count only if the newer key is absent.
        if keys.0.contains_key(DECODER) {
            return Self::from_keys(keys, class).map_err(in_file(TOKENIZER_CONFIG));
        }
        let older = keys_of(files, SPECIAL_TOKENS)?;
        special_tokens(&older).map_err(in_file(SPECIAL_TOKENS))?;
        for (key, value) in older.0 {
            match (keys.0.get_mut(&key), value) {
                (Some(Value::Array(listed)), Value::Array(more)) => listed.extend(more),
                (_, value) => _ = keys.0.insert(key, value),
            }
        }
        let mut settings = Self::from_keys(keys, class).map_err(in_file(TOKENIZER_CONFIG))?;
        let added = keys_of(files, ADDED_TOKENS)?;
        for content in added.0.keys() {
            let id = added.get(&[content], 0).map_err(in_file(ADDED_TOKENS))?;
            let is_special = settings.is_special(content);
            settings.numbered.insert(id, AddedToken::from(content, is_special));
        }
        Ok(settings)
    }

    fn from_keys(mut keys: Keys, class: Class) -> Result<Self> {
        let has_default_end = !keys.0.contains_key("eos_token");
        for (role, content) in class.default_tokens() {
            keys.0.entry(role).or_insert(content.into());
        }
        let flag = |name| keys.get::<Option<bool>>(&[name], None);
        let numbered: BTreeMap<u32, Declared> = keys.get(&[DECODER], BTreeMap::new())?;
        Ok(Self {
            class,
            add_prefix_space: flag("add_prefix_space")?,
            legacy: flag("legacy")?.unwrap_or_default(),
            split_special_tokens: flag("split_special_tokens")?.unwrap_or_default(),
            numbered: numbered.into_iter().map(|(id, it)| (id, it.into_token(false))).collect(),
            overrides: keys.0.contains_key(DECODER),
            special: special_tokens(&keys)?,
            has_default_end,
        })
    }

    fn is_special(&self, content: &str) -> bool {
        self.special.iter().any(|(_, token)| token.content == content)
    }

    /// The text of each special token that has a role, by that role.
    pub(super) fn named_tokens(&self) -> BTreeMap<String, String> {
        let named = |(role, token): &Special| Some((role.clone()?, token.content.clone()));
        self.special.iter().filter_map(named).collect()
    }

    /// Changes the contents of `tokenizer.json` as the tokenizer's class does.
    pub(super) fn rebuild(&self, file: &mut Value) {
        self.class.rebuild(file, self.add_prefix_space, self.legacy);
    }

    /// Adds the declared tokens to `tokenizer`, and returns its end-of-text token.
    pub(super) fn add_tokens(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<Option<u32>> {
        tokenizer.set_encode_special_tokens(self.split_special_tokens);

        // As in transformers, a new token gets the next free id, whichever one it is declared with.
        let mut numbered = Vec::from_iter(self.numbered.values().cloned());
        numbered.retain(|token| self.overrides || !is_added(tokenizer, token));
        for token in &mut numbered {
            token.special |= self.is_special(&token.content);
        }
        tokenizer.add_tokens(numbered).map_err(Error::external)?;

        let end = self.named_tokens().remove("eos_token");
        let end_in = |tokenizer: &tokenizers::Tokenizer| tokenizer.token_to_id(end.as_ref()?);
        let known_end = end_in(tokenizer);
        let special = self.special.iter().map(|(_, token)| token);
        let special: Vec<_> = match self.class {
            // That class adds them all again, and so forgets how they were to be matched.
            Class::Qwen2 => special.map(|token| AddedToken::from(&token.content, true)).collect(),
            _ => special.filter(|token| !is_added(tokenizer, token)).cloned().collect(),
        };
        tokenizer.add_tokens(special).map_err(Error::external)?;
        // A token that only the class asks for is not one that the model has learned to end with.
        Ok(if self.has_default_end { known_end } else { end_in(tokenizer) })
    }
}

/// The tokens with a standard role, then those with one such as `image_token`, then the listed ones.
fn special_tokens(keys: &Keys) -> Result<Vec<Special>> {
    let own_roles = keys.0.iter().filter(|(key, value)| {
        let is_token = value.is_string() || value.is_object();
        is_token && key.ends_with("_token") && !ROLES.contains(&key.as_str())
    });
    let mut declared: Vec<(Option<String>, Declared)> = Vec::new();
    for role in ROLES.into_iter().chain(own_roles.map(|(key, _)| key.as_str())) {
        let token = keys.get::<Option<Declared>>(&[role], None)?;
        declared.extend(token.map(|token| (Some(role.into()), token)));
    }
    for name in LISTS {
        if keys.0.get(name).is_some_and(Value::is_object) {
            let by_role: BTreeMap<String, Declared> = keys.get(&[name], BTreeMap::new())?;
            declared.extend(by_role.into_iter().map(|(role, token)| (Some(role), token)));
        } else {
            declared.extend(keys.list::<Declared>(name)?.into_iter().map(|token| (None, token)));
        }
    }
    Ok(declared.into_iter().map(|(role, token)| (role, token.into_token(true))).collect())
}

fn is_added(tokenizer: &tokenizers::Tokenizer, token: &AddedToken) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content)
}
