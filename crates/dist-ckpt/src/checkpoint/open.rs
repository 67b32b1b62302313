//! Finds the index of whatever a path leads to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Checkpoint;
use crate::format::header::Header;
use crate::format::index::Index;
use crate::identify::{FileType, identify};
use crate::layout::{Layout, MANIFEST};
use crate::storage::{Kind, OpenFile, Storage};
use crate::{Error, Result, safetensors};

pub(super) fn open(storage: &Storage, path: &Path) -> Result<Checkpoint> {
    let file = match storage.kind(path)? {
        Kind::Folder => storage.open(&find_in_folder(storage, path)?)?,
        _ => storage.open(path)?,
    };
    open_file(storage, file)
}

fn find_in_folder(storage: &Storage, folder: &Path) -> Result<PathBuf> {
    let layout = Layout { storage, root: folder };
    if let Some(&newest) = layout.committed_steps()?.last() {
        return Ok(match find_export(storage, folder)? {
            Some(export) if step_of(storage, &export).is_some_and(|step| step > newest) => export,
            _ => layout.manifest(newest),
        });
    }
    if storage.kind(&folder.join(MANIFEST))? != Kind::Missing {
        return Ok(folder.join(MANIFEST));
    }
    let nothing = "a folder with no finished checkpoint and no model.safetensors";
    find_export(storage, folder)?.ok_or_else(|| Error::foreign(folder, nothing))
}

/// A folder's weights in safetensors. The single file wins, as it does in `transformers`.
fn find_export(storage: &Storage, folder: &Path) -> Result<Option<PathBuf>> {
    for name in ["model.safetensors", "model.safetensors.index.json"] {
        if storage.kind(&folder.join(name))? != Kind::Missing {
            return Ok(Some(folder.join(name)));
        }
    }
    Ok(None)
}

/// The step that an export says it is from. One that cannot be read must not hide the steps.
fn step_of(storage: &Storage, export: &Path) -> Option<u64> {
    let export = open_file(storage, storage.open(export).ok()?).ok()?;
    export.index.values.get("step")?.parse().ok()
}

pub(super) fn open_file(storage: &Storage, file: OpenFile) -> Result<Checkpoint> {
    let (header, index) = match identify(&file)? {
        FileType::Distkit => {
            let header = Header::read(&file)?;
            if header.is_shard {
                return Err(Error::foreign(file.path(), "one shard of one; open its folder"));
            }
            (Some(header), Index::read(&file, &header)?)
        }
        FileType::Safetensors => (None, safetensors::read_file(&file)?),
        FileType::Json => (None, safetensors::read_index(storage, &file)?),
    };
    Ok(Checkpoint {
        storage: storage.clone(),
        file: Arc::new(file),
        header,
        index,
        open_shards: Default::default(),
        scratch: Default::default(),
        pool: Default::default(),
    })
}
