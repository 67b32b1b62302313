//! Samples by their number.

use std::collections::BTreeMap;
use std::sync::Arc;

use dist_core::{Error, RandomKey, Result};

use super::Corpus;
use super::examples::Examples;
use super::text::Windows;
use crate::{DataSummary, Sample, SampleCounts};

/// The samples of a [`Corpus`] at some context, of which there is at least one.
///
/// Any thread can read any of them by its number, so a sampler alone decides the order, and a run
/// resumes by its step. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Samples {
    corpus: Corpus,
    view: View,
    counts: SampleCounts,
}

#[derive(Clone, Debug)]
pub(super) enum View {
    Windows(Windows),
    Examples(Arc<Examples>),
}

impl Samples {
    pub(super) fn new(corpus: Corpus, view: View, counts: SampleCounts) -> Self {
        Self { corpus, view, counts }
    }

    /// Returns the number of samples, which is at least 1.
    #[expect(clippy::len_without_is_empty, reason = "there is always at least one")]
    pub fn len(&self) -> usize {
        self.counts.samples
    }

    /// Reads the sample numbered `index`, which has at most `context + 1` tokens: those that the
    /// model reads, and the last one to predict. It fails if `index` is out of range.
    pub fn get(&self, index: usize) -> Result<Sample> {
        self.check(index)?;
        let store = &self.corpus.0.store;
        let sample = match &self.view {
            View::Examples(examples) => examples.get(store, index),
            View::Windows(windows) => store.tokens(windows.range(index)).map(|tokens| {
                Sample { has_loss: vec![true; tokens.len()], tokens }.without_first_loss()
            }),
        };
        sample.map_err(self.corpus.read_error())
    }

    /// Returns how many tokens of the sample numbered `index` the model reads, which is all but the
    /// last. It reads no tokens from the disk unless the sample is cut, and fails if `index` is out
    /// of range.
    pub fn length(&self, index: usize) -> Result<usize> {
        self.check(index)?;
        let tokens = match &self.view {
            View::Examples(examples) => examples.tokens_in(&self.corpus.0.store, index),
            View::Windows(windows) => Ok(windows.range(index).len()),
        };
        Ok(tokens.map_err(self.corpus.read_error())?.saturating_sub(1))
    }

    /// Returns how many samples there are, how long they are, and what the context cut from them.
    pub fn counts(&self) -> &SampleCounts {
        &self.counts
    }

    /// Returns the corpus's summary, with these samples' counts in it.
    pub fn summary(&self) -> DataSummary {
        DataSummary { samples: Some(self.counts), ..self.corpus.summary().clone() }
    }

    /// Splits examples into those to train on and those to hold out, which are the fraction `share`
    /// of them and at least one. Which ones they are looks random, and depends only on how many
    /// there are.
    ///
    /// It fails for a text, for samples that are already split, unless `share` is above 0 and below
    /// 1, and if none would be left to train on.
    pub fn split(&self, share: f64) -> Result<(Self, Self)> {
        let what = format!("holding out a share of {share}");
        let context = match &self.view {
            View::Examples(examples) if !examples.is_part => examples.context,
            _ => return Err(Error::invalid(what, "only a whole corpus of examples can be split")),
        };
        if !(share > 0.0 && share < 1.0) {
            return Err(Error::invalid(what, "it must be above 0 and below 1"));
        }
        let total = self.corpus.0.store.footer.examples as u64;
        let held_out = ((share * total as f64).round() as u64).max(1);
        if held_out >= total {
            return Err(Error::invalid(
                what,
                format_args!("none of {total} would be left to train on"),
            ));
        }
        let order = RandomKey::new(0).named("held out");
        let is_held_out = |number| order.permute(number as u64, total) < held_out;
        let training = Examples::select(&self.corpus, context, |number| !is_held_out(number))?;
        Ok((training, Examples::select(&self.corpus, context, is_held_out)?))
    }

    fn check(&self, index: usize) -> Result<()> {
        match index < self.len() {
            true => Ok(()),
            false => Err(Error::mismatch(
                "a sample's number",
                format_args!("below {}", self.len()),
                index,
            )),
        }
    }
}

/// Fills in what `counts` says about lengths, from how many samples there are of each.
pub(super) fn count_lengths(counts: &mut SampleCounts, lengths: &BTreeMap<usize, usize>) {
    let samples: usize = lengths.values().sum();
    let percentile = |percent: usize| {
        let mut so_far = 0;
        let reached = lengths.iter().find(|&(_, &count)| {
            so_far += count;
            so_far * 100 >= samples * percent
        });
        reached.map_or(0, |(&length, _)| length)
    };
    counts.samples = samples;
    counts.total_length = lengths.iter().map(|(length, count)| length * count).sum();
    counts.shortest = percentile(0);
    counts.median = percentile(50);
    counts.percentile_95 = percentile(95);
    counts.longest = percentile(100);
}
