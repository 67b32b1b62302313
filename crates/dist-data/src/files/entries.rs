//! A folder's entries, and which of them may be data.

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

use dist_core::Result;
use dist_core::paths::at_path;

use super::exclusions::{Exclusions, is_hidden, why_leftover};
use super::left_out::LeftOut;

/// Lists the paths of the entries in `folder`, in the order of their names.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(at_path(folder))?;
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(at_path(folder))?;
    paths.sort();
    Ok(paths)
}

/// Returns the metadata of what `path`, an entry of a data folder, leads to. If it is no data, such
/// as a hidden file, a saved model or one of the `exclusions`, this adds the reason to `left_out`
/// and returns `None`. An entry whose metadata cannot be read is an error, unless it is a broken
/// link.
pub fn admit(
    path: &Path,
    exclusions: &Exclusions,
    left_out: &mut Vec<LeftOut>,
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
    left_out.push(LeftOut::new(path, reason));
    Ok(None)
}
