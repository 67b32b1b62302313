//! A stream of tokens, and the ways to cut it into windows.

use std::collections::BTreeMap;
use std::ops::Range;

use dist_core::{Error, Result};

use super::Corpus;
use super::samples::{Samples, View, count_lengths};
use crate::SampleCounts;

/// Held-out windows that a validation reads, at most.
const MAX_VALIDATION: usize = 2048;
/// The same in tokens, for long windows.
const MAX_VALIDATION_TOKENS: usize = 1 << 17;

/// The tokens of a text, or of a stretch of it.
///
/// A *window* is `context` tokens and the one after them, so that each has a next one to predict.
#[derive(Clone, Debug)]
pub struct Text {
    corpus: Corpus,
    range: Range<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Windows {
    within: Range<usize>,
    stride: usize,
    context: usize,
}

impl Windows {
    pub(super) fn range(&self, index: usize) -> Range<usize> {
        let start = self.within.start + index * self.stride;
        start..self.within.end.min(start.saturating_add(self.context).saturating_add(1))
    }
}

impl Text {
    pub(super) fn new(corpus: Corpus, range: Range<usize>) -> Self {
        Self { corpus, range }
    }

    /// Returns the number of tokens in the text.
    #[expect(clippy::len_without_is_empty, reason = "an empty text is refused")]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Reads the tokens in `range`, counted from the start of this text. It fails if the range goes
    /// past the end.
    pub fn tokens(&self, range: Range<usize>) -> Result<Vec<u32>> {
        if range.start > range.end || range.end > self.len() {
            let expected = format_args!("a range within 0..{}", self.len());
            return Err(Error::mismatch("a text's tokens", expected, format_args!("{range:?}")));
        }
        let start = self.range.start;
        let tokens = self.corpus.0.store.tokens(start + range.start..start + range.end);
        tokens.map_err(self.corpus.read_error())
    }

    /// Splits the text into the part to train on and its last tenth, to validate on. It fails if
    /// the text has fewer than 10 × (`context` + 1) tokens.
    pub fn split_last_tenth(&self, context: usize) -> Result<(Self, Self)> {
        self.require(
            context,
            context.saturating_add(1).saturating_mul(10),
            " to hold a tenth out",
        )?;
        let Range { start, end } = self.range;
        let cut = end - self.len().div_ceil(10);
        Ok((Self::new(self.corpus.clone(), start..cut), Self::new(self.corpus.clone(), cut..end)))
    }

    /// Returns a sample at every offset: sample `i` is the tokens from `i` to `i + context`,
    /// inclusive. It fails if `context` is 0, or if the text does not fill one such window.
    pub fn windows_at_every_offset(&self, context: usize) -> Result<Samples> {
        self.require(context, context.saturating_add(1), "")?;
        Ok(self.cut(context, 1, self.len() - context))
    }

    /// Cuts the text into consecutive windows of `context` tokens and the one after them, so that
    /// every token but the first is predicted once. The last may be short. It fails if `context` is
    /// 0, or if the text has fewer than 2 tokens.
    pub fn windows(&self, context: usize) -> Result<Samples> {
        self.require(context, 2, "")?;
        Ok(self.cut(context, context, (self.len() - 1).div_ceil(context)))
    }

    /// Returns windows of `context` tokens for a quick validation: up to 2,048 of them and 131,072
    /// tokens, spread evenly and not overlapping. A text that does not fill a window gives one
    /// short one. It fails if `context` is 0, or if the text has fewer than 2 tokens.
    pub fn validation_windows(&self, context: usize) -> Result<Samples> {
        self.require(context, 2, "")?;
        let most = (MAX_VALIDATION_TOKENS / context).clamp(1, MAX_VALIDATION);
        let stride = context.max(self.len().div_ceil(most));
        Ok(self.cut(context, stride, self.len().saturating_sub(context).div_ceil(stride).max(1)))
    }

    fn require(&self, context: usize, needed: usize, purpose: &str) -> Result<()> {
        let len = self.len();
        let unit = if self.corpus.0.store.footer.has_byte_tokens { "bytes" } else { "tokens" };
        if context == 0 {
            Err(Error::mismatch("context", "at least 1", 0))
        } else if len < needed {
            let reason = format!(
                "the text has {len} {unit}, and a context of {context} needs {needed}{purpose}"
            );
            Err(self.corpus.too_little(&reason))
        } else {
            Ok(())
        }
    }

    fn cut(&self, context: usize, stride: usize, count: usize) -> Samples {
        let windows = Windows { within: self.range.clone(), stride, context };
        let mut lengths = BTreeMap::from([(windows.range(count - 1).len() - 1, 1)]);
        if count > 1 {
            *lengths.entry(context).or_default() += count - 1;
        }
        let mut counts = SampleCounts::default();
        count_lengths(&mut counts, &lengths);
        counts.tokens_with_loss = counts.total_length;
        Samples::new(self.corpus.clone(), View::Windows(windows), counts)
    }
}
