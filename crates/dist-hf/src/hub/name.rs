//! Tells a name on the hub from a path, and checks every word that becomes part of a path or a URL.

use std::io::ErrorKind;
use std::path::Path;

use dist_core::{Error, Result};

const DEFAULT_BRANCH: &str = "main";
/// This leaves room for a suffix in the 255 bytes that a file's name may have.
const MAX_WORD_BYTES: usize = 200;

/// A model on the hub.
pub(super) struct Name {
    /// The repository, as `owner/model`.
    pub(super) repository: String,
    /// A branch, a tag or a commit.
    pub(super) revision: String,
    /// Whether the hub is asked for the revision's commit even if the cache has one.
    pub(super) wants_newest: bool,
}

impl Name {
    /// Returns `None` if `path` exists, and fails if it cannot be a name on the hub either.
    pub(super) fn unless_local(path: &Path) -> Result<Option<Self>> {
        dist_core::paths::require_local("a model, unless it is a name such as owner/model", path)?;
        let parsed = match path.metadata() {
            Ok(_) => return Ok(None),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                path.to_str().ok_or("there is no such folder").and_then(Self::parse)
            }
            Err(error) => return Err(Error::invalid(path.display(), error)),
        };
        let shown = path.to_string_lossy().replace(char::is_control, " ");
        parsed.map(Some).map_err(|reason| Error::invalid(shown, reason))
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let (repository, revision) = match text.split_once('@') {
            Some((repository, revision)) => (repository, Some(revision)),
            None => (text, None),
        };
        let Some((owner, model)) = repository.split_once('/') else {
            return Err("there is no such folder, and a name on the hub has the form owner/model");
        };
        // The cache joins the two with `--`, which the hub therefore allows in neither.
        let is_name = is_plain(owner) && is_plain(model) && !repository.contains("--");
        if !is_name || Path::new(owner).is_dir() {
            return Err("there is no such folder");
        }
        if revision.is_some_and(|revision| !revision.split('/').all(is_plain)) {
            return Err("there is no such folder, and what follows @ is no branch, tag or commit");
        }
        Ok(Self {
            repository: repository.to_owned(),
            revision: revision.unwrap_or(DEFAULT_BRANCH).to_owned(),
            wants_newest: revision == Some(DEFAULT_BRANCH),
        })
    }
}

/// Whether `word` names a file right inside a folder, and needs no escaping in a URL.
pub(super) fn is_plain(word: &str) -> bool {
    (1..=MAX_WORD_BYTES).contains(&word.len())
        && !word.starts_with('.')
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub(super) fn is_commit(word: &str) -> bool {
    word.len() == 40 && is_hexadecimal(word)
}

pub(super) fn is_sha256(word: &str) -> bool {
    word.len() == 64 && is_hexadecimal(word)
}

fn is_hexadecimal(word: &str) -> bool {
    word.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
