//! A file that is not trained on, and why.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

/// A file or folder under the data path that is not trained on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// The path of the file or folder, which starts with the data path as that was given.
    #[serde(serialize_with = "as_text")]
    pub path: PathBuf,
    /// Why the file or folder was left out, such as "it is hidden".
    pub reason: String,
}

impl LeftOut {
    pub(crate) fn new(path: &Path, reason: impl Into<String>) -> Self {
        Self { path: path.into(), reason: reason.into() }
    }
}

/// A name that is not UTF-8 must not make the whole summary fail to serialise.
fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A file's name may hold line ends and escape sequences.
        let line = format!("{}: {}", self.path.display(), self.reason);
        f.write_str(&line.replace(char::is_control, "\u{fffd}"))
    }
}
