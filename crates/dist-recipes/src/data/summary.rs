//! What was read, and what was not.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

/// How many of the entries that were left out are named when a summary is displayed.
const MAX_NAMED: usize = 8;

/// What a [`Recipe`](crate::Recipe) read from its [`data`](crate::Config::data) path.
///
/// It displays as a line of counts, a line for each note, and a line for each of the first few
/// entries that were left out. The counts include the held-out part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DataSummary {
    /// The number of files that were read.
    pub files: usize,
    /// The size of their text, or of their pixels and labels, once unpacked and decoded.
    pub bytes: usize,
    /// The number of tokens, end-of-text tokens included. Images have none.
    pub tokens: Option<usize>,
    /// The number of images. Text has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<usize>,
    /// Every file and folder that was not read, in path order.
    pub left_out: Vec<LeftOut>,
    /// Whatever else the user should know about how the data was read, in whole sentences.
    pub notes: Vec<String>,
}

/// A file or folder under the data path that is not trained on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its path, which starts with the data path as that was given.
    #[serde(serialize_with = "as_text")]
    pub path: PathBuf,
    /// Why it was left out, such as "it is hidden".
    pub reason: String,
}

/// A name that is not UTF-8 must not make the whole summary fail to serialise.
fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl DataSummary {
    pub(super) fn leave_out(&mut self, path: &Path, reason: impl Into<String>) {
        self.left_out.push(LeftOut { path: path.into(), reason: reason.into() });
    }

    /// The end of a one-line error about data that is missing: what was left out, if anything was.
    pub(super) fn omissions(&self) -> String {
        match &self.left_out[..] {
            [] => String::new(),
            [only] => format!("; left out {only}"),
            [first, rest @ ..] => format!("; left out {first}, and {} more", rest.len()),
        }
    }
}

impl fmt::Display for DataSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.files == 1 { "" } else { "s" };
        write!(f, "read {} file{plural}: {} bytes", self.files, self.bytes)?;
        if let Some(tokens) = self.tokens {
            write!(f, ", {tokens} tokens")?;
        }
        if let Some(images) = self.images {
            write!(f, ", {images} images")?;
        }
        for note in &self.notes {
            write!(f, "\n{note}")?;
        }
        // Hidden entries sort first and matter least, so they must not crowd out the others.
        let mut entries: Vec<_> = self.left_out.iter().collect();
        entries.sort_by_key(|entry| super::exclusions::is_hidden(&entry.path));
        for entry in entries.iter().take(MAX_NAMED) {
            write!(f, "\nleft out {entry}")?;
        }
        if entries.len() > MAX_NAMED {
            write!(f, "\nleft out {} more", entries.len() - MAX_NAMED)?;
        }
        Ok(())
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A file's name may hold line ends and escape sequences.
        let line = format!("{}: {}", self.path.display(), self.reason);
        f.write_str(&line.replace(char::is_control, "\u{fffd}"))
    }
}
