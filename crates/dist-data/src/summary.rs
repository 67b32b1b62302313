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
    /// The size of their text, or of their pixels and labels, once unpacked and decoded. A parquet
    /// file counts with its own size.
    pub bytes: usize,
    /// The number of tokens, end-of-text tokens included. Images have none.
    pub tokens: Option<usize>,
    /// The number of images. Text has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<usize>,
    /// The number of records, dropped ones included. Plain text files have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub records: Option<usize>,
    /// The records that are not trained on, by the reason.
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
    /// How many there are.
    pub records: usize,
    /// What is wrong with each, such as "it has no text".
    pub reason: String,
    /// The file and line of the first.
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
    /// The sum of their lengths.
    pub total_length: usize,
    /// How many of their tokens have a loss.
    pub tokens_with_loss: usize,
    /// The length of the shortest.
    pub shortest: usize,
    /// The length that half of them do not exceed.
    pub median: usize,
    /// The length that 95% of them do not exceed.
    pub percentile_95: usize,
    /// The length of the longest.
    pub longest: usize,
    /// How many of the samples lost their end to the context.
    pub samples_cut: usize,
    /// How many examples are no samples, because no token with a loss fits the context.
    pub samples_dropped: usize,
    /// How many tokens were lost in those two ways.
    pub tokens_cut: usize,
}

impl SampleCounts {
    /// The mean length of a sample.
    pub fn mean_length(&self) -> f64 {
        self.total_length as f64 / self.samples.max(1) as f64
    }

    /// The mean number of tokens with a loss in a sample.
    pub fn mean_tokens_with_loss(&self) -> f64 {
        self.tokens_with_loss as f64 / self.samples.max(1) as f64
    }
}

impl DataSummary {
    /// Records that the file or folder at `path` is not read, and why.
    pub fn leave_out(&mut self, path: &Path, reason: impl Into<String>) {
        self.left_out.push(LeftOut::new(path, reason));
    }

    /// The end of a one-line error about data that is missing: what was left out, if anything was.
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
