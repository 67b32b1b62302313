//! One model's part of the cache, laid out as Python's `huggingface_hub` does it.
//!
//! | in `models--owner--model/` | is |
//! |---|---|
//! | `blobs/ETAG` | a whole file, named by the hash that the hub gives it |
//! | `snapshots/COMMIT/FILE` | a link to a blob |
//! | `.no_exist/COMMIT/FILE` | an empty file, which says that the commit has no such file |
//! | `trees/COMMIT.json` | the list of a commit's files, which Python's `hf download` leaves |
//! | `refs/REVISION` | the commit of a branch or a tag |

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::failure::{Outcome, at_path};
use super::name::is_commit;

/// The most that is read of an index, or of a list of a commit's files.
pub(super) const MAX_JSON_BYTES: u64 = 64 << 20;

pub(super) struct Cache {
    root: PathBuf,
    pub(super) blobs: PathBuf,
    pub(super) locks: PathBuf,
}

impl Cache {
    pub(super) fn new(cache: &Path, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        let root = cache.join(&folder);
        Self { blobs: root.join("blobs"), locks: cache.join(".locks").join(folder), root }
    }

    /// The commit that `revision` is, or that it stood for when it was last fetched.
    pub(super) fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Records that `revision` stands for `commit`. The caller holds the model's lock.
    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Outcome<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        // Readers take no lock, so the file must change all at once.
        let draft = self.root.join("ref.incomplete");
        let write = |path: &Path| {
            let mut file = File::create(&draft)?;
            file.write_all(commit.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, path)
        };
        create(&self.root.join("refs").join(revision), write)
    }

    pub(super) fn snapshot(&self, commit: &str) -> Snapshot {
        let tree = read_json::<Tree>(&self.root.join(format!("trees/{commit}.json")));
        Snapshot {
            folder: self.root.join("snapshots").join(commit),
            absences: self.root.join(".no_exist").join(commit),
            tree: tree.ok().filter(|tree| tree.format_version == 1),
        }
    }
}

#[derive(Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, IgnoredAny>,
}

/// What the cache has and knows of one commit.
pub(super) struct Snapshot {
    pub(super) folder: PathBuf,
    absences: PathBuf,
    tree: Option<Tree>,
}

impl Snapshot {
    pub(super) fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether the commit has `file`, cached or not, or `None` if only the hub can tell.
    pub(super) fn is_in_commit(&self, file: &str) -> Option<bool> {
        if self.has(file) {
            Some(true)
        } else if self.absences.join(file).is_file() {
            Some(false)
        } else {
            self.tree.as_ref().map(|tree| tree.files.contains_key(file))
        }
    }

    /// Whether `file` is neither cached nor known not to exist.
    pub(super) fn needs(&self, file: &str) -> bool {
        !self.has(file) && self.is_in_commit(file) != Some(false)
    }

    pub(super) fn mark_absent(&self, file: &str) -> Outcome<()> {
        create(&self.absences.join(file), |path| fs::write(path, ""))
    }

    /// Makes `file` a link to the blob `etag`. It is relative, so that the cache can be moved.
    pub(super) fn link(&self, file: &str, etag: &str) -> Outcome<()> {
        let up = "../".repeat(Path::new(file).components().count() + 1);
        let blob = Path::new(&up).join("blobs").join(etag);
        create(&self.folder.join(file), |path| {
            if path.is_symlink() && !path.exists() {
                fs::remove_file(path)?;
            }
            match std::os::unix::fs::symlink(blob, path) {
                // Python has just made the same link.
                Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_file() => Ok(()),
                linked => linked,
            }
        })
    }
}

/// Creates the folders above `path`, and then has `make` create the file.
pub(super) fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Outcome<T> {
    let folders = path.parent().map_or(Ok(()), fs::create_dir_all);
    folders.and_then(|()| make(path)).map_err(at_path(path))
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        return Err(io::Error::other(format!("it has more than {} MiB", MAX_JSON_BYTES >> 20)));
    }
    Ok(serde_json::from_slice(&bytes)?)
}
