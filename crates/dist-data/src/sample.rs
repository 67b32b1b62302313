//! One sample: its tokens, and which of them have a loss.

use std::ops::Range;

use dist_core::Result;
use dist_hf::{Encoded, Tokenizer};
use serde::Serialize;

use crate::errors::Checked;

/// The most text that one example may have, since it is tokenized whole.
const MAX_EXAMPLE_BYTES: usize = 4 << 20;

/// One training sample: a sequence of tokens and its loss mask. The model reads all the tokens but
/// the last, and at each one it predicts the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sample {
    /// The sample's token ids.
    pub tokens: Vec<u32>,
    /// For each token, whether the prediction of it counts in the loss. It never does for the
    /// first.
    pub has_loss: Vec<bool>,
}

/// A stretch of a sample's text in which all the tokens have a loss, or none has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Span {
    /// The span's text, with special tokens spelled out.
    pub text: String,
    /// Whether the span's tokens count in the loss.
    pub has_loss: bool,
}

impl Sample {
    /// Tokenizes `text`. A token has a loss if any of it lies in one of `ranges`, which are in order.
    pub(crate) fn of_text(
        tokenizer: &Tokenizer,
        text: &str,
        breaker: Option<char>,
        ranges: &[Range<usize>],
    ) -> Checked<Self> {
        if text.len() > MAX_EXAMPLE_BYTES {
            return Err("its text is longer than 4 MiB, the limit for an example".into());
        }
        let encoded = tokenizer.encode_with_offsets(text, breaker);
        let Encoded { tokens, offsets, .. } = encoded.map_err(|error| error.to_string())?;
        let overlaps = |token: &Range<usize>| {
            let next = ranges.partition_point(|range| range.end <= token.start);
            ranges.get(next).is_some_and(|range| range.start < token.end)
        };
        Ok(Self { tokens, has_loss: offsets.iter().map(overlaps).collect() })
    }

    /// Nothing predicts the first token, so it cannot have a loss.
    pub(crate) fn without_first_loss(mut self) -> Self {
        if let Some(first) = self.has_loss.first_mut() {
            *first = false;
        }
        self
    }

    /// Drops the tokens after the last one with a loss, which cannot change the loss.
    pub(crate) fn trim(&mut self) {
        let end = self.has_loss.iter().rposition(|&has_loss| has_loss).map_or(0, |last| last + 1);
        self.tokens.truncate(end);
        self.has_loss.truncate(end);
    }

    /// Returns how many of the sample's tokens count in the loss.
    pub fn tokens_with_loss(&self) -> usize {
        self.has_loss.iter().filter(|&&has_loss| has_loss).count()
    }

    /// Decodes the sample with `tokenizer`, and returns its text cut wherever the loss starts or
    /// stops.
    pub fn spans(&self, tokenizer: &Tokenizer) -> Result<Vec<Span>> {
        let has_loss = &self.has_loss[..self.has_loss.len().min(self.tokens.len())];
        let mut spans = Vec::new();
        let mut before = String::new();
        let mut start = 0;
        for run in has_loss.chunk_by(|a, b| a == b) {
            let end = start + run.len();
            // Decoded alone, a span could lose the blank that it starts with.
            let so_far = tokenizer.decode(&self.tokens[..end])?;
            let text = match so_far.strip_prefix(&before) {
                Some(text) => text.into(),
                None => tokenizer.decode(&self.tokens[start..end])?,
            };
            spans.push(Span { text, has_loss: run[0] });
            before = so_far;
            start = end;
        }
        Ok(spans)
    }
}
