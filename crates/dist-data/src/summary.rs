//! What was read, and what was not.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::files::{LeftOut, is_hidden};

/// How many of the entries that were left out are named when a summary is displayed.
const MAX_NAMED: usize = 8;

/// What was read from the data paths.
///
/// It displays as a few lines of counts, a line for each note, and a line for each of the first few
/// entries that were left out. The counts include the held-out part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DataSummary {
    /// The number of files that were read.
    pub files: usize,
    /// The size in bytes of the text, or of the pixels and labels, once decompressed and decoded. A
    /// parquet file counts with its own size.
    pub bytes: usize,
    /// The number of tokens, end-of-text tokens included. It is `None` for images.
    pub tokens: Option<usize>,
    /// The number of images. It is `None` for text and examples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<usize>,
    /// The number of records, dropped ones included. It is `None` if the data is all plain text
    /// files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub records: Option<usize>,
    /// The records that are not trained on, grouped by the reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<Dropped>,
    /// The samples that the data gives at some context. Only [`Samples::summary`] has them.
    ///
    /// [`Samples::summary`]: crate::Samples::summary
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<SampleCounts>,
    /// Whether the tokens came from the cache, so that nothing was tokenized.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_cache: bool,
    /// Every file and folder that was not read, in path order.
    pub left_out: Vec<LeftOut>,
    /// Whatever else the user should know about how the data was read, in whole sentences.
    pub notes: Vec<String>,
}

/// The records that were dropped for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Dropped {
    /// The number of records that were dropped for this reason.
    pub records: usize,
    /// What is wrong with each of the records, such as "it has no text".
    pub reason: String,
    /// The file and line of the first record that was dropped for this reason.
    pub first: String,
}

/// How many samples there are, how long, and what the context cut from them.
///
/// A sample's *length* is the number of tokens that the model reads, which is all but the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SampleCounts {
    /// The number of samples.
    pub samples: usize,
    /// The sum of the samples' lengths, in tokens.
    pub total_length: usize,
    /// The number of tokens that count in the loss, over all samples.
    pub tokens_with_loss: usize,
    /// The length of the shortest sample, in tokens.
    pub shortest: usize,
    /// The length in tokens that half of the samples do not exceed.
    pub median: usize,
    /// The length in tokens that 95% of the samples do not exceed.
    pub percentile_95: usize,
    /// The length of the longest sample, in tokens.
    pub longest: usize,
    /// The number of samples that were truncated to fit the context.
    pub samples_cut: usize,
    /// The number of examples that were dropped because no token with a loss fits the context.
    pub samples_dropped: usize,
    /// The number of tokens lost by truncating or dropping examples to fit the context.
    pub tokens_cut: usize,
}

impl SampleCounts {
    /// Returns the mean length of a sample, in tokens.
    pub fn mean_length(&self) -> f64 {
        self.total_length as f64 / self.samples.max(1) as f64
    }

    /// Returns the mean number of tokens with a loss in a sample.
    pub fn mean_tokens_with_loss(&self) -> f64 {
        self.tokens_with_loss as f64 / self.samples.max(1) as f64
    }
}

impl DataSummary {
    /// Records that the file or folder at `path` is not read, and why.
    pub fn leave_out(&mut self, path: &Path, reason: impl Into<String>) {
        self.left_out.push(LeftOut::new(path, reason));
    }

    /// Returns a clause to append to an error about missing data, such as
    /// `; left out PATH: REASON, and 2 more`. It is empty if nothing was left out.
    pub fn omissions(&self) -> String {
        match &self.left_out[..] {
            [] => String::new(),
            [only] => format!("; left out {only}"),
            [first, rest @ ..] => format!("; left out {first}, and {} more", rest.len()),
        }
    }
}

/// A number and its noun, such as "1 file" or "2 files".
pub(crate) fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl fmt::Display for DataSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "read {}: {} bytes", counted(self.files, "file"), self.bytes)?;
        if let Some(records) = self.records {
            write!(f, ", {}", counted(records, "record"))?;
        }
        if let Some(tokens) = self.tokens {
            write!(f, ", {tokens} tokens")?;
        }
        if let Some(images) = self.images {
            write!(f, ", {images} images")?;
        }
        if self.from_cache {
            write!(f, "\nthe tokens came from the cache")?;
        }
        if let Some(samples) = &self.samples {
            write!(f, "\n{samples}")?;
        }
        for dropped in &self.dropped {
            write!(f, "\ndropped {dropped}")?;
        }
        for note in &self.notes {
            write!(f, "\n{note}")?;
        }
        // Hidden entries sort first and matter least, so they must not crowd out the others.
        let mut entries: Vec<_> = self.left_out.iter().collect();
        entries.sort_by_key(|entry| is_hidden(&entry.path));
        for entry in entries.iter().take(MAX_NAMED) {
            write!(f, "\nleft out {entry}")?;
        }
        if entries.len() > MAX_NAMED {
            write!(f, "\nleft out {} more", entries.len() - MAX_NAMED)?;
        }
        Ok(())
    }
}

impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, first at {}: {}", counted(self.records, "record"), self.first, self.reason)
    }
}

impl fmt::Display for SampleCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shortest, median, longest, tokens_with_loss, .. } = self;
        let samples = counted(self.samples, "sample");
        write!(f, "{samples} of {shortest} to {longest} tokens (median {median}), ")?;
        write!(f, "with a loss on {tokens_with_loss} tokens")?;
        if self.tokens_cut > 0 {
            let cut = counted(self.samples_cut, "sample");
            write!(f, "\nthe context cut {}: the end of {cut}", counted(self.tokens_cut, "token"))?;
        }
        if self.samples_dropped > 0 {
            write!(f, ", and all of {} in which no token with a loss fits", self.samples_dropped)?;
        }
        Ok(())
    }
}
