//! Text to tokens and back, with the ids that `transformers`' `AutoTokenizer` gives.

mod boundaries;
mod class;
mod load;
mod pieces;
mod settings;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use dist_core::{BoxError, Error, Result};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use self::boundaries::Boundaries;
pub use self::pieces::{Cutter, Piece};

/// A model's tokenizer, with its special tokens and chat templates. Clones share it.
///
/// ```
/// let tokenizer = dist_hf::Tokenizer::bytes();
/// assert_eq!(tokenizer.encode_prompt("hi")?, [104, 105]);
/// assert_eq!(tokenizer.decode(&[104, 105])?, "hi");
/// assert_eq!(tokenizer.decode(&[104, 256 + 105])?, "h\u{fffd}");
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    /// `None` if each byte is its own token.
    learned: Option<tokenizers::Tokenizer>,
    boundaries: Boundaries,
    /// How many bytes away an added token can still bear on a place in a text.
    reach: usize,
    end_of_text: Option<u32>,
    named_tokens: BTreeMap<String, String>,
    templates: BTreeMap<String, String>,
    fingerprint: String,
}

/// A text's tokens, and where each comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoded {
    /// The text's token ids.
    pub tokens: Vec<u32>,
    /// For each token, the range of the text's bytes that it stands for.
    pub offsets: Vec<Range<usize>>,
}

impl Tokenizer {
    /// Returns whether the tokenizer has a learned vocabulary. It is false for
    /// [`Tokenizer::bytes`], whose text need not be UTF-8.
    pub fn is_learned(&self) -> bool {
        self.0.learned.is_some()
    }

    /// Returns the token that ends a document: the `eos_token`, or if the model has no such token,
    /// the first `eos_token_id` of `config.json`. It is `None` if there is neither.
    pub fn end_of_text(&self) -> Option<u32> {
        self.0.end_of_text
    }

    /// Returns the text of each special token that has a role, by names such as `bos_token`.
    pub fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.0.named_tokens
    }

    /// Returns the text of every special token, by its id.
    pub fn special_tokens(&self) -> BTreeMap<u32, String> {
        let added = self.0.learned.iter().flat_map(|it| it.get_added_tokens_decoder());
        let has_role = |content: &String| self.0.named_tokens.values().any(|it| it == content);
        let special = added.filter(|(_, token)| token.special || has_role(&token.content));
        special.map(|(id, token)| (id, token.content)).collect()
    }

    /// Returns the Jinja source of the model's chat template, if it has one. With `has_tools`, the
    /// template named `tool_use` is preferred.
    pub fn chat_template(&self, has_tools: bool) -> Option<&str> {
        let for_tools = self.0.templates.get("tool_use").filter(|_| has_tools);
        for_tools.or(self.0.templates.get("default")).map(String::as_str)
    }

    /// Returns a hash of all that decides which tokens a text gets.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    /// Tokenizes `text` in one piece, like `add_special_tokens=False` in `transformers`. For long
    /// texts, [`Tokenizer::encode_texts`] takes less memory.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_whole(text, false)
    }

    /// Tokenizes `prompt` with any special tokens that the tokenizer puts around a text, like
    /// `add_special_tokens=True` in `transformers`.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        self.encode_whole(prompt, true)
    }

    fn encode_whole(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let Some(learned) = &self.0.learned else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = learned.encode_fast(text, adds_special_tokens).map_err(Error::external)?;
        Ok(encoding.get_ids().into())
    }

    /// Returns the special tokens that [`Tokenizer::encode_prompt`] puts before a text, and those
    /// that it puts after it.
    pub fn tokens_around_a_text(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        // The post-processor is shown one token that stands for the whole text.
        const TEXT: u32 = u32::MAX;
        let Some(learned) = &self.0.learned else { return Ok(Default::default()) };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "text".into(), (0, 4))], 0);
        let processed = learned.post_process(text, None, true).map_err(Error::external)?;
        let mut sides = processed.get_ids().split(|&token| token == TEXT).map(Vec::from);
        let before = sides.next().unwrap_or_default();
        Ok((before, sides.next().unwrap_or_default()))
    }

    /// Tokenizes `text` as [`Tokenizer::encode`] does, and also returns each token's place in the
    /// text.
    ///
    /// The character `breaker` is dropped once the added tokens have been found. Put inside the
    /// spelling of a special token, it makes that spelling ordinary text.
    pub fn encode_with_offsets(&self, text: &str, breaker: Option<char>) -> Result<Encoded> {
        let Some(learned) = &self.0.learned else {
            let kept = text.char_indices().filter(|&(_, character)| Some(character) != breaker);
            let places = kept.flat_map(|(at, character)| at..at + character.len_utf8());
            let bytes = places.map(|at| (u32::from(text.as_bytes()[at]), at..at + 1));
            let (tokens, offsets) = bytes.unzip();
            return Ok(Encoded { tokens, offsets });
        };
        let encoding = encode_without(learned, text, breaker).map_err(Error::external)?;
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
        Ok(Encoded { tokens: encoding.get_ids().into(), offsets })
    }

    /// Returns the text of `tokens`, special ones included. Bytes that are no whole character
    /// become U+FFFD, and so does a token above 255 in [`Tokenizer::bytes`].
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let Some(learned) = &self.0.learned else {
            // No character has the byte 0xFF.
            let bytes =
                Vec::from_iter(tokens.iter().map(|&token| token.try_into().unwrap_or(0xff)));
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        learned.decode(tokens, false).map_err(Error::external)
    }
}

/// The steps of the library's own `encode`, with `breaker` dropped after the first.
fn encode_without(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    breaker: Option<char>,
) -> Result<Encoding, BoxError> {
    let added = tokenizer.get_added_vocabulary();
    let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    if let Some(breaker) = breaker.filter(|&breaker| text.contains(breaker)) {
        parts.normalize(|part| {
            part.filter(|character| character != breaker);
            Ok(())
        })?;
    }
    if let Some(splitter) = tokenizer.get_pre_tokenizer() {
        splitter.pre_tokenize(&mut parts)?;
    }
    parts.tokenize(|word| tokenizer.get_model().tokenize(word.get()))?;
    tokenizer.post_process(parts.into_encoding(None, 0, OffsetType::Byte)?, None, false)
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Tokenizer");
        fields.field("fingerprint", &self.0.fingerprint).finish_non_exhaustive()
    }
}
