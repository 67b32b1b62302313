//! Finds the files under the data paths, each once and in the order of their paths.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dist_core::paths::at_path;
use dist_core::{Error, Result};
use dist_log::streams::FileId;

use super::scan::{Scan, UNPACKING_ALLOWANCE, scan};
use crate::files::{Exclusions, admit, list};
use crate::{DataSummary, Source};

pub(super) struct Found {
    pub(super) path: PathBuf,
    /// Whether the user named this very file, and not a folder that it lies in.
    pub(super) is_named: bool,
    pub(super) modified: Option<SystemTime>,
    pub(super) scan: Scan,
}

struct Walk<'a> {
    found: Vec<Found>,
    summary: &'a mut DataSummary,
    exclusions: &'a Exclusions,
    /// The path by which each file and folder was first reached.
    seen: HashMap<FileId, PathBuf>,
    /// The [`identity`] of each file in `found`.
    identities: HashSet<blake3::Hash>,
    unpacking_room: u64,
}

/// The files that may be data. `summary` is told of the others.
pub(super) fn walk(source: &Source, summary: &mut DataSummary) -> Result<Vec<Found>> {
    let mut walk = Walk {
        found: Vec::new(),
        summary,
        exclusions: &source.exclusions,
        seen: HashMap::new(),
        identities: HashSet::new(),
        unpacking_room: UNPACKING_ALLOWANCE,
    };
    for path in &source.paths {
        let metadata = path.metadata().map_err(at_path(path))?;
        if !metadata.is_file() && !metadata.is_dir() {
            let reason = "every rank reads the data, so it must be a regular file or a folder";
            return Err(Error::invalid(path.display(), reason));
        }
        match walk.exclusions.reason(path, &metadata) {
            Some(reason) => walk.summary.leave_out(path, reason),
            None => walk.visit(path, &metadata, true)?,
        }
    }
    Ok(walk.found)
}

impl Walk<'_> {
    fn visit(&mut self, path: &Path, metadata: &Metadata, is_named: bool) -> Result<()> {
        let id = FileId::of(metadata);
        if let Some(first) = self.seen.get(&id) {
            self.summary.leave_out(path, format!("it is {} again", first.display()));
            return Ok(());
        }
        self.seen.insert(id, path.into());
        if metadata.is_file() {
            return self.visit_file(path, metadata, is_named);
        }
        for entry in list(path)? {
            let Some(metadata) = admit(&entry, self.exclusions, &mut self.summary.left_out)? else {
                continue;
            };
            if metadata.is_dir() && leads_up(&entry, path) {
                self.summary.leave_out(&entry, "it is a link to a folder that it lies in");
            } else {
                self.visit(&entry, &metadata, false)?;
            }
        }
        Ok(())
    }

    fn visit_file(&mut self, path: &Path, metadata: &Metadata, is_named: bool) -> Result<()> {
        // `zstd a.txt` leaves `a.txt` beside `a.txt.zst`. Read twice, the held-out text would be
        // trained on.
        let twin = path.with_extension("");
        match scan(path, metadata.len(), &mut self.unpacking_room).map_err(at_path(path))? {
            Err(reason) => self.summary.leave_out(path, reason),
            Ok(scan) if scan.is_packed && self.identities.contains(&identity(&twin, &scan)) => {
                self.summary.leave_out(path, format!("it is {} again, packed", twin.display()));
            }
            Ok(scan) => {
                self.identities.insert(identity(path, &scan));
                let modified = metadata.modified().ok();
                self.found.push(Found { path: path.into(), is_named, modified, scan });
            }
        }
        Ok(())
    }
}

/// A hash of a path and of a file's contents.
fn identity(path: &Path, scan: &Scan) -> blake3::Hash {
    blake3::keyed_hash(scan.hash.as_bytes(), path.as_os_str().as_encoded_bytes())
}

/// Whether `entry` is a link to its own `folder` or to one above, such as the data's parent.
fn leads_up(entry: &Path, folder: &Path) -> bool {
    match (entry.canonicalize(), folder.canonicalize()) {
        (Ok(target), Ok(folder)) => folder.starts_with(target),
        _ => false,
    }
}
