//! The files and folders that are never data, whatever they hold.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use dist_hf::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, is_model_file};
use dist_log::streams::{FileId, redirections};

use super::paths::{holds_step, is_step_name, resolve};

/// One of a run's own files or folders.
#[derive(Clone, Debug)]
struct Own {
    /// Absolute, and with no links in it.
    path: PathBuf,
    /// `None` if it does not exist yet.
    id: Option<FileId>,
    /// For a folder: whether an entry of this name is the run's.
    entries: Option<fn(&str) -> bool>,
    /// Whether it is a folder that the data lies in, as with `--export .`.
    holds_data: bool,
    reason: &'static str,
}

/// The files and folders of the program that reads the data, which must not be taken for data
/// however they are spelled or linked. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Exclusions {
    own: Vec<Own>,
    /// The files that standard output and standard error go to.
    streams: Vec<FileId>,
    /// The data paths, absolute and with no links in them.
    data: Vec<PathBuf>,
}

impl Exclusions {
    /// Creates the exclusions of a run whose data is at `paths`. At first they are only the files
    /// that its standard output and standard error go to.
    pub fn for_data(paths: &[PathBuf]) -> Self {
        let data = paths.iter().map(|path| resolve(path)).collect();
        Self { own: Vec::new(), streams: redirections(), data }
    }

    /// Excludes a file, or a whole folder, which need not exist yet. `reason` reads like "it is
    /// this run's log".
    pub fn add(&mut self, path: &Path, reason: &'static str) {
        self.push(path, None, reason);
    }

    /// Excludes a folder that the run shares with the user. If the data lies inside it, as with
    /// `--export .`, only the entries whose names `is_own` accepts are left out.
    pub fn add_folder(&mut self, path: &Path, is_own: fn(&str) -> bool, reason: &'static str) {
        self.push(path, Some(is_own), reason);
    }

    fn push(&mut self, path: &Path, entries: Option<fn(&str) -> bool>, reason: &'static str) {
        let path = resolve(path);
        let id = FileId::at(&path);
        let holds_data = entries.is_some() && self.data.iter().any(|it| it.starts_with(&path));
        self.own.push(Own { path, id, entries, holds_data, reason });
    }

    /// Returns why the file or folder at `path` is excluded, or `None` if it is not. `metadata` is
    /// that of `path` with its links followed.
    pub fn reason(&self, path: &Path, metadata: &Metadata) -> Option<&'static str> {
        let id = FileId::of(metadata);
        if self.streams.contains(&id) {
            return Some("this run's standard output or error goes to it");
        }
        if self.own.is_empty() {
            return None;
        }
        let real = path.canonicalize().ok()?;
        let covers = |own: &&Own| {
            if real == own.path || own.id == Some(id) {
                return !own.holds_data;
            }
            // A folder that is left out is not entered, but a link or the data path can lead into it.
            let entry = real.strip_prefix(&own.path).ok().and_then(|it| it.iter().next()?.to_str());
            entry.zip(own.entries).is_some_and(|(name, is_own)| is_own(name))
        };
        self.own.iter().find(covers).map(|own| own.reason)
    }
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Returns whether the last component of `path` starts with a dot.
pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Returns whether `folder` has a `CACHEDIR.TAG` that marks it as a cache, as cargo's `target`
/// does.
pub fn is_cache(folder: &Path) -> bool {
    folder.join("CACHEDIR.TAG").exists()
}

fn holds_model(folder: &Path) -> bool {
    let weights = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"];
    let has = |name| folder.join(name).exists();
    (has(CONFIG) && weights.into_iter().any(has)) || (has(ADAPTER_CONFIG) && has(ADAPTER_WEIGHTS))
}

/// Why an entry of a data folder is something that a program left there, such as an earlier run.
pub(super) fn why_leftover(path: &Path, metadata: &Metadata) -> Option<&'static str> {
    if !metadata.is_dir() {
        let is_of_model = is_model_file(name_of(path)) && path.parent().is_some_and(holds_model);
        is_of_model.then_some("it belongs to a saved model")
    } else if is_cache(path) {
        Some("its CACHEDIR.TAG marks it as a cache")
    } else if holds_model(path) {
        Some("it is a saved model")
    } else if is_step_name(name_of(path)) && holds_step(path) {
        Some("it is a checkpoint")
    } else {
        None
    }
}

/// Why a text that starts like this is one that a program wrote, and no data.
pub(crate) fn why_generated(start: &[u8]) -> Option<&'static str> {
    let starts_with_number_between = |before: &str, after: &str| {
        start.strip_prefix(before.as_bytes()).is_some_and(|rest| {
            let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
            rest[digits..].starts_with(after.as_bytes())
        })
    };
    if starts_with_number_between(r#"{"step":"#, r#","seconds":"#) {
        Some("it is the log of a run")
    } else if starts_with_number_between(r#"{"steps":"#, r#","skipped_steps":"#) {
        Some("it is the report of a run")
    } else if start.starts_with(br#"{"traceEvents":["#) {
        Some("it is the trace of a run")
    } else if start.starts_with(b"version https://git-lfs") {
        Some("it is a Git LFS pointer; `git lfs pull` fetches the real file")
    } else {
        None
    }
}
