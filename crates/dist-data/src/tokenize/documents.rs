//! Joins the tokens of documents into one stream.

use dist_core::Result;
use dist_hf::Tokenizer;

/// How many tokens of blanks may follow an end-of-text token that a document already ends with.
const MAX_TRAILING_BLANKS: usize = 8;

/// Gives each document the special tokens that a prompt would get, and ends it with one end-of-text
/// token, whether its text, the tokenizer or neither puts that there.
pub(super) struct Documents<'a> {
    tokenizer: &'a Tokenizer,
    before: Vec<u32>,
    after: Vec<u32>,
    /// The last few tokens of the document so far, or `None` between documents.
    held: Option<Vec<u32>>,
}

impl<'a> Documents<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
        let (before, after) = tokenizer.tokens_around_a_text()?;
        Ok(Self { tokenizer, before, after, held: None })
    }

    /// Takes the tokens of a document's next piece, and returns those to add to the stream.
    pub(super) fn push(&mut self, piece: &[u32], is_last: bool) -> Result<Vec<u32>> {
        let mut stream = if self.held.is_none() { self.before.clone() } else { Vec::new() };
        let mut tokens = self.held.take().unwrap_or_default();
        tokens.extend(piece);
        let mut last = tokens.split_off(tokens.len().saturating_sub(MAX_TRAILING_BLANKS + 1));
        stream.extend(tokens);
        if !is_last {
            self.held = Some(last);
            return Ok(stream);
        }
        let end = self.tokenizer.end_of_text();
        if let Some(at) = last.iter().rposition(|&token| Some(token) == end)
            && self.tokenizer.decode(&last[at + 1..])?.trim().is_empty()
        {
            last.truncate(at);
        }
        stream.extend(last);
        stream.extend(&self.after);
        stream.extend(end.filter(|end| self.after.last() != Some(end)));
        Ok(stream)
    }
}
