//! Encoding a long text in pieces, since encoding takes a hundred times the memory of the text.
//!
//! A *cut* is a place where the tokenizer always starts a new token. A *piece* is the text between
//! two cuts. It is encoded behind its *context*, the few words before it, whose tokens are then
//! dropped. So whatever the tokenizer does at the start of a text, such as adding a blank, it does
//! to the context.

use dist_core::{Error, Result};

use super::Tokenizer;
use super::boundaries::Boundaries;

/// The least that a piece holds, unless it is the last.
const PIECE_BYTES: usize = 16 << 10;
/// The most text with no cut in it that is encoded.
const MAX_PIECE_BYTES: usize = 16 << 20;

/// A part of a long text, as a [`Cutter`] gives it for [`Tokenizer::encode_piece`]. The tokens of a
/// text's pieces, end to end, are those of the whole text.
#[derive(Clone, Debug)]
pub struct Piece {
    text: String,
    /// How many bytes at the start of `text` belong to the piece before.
    context: usize,
}

impl Piece {
    /// Returns the part of the text that this piece stands for.
    pub fn text(&self) -> &str {
        &self.text[self.context..]
    }
}

/// Cuts a text into [`Piece`]s as it is read, for [`Tokenizer::encode_piece`].
///
/// Pieces hold about 16 KiB with the tokenizers of GPT-2, Llama, Mistral and Qwen. With another
/// kind, or where a text has no blank, comma or full stop, one piece may grow to 16 MiB.
#[derive(Debug)]
pub struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    rest: Piece,
    /// How far `rest` is known to have no cut.
    searched: usize,
}

impl<'a> Cutter<'a> {
    /// Creates a cutter at the start of a text that `tokenizer` is to encode.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rest: Piece { text: String::new(), context: 0 }, searched: 0 }
    }

    /// Takes the next part of the text, and returns the pieces that it completes. It fails if 16
    /// MiB of text have no place where the tokenizer is known to start a new token.
    pub fn push(&mut self, mut text: &str) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let (part, later) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            text = later;
            self.rest.text.push_str(part);
            if let Some(cut) = self.find_cut()? {
                let start = self.context_start(cut);
                let next = Piece { text: self.rest.text[start..].into(), context: cut - start };
                self.rest.text.truncate(cut);
                self.rest.text.shrink_to_fit();
                pieces.push(std::mem::replace(&mut self.rest, next));
                self.searched = 0;
            } else if self.rest.text.len() > MAX_PIECE_BYTES {
                let reason = "there is no place in 16 MiB of it where this tokenizer is known to \
                              start a new token; split it into smaller documents";
                return Err(Error::invalid("the text cannot be tokenized in pieces", reason));
            }
        }
        Ok(pieces)
    }

    /// Ends the text, and returns its last piece.
    pub fn finish(self) -> Piece {
        self.rest
    }

    fn context_start(&self, cut: usize) -> usize {
        self.rest.text.floor_char_boundary(cut.saturating_sub(self.tokenizer.0.reach))
    }

    fn find_cut(&mut self) -> Result<Option<usize>> {
        let text = &self.rest.text;
        let reach = self.tokenizer.0.reach;
        let from = text.floor_char_boundary(self.searched.max(self.rest.context + PIECE_BYTES));
        let to = text.floor_char_boundary(text.len().saturating_sub(reach)).max(from);
        let rights = text[from..to].char_indices().skip(1);
        for (left, (offset, right)) in text[from..to].chars().zip(rights) {
            let cut = from + offset;
            if !self.tokenizer.0.boundaries.separate(left, right) {
                continue;
            }
            // An added token can lie across any boundary.
            let start = self.context_start(cut);
            let before = self.tokenizer.encode(&text[start..cut])?;
            let around = &text[start..text.floor_char_boundary(cut + reach)];
            if self.tokenizer.encode(around)?.starts_with(&before) {
                return Ok(Some(cut));
            }
        }
        self.searched = to.saturating_sub(1);
        Ok(None)
    }
}

impl Tokenizer {
    /// Returns the tokens that `piece` has within its whole text, with no special token added. The
    /// piece must come from a [`Cutter`] of this tokenizer.
    pub fn encode_piece(&self, piece: &Piece) -> Result<Vec<u32>> {
        let context = self.encode(&piece.text[..piece.context])?;
        let tokens = self.encode(&piece.text)?;
        let own = tokens.strip_prefix(&context[..]).map(Vec::from);
        own.ok_or_else(|| Error::invalid("tokenizing in pieces", "a token lies across a cut"))
    }

    /// Tokenizes each of `texts`, with no special token added. A long one is encoded in pieces to
    /// save memory, if the tokenizer is of a kind that can be cut.
    pub fn encode_texts(&self, texts: &[&str]) -> Result<Vec<Vec<u32>>> {
        let encode = |text: &&str| {
            let mut cutter = Cutter::new(self);
            let mut pieces = cutter.push(text)?;
            pieces.push(cutter.finish());
            let mut tokens = Vec::new();
            for piece in pieces {
                tokens.extend(self.encode_piece(&piece)?);
            }
            Ok(tokens)
        };
        let whole = |text: &&str| self.encode(text);
        match self.is_learned() && !matches!(self.0.boundaries, Boundaries::Unknown) {
            true => texts.iter().map(encode).collect(),
            false => texts.iter().map(whole).collect(),
        }
    }
}
