//! Where `transformers`' `generate` starts and stops: a model's `generation_config.json`.

use dist_core::{Error, Result};

use crate::keys::Keys;

/// The settings of a model's `generation_config.json` that say where generated text starts and
/// stops. Those for sampling, such as the temperature, are not read.
#[derive(Clone, Debug)]
pub struct Generation {
    /// The token that a text with no prompt starts with (`bos_token_id`).
    pub start: Option<u32>,
    /// The tokens at which generation stops (`eos_token_id`).
    pub ends: Vec<u32>,
    /// A text also ends with the token that completes one of these.
    stop_strings: Vec<String>,
    min_new_tokens: Option<usize>,
    min_length: Option<usize>,
    max_new_tokens: Option<usize>,
    max_length: Option<usize>,
}

impl Generation {
    /// `keys` are those of `generation_config.json`, or if there is none, of `config.json`.
    pub(super) fn parse(keys: &Keys, vocabulary: usize) -> Result<Self> {
        let stop_strings: Vec<String> = keys.list("stop_strings")?;
        if stop_strings.iter().any(String::is_empty) {
            return Err(Error::invalid("stop_strings", "one of them is empty"));
        }
        Ok(Self {
            start: keys.tokens("bos_token_id", vocabulary)?.first().copied(),
            ends: keys.tokens("eos_token_id", vocabulary)?,
            stop_strings,
            min_new_tokens: keys.get(&["min_new_tokens"], None)?,
            min_length: keys.get(&["min_length"], None)?,
            max_new_tokens: keys.get(&["max_new_tokens"], None)?,
            max_length: keys.get(&["max_length"], None)?,
        })
    }

    /// Returns how many tokens must follow a prompt of `prompt` tokens before one of `ends` may be
    /// drawn, by the model's `min_new_tokens` or else its `min_length`.
    pub fn fewest_tokens(&self, prompt: usize) -> usize {
        self.min_new_tokens.unwrap_or(self.min_length.unwrap_or(0).saturating_sub(prompt))
    }

    /// Returns how many tokens may follow a prompt of `prompt` tokens, by the model's
    /// `max_new_tokens` or else its `max_length`. It is `None` if the model has neither.
    pub fn most_tokens(&self, prompt: usize) -> Option<usize> {
        self.max_new_tokens.or(self.max_length.map(|length| length.saturating_sub(prompt)))
    }

    /// Returns whether one of the model's `stop_strings` ends within the last `new` bytes of
    /// `text`.
    pub fn completes_stop_string(&self, text: &str, new: usize) -> bool {
        self.stop_strings.iter().any(|stop| {
            let old = text.len().saturating_sub(new);
            let tail = &text.as_bytes()[(old + 1).saturating_sub(stop.len())..];
            tail.windows(stop.len()).any(|window| window == stop.as_bytes())
        })
    }
}
