//! The examples that fit a context.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use dist_core::{Error, Result};

use super::Corpus;
use super::samples::{Samples, View, count_lengths};
use super::selection::Selection;
use crate::store::{IndexEntry, Store};
use crate::{Sample, SampleCounts};

/// How many index entries are read at once.
const INDEX_BATCH: usize = 4096;

#[derive(Debug)]
pub(super) struct Examples {
    selection: Selection,
    pub(super) context: usize,
    /// Whether these are one side of a split.
    pub(super) is_part: bool,
}

impl Examples {
    /// Those examples of the corpus that `is_wanted` by their number, and that fit `context`.
    pub(super) fn select(
        corpus: &Corpus,
        context: usize,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Samples> {
        let store = &corpus.0.store;
        let total = store.footer.examples;
        let mut examples = Self { selection: Selection::default(), context, is_part: false };
        let mut counts = SampleCounts::default();
        let mut lengths = BTreeMap::new();
        for start in (0..total).step_by(INDEX_BATCH) {
            let entries = store.index(start..total.min(start + INDEX_BATCH));
            for (entry, number) in entries.map_err(corpus.read_error())?.iter().zip(start..) {
                if !is_wanted(number) {
                    examples.is_part = true;
                    continue;
                }
                let (kept, with_loss) =
                    examples.measure(store, entry).map_err(corpus.read_error())?;
                counts.tokens_cut += entry.tokens.len() - kept;
                if kept == 0 {
                    counts.samples_dropped += 1;
                    continue;
                }
                counts.samples_cut += usize::from(kept < entry.tokens.len());
                counts.tokens_with_loss += with_loss;
                *lengths.entry(kept - 1).or_default() += 1;
                examples.selection.push(number);
            }
        }
        if lengths.is_empty() {
            let which = if examples.is_part { "on one side of the split" } else { "at all" };
            let reason = format_args!(
                "no example {which} has a token with a loss within a context of {context}; raise --context"
            );
            return Err(Error::invalid(&corpus.0.name, reason));
        }
        count_lengths(&mut counts, &lengths);
        Ok(Samples::new(corpus.clone(), View::Examples(Arc::new(examples)), counts))
    }

    /// A model reads all of a sample but its last token.
    fn most_tokens(&self) -> usize {
        self.context.saturating_add(1)
    }

    /// How many of an example's tokens are kept, and how many of those have a loss.
    fn measure(&self, store: &Store, entry: &IndexEntry) -> io::Result<(usize, usize)> {
        if entry.tokens.len() <= self.most_tokens() {
            return Ok((entry.tokens.len(), entry.tokens_with_loss));
        }
        let cut = store.example(entry, self.most_tokens())?;
        Ok((cut.tokens.len(), cut.tokens_with_loss()))
    }

    fn entry(&self, store: &Store, index: usize) -> io::Result<IndexEntry> {
        let number = self.selection.get(index);
        Ok(store.index(number..number + 1)?.remove(0))
    }

    pub(super) fn get(&self, store: &Store, index: usize) -> io::Result<Sample> {
        store.example(&self.entry(store, index)?, self.most_tokens())
    }

    pub(super) fn tokens_in(&self, store: &Store, index: usize) -> io::Result<usize> {
        Ok(self.measure(store, &self.entry(store, index)?)?.0)
    }
}
