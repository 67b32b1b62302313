use dist_core::Result;
use dist_hf::Tokenizer;

/// Turns a growing list of tokens into text. A token may be part of a character, and its text may
/// depend on the one before, so each is decoded with some that have been spelled already.
pub(super) struct Speller<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    /// The first token that is decoded with the new ones.
    pub(super) from: usize,
    pub(super) spelled: usize,
}

impl Speller<'_> {
    pub(super) fn rest(&self, tokens: &[u32]) -> Result<String> {
        let known = self.tokenizer.decode(&tokens[self.from..self.spelled])?;
        match self.tokenizer.decode(&tokens[self.from..])?.strip_prefix(&known) {
            Some(new) => Ok(new.to_owned()),
            None => self.tokenizer.decode(&tokens[self.spelled..]),
        }
    }

    pub(super) fn whole_characters(&mut self, tokens: &[u32]) -> Result<String> {
        let text = self.rest(tokens)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.from = self.spelled;
        self.spelled = tokens.len();
        Ok(text)
    }
}
