//! Writing text with a language model.

use std::fmt;
use std::path::Path;

use dist_core::{Error, Result};
use dist_data::{Chat, Conversation, TemplateChoice};

use super::{Sampling, Trained};

/// A language model with its tokenizer, in one process, to write text with.
///
/// ```no_run
/// use dist_recipes::{Generator, Sampling};
///
/// Generator::open("tuned")?.write("ROMEO:", &Sampling::default(), &mut |text| {
///     print!("{text}");
///     Ok(())
/// })?;
/// # Ok::<(), dist_core::Error>(())
/// ```
pub struct Generator(Trained);

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").finish_non_exhaustive()
    }
}

impl Generator {
    /// Loads a Hugging Face model or a PEFT adapter, from a folder or by its name on the hub; an
    /// [export](crate::Config::export); the newest step in a run's
    /// [folder of checkpoints](crate::Config::ckpt); or one step of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Trained::open(path.as_ref()).map(Self)
    }

    /// Continues `prompt`, and passes the new text to `emit` as it comes, in whole characters. An
    /// error from `emit` ends it, and so do the stop tokens and stop strings of the model's
    /// `generation_config.json`, as in `transformers`.
    ///
    /// The model reads as much of the prompt's end as its context holds, and whenever that is
    /// full, it goes on from the newer half.
    pub fn write(
        &self,
        prompt: &str,
        sampling: &Sampling,
        emit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        self.0.continue_tokens(self.encode(prompt)?, &[], sampling, emit)
    }

    /// Generates the assistant's next turn of `conversation`, and passes the text to `emit` as
    /// [`Generator::write`] does. The text also ends where the turn does. It fails if the model has
    /// no chat template.
    pub fn reply(
        &self,
        conversation: &Conversation,
        sampling: &Sampling,
        emit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let chat = self.chat()?;
        let tokens = chat.encode_prompt(conversation)?;
        self.0.continue_tokens(self.checked(tokens)?, &chat.end_of_turn(), sampling, emit)
    }

    /// Returns how many tokens the model's `max_new_tokens` or `max_length` lets follow `prompt`,
    /// or `None` if it has neither. With that as [`Sampling::tokens`], a text ends where
    /// `transformers`' does by default.
    pub fn token_limit(&self, prompt: &str) -> Result<Option<usize>> {
        Ok(self.0.description.generation().most_tokens(self.encode(prompt)?.len()))
    }

    /// Returns how many tokens the model lets the next turn of `conversation` have, as
    /// [`Generator::token_limit`] does for a text. The template's own tokens count as prompt.
    pub fn reply_limit(&self, conversation: &Conversation) -> Result<Option<usize>> {
        let tokens = self.chat()?.encode_prompt(conversation)?;
        Ok(self.0.description.generation().most_tokens(tokens.len()))
    }

    fn chat(&self) -> Result<Chat> {
        let tokenizer = self.0.description.tokenizer();
        if tokenizer.chat_template(false).is_none() {
            let reason = "it has no chat template, so it can only continue a text";
            return Err(Error::invalid("the model", reason));
        }
        Chat::new(tokenizer, &TemplateChoice::Model)
    }

    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokenizer = self.0.description.tokenizer();
        let mut tokens = tokenizer.encode_prompt(prompt)?;
        if tokens.is_empty() {
            tokens = match self.0.description.generation().start.or(tokenizer.end_of_text()) {
                Some(start) => vec![start],
                None => tokenizer.encode_prompt("\n")?,
            };
        }
        self.checked(tokens)
    }

    fn checked(&self, tokens: Vec<u32>) -> Result<Vec<u32>> {
        self.0.description.check_tokens(&tokens)?;
        if tokens.is_empty() {
            return Err(Error::invalid("the prompt", "the tokenizer makes no token of it"));
        }
        Ok(tokens)
    }
}
