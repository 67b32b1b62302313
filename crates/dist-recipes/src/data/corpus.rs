//! Finding and reading the documents under a data path. Each file is one document.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use dist_core::{Error, Result};
use dist_log::streams::FileId;

use super::exclusions::{Exclusions, is_hidden, why_generated, why_leftover};
use super::{DataSummary, packed};
use crate::encoding::{to_utf8, unify_line_ends, why_not_text};
use crate::{Config, at_path};

/// How much of a file is looked at first, so that a large binary one is not read to its end.
const START_BYTES: u64 = 64 << 10;
/// Packed files may together unpack to this many times their size. Prose unpacks to about 3.
const MAX_UNPACKING_RATIO: u64 = 100;
/// What they may unpack to on top of that, since a small file can be very repetitive.
const UNPACKING_ALLOWANCE: u64 = 64 << 20;

pub(super) struct Document {
    pub(super) path: PathBuf,
    pub(super) text: Vec<u8>,
}

/// The documents in the order of their paths, and a summary that has only what was left out.
#[derive(Default)]
pub(super) struct Corpus {
    pub(super) documents: Vec<Document>,
    pub(super) summary: DataSummary,
}

impl Corpus {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let path = &config.data;
        let metadata = path.metadata().map_err(at_path(path))?;
        if !metadata.is_file() && !metadata.is_dir() {
            let reason = "every rank reads the data, so it must be a regular file or a folder";
            return Err(Error::invalid(path.display(), reason));
        }
        let mut reader = Reader {
            corpus: Self::default(),
            exclusions: Exclusions::of_run(config),
            seen: HashMap::new(),
            unpacking_room: UNPACKING_ALLOWANCE,
        };
        match reader.exclusions.reason(path, &metadata) {
            Some(reason) => reader.corpus.summary.leave_out(path, reason),
            None => reader.read(path, &metadata)?,
        }
        Ok(reader.corpus)
    }
}

/// The entries of a folder, in the order of their names.
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(at_path(folder))?;
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(at_path(folder))?;
    paths.sort();
    Ok(paths)
}

/// What an entry of a data folder leads to, or `None` once `summary` says why it is no data.
pub(super) fn admit(
    path: &Path,
    exclusions: &Exclusions,
    summary: &mut DataSummary,
) -> Result<Option<Metadata>> {
    let reason = match path.metadata() {
        _ if is_hidden(path) => "it is hidden",
        // What cannot be read may well be data, and may be readable on the job's other hosts.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied || !path.is_symlink() => {
            return Err(at_path(path)(error));
        }
        Err(_) => "it is a link that leads nowhere",
        Ok(metadata) if !metadata.is_file() && !metadata.is_dir() => {
            "it is a pipe, a socket or a device"
        }
        Ok(metadata) => {
            match exclusions.reason(path, &metadata).or_else(|| why_leftover(path, &metadata)) {
                Some(reason) => reason,
                None => return Ok(Some(metadata)),
            }
        }
    };
    summary.leave_out(path, reason);
    Ok(None)
}

struct Reader {
    corpus: Corpus,
    exclusions: Exclusions,
    /// The path by which each file and folder was first reached.
    seen: HashMap<FileId, PathBuf>,
    /// How many more bytes the packed files so far may unpack to.
    unpacking_room: u64,
}

impl Reader {
    fn read(&mut self, path: &Path, metadata: &Metadata) -> Result<()> {
        let id = FileId::of(metadata);
        if let Some(first) = self.seen.get(&id) {
            self.corpus.summary.leave_out(path, format!("it is {} again", first.display()));
            return Ok(());
        }
        self.seen.insert(id, path.into());
        if metadata.is_file() {
            return self.read_file(path, metadata.len()).map_err(at_path(path));
        }
        for entry in list(path)? {
            let Some(metadata) = admit(&entry, &self.exclusions, &mut self.corpus.summary)? else {
                continue;
            };
            if metadata.is_dir() && leads_up(&entry, path) {
                self.corpus.summary.leave_out(&entry, "it is a link to a folder that it lies in");
            } else {
                self.read(&entry, &metadata)?;
            }
        }
        Ok(())
    }

    fn read_file(&mut self, path: &Path, size: u64) -> io::Result<()> {
        let packed::Contents { reader, is_packed } = packed::open(path)?;
        let limit = match is_packed {
            true => self.unpacking_room.saturating_add(size.saturating_mul(MAX_UNPACKING_RATIO)),
            false => u64::MAX,
        };
        let mut contents = to_utf8(reader).take(limit.saturating_add(1));
        let mut text = Vec::new();
        contents.by_ref().take(START_BYTES).read_to_end(&mut text)?;
        let mut reason = why_not_text(&text).or_else(|| why_generated(&text).map(String::from));
        if reason.is_none() && contents.read_to_end(&mut text)? > 0 {
            reason = why_not_text(&text);
        }
        if is_packed {
            self.unpacking_room = limit.checked_sub(text.len() as u64).ok_or_else(too_large)?;
        }
        unify_line_ends(&mut text);
        if is_packed && reason.is_none() {
            reason = self.unpacked_twin(path, &text);
        }
        match reason {
            Some(reason) => self.corpus.summary.leave_out(path, reason),
            None => {
                text.shrink_to_fit();
                self.corpus.documents.push(Document { path: path.into(), text });
            }
        }
        Ok(())
    }

    /// `zstd a.txt` leaves `a.txt` beside `a.txt.zst`. Read twice, the held-out text would be
    /// trained on.
    fn unpacked_twin(&self, path: &Path, text: &[u8]) -> Option<String> {
        let twin = path.with_extension("");
        let documents = &self.corpus.documents;
        let index = documents.binary_search_by(|document| document.path.cmp(&twin)).ok()?;
        (documents[index].text == text).then(|| format!("it is {} again, packed", twin.display()))
    }
}

/// Whether `entry` is a link to its own `folder` or to one above, such as the data's parent.
fn leads_up(entry: &Path, folder: &Path) -> bool {
    match (entry.canonicalize(), folder.canonicalize()) {
        (Ok(target), Ok(folder)) => folder.starts_with(target),
        _ => false,
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!(
        "packed files may unpack to {MAX_UNPACKING_RATIO} times their size plus {} MiB, and this \
         one goes past that; unpack it first",
        UNPACKING_ALLOWANCE >> 20
    ))
}
