//! The files beside checkpoints, such as a model's `config.json`, on a disk or an object store.
//!
//! These take `s3://bucket/key` where [`std::fs`] would take it for a folder named `s3:`. A store
//! has no folders of its own: there, a folder is the prefix of the objects in it.

use std::path::Path;

use crate::Result;
use crate::storage::{Kind, Replacement, Storage, folder_of, is_on_store};

/// Fails if `path` is a URL that is malformed, or that this build cannot reach. It asks no store.
pub fn check_url(path: &Path) -> Result<()> {
    Storage::default().check(path)
}

/// Returns whether anything is at `path`, on a disk or an object store. Unlike with
/// [`Path::exists`], a store that cannot be reached is an error.
pub fn exists(path: &Path) -> Result<bool> {
    match is_on_store(path) {
        true => Ok(Storage::default().kind(path)? != Kind::Missing),
        false => Ok(path.exists()),
    }
}

/// Returns whether `path` is a folder, on a disk or an object store. Unlike with [`Path::is_dir`],
/// a store that cannot be reached is an error.
pub fn is_folder(path: &Path) -> Result<bool> {
    match is_on_store(path) {
        true => Ok(Storage::default().kind(path)? == Kind::Folder),
        false => Ok(path.is_dir()),
    }
}

/// Durably creates the folder that `path` lies in, and those above it, where they are missing.
pub fn create_folder_of(path: &Path) -> Result<()> {
    Storage::default().create_folders(folder_of(path))
}

/// Gives `path` these contents, atomically and durably, and creates its folder. It replaces a
/// link, and never writes through one.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    create_folder_of(path)?;
    let replacement = Replacement::begin(&Storage::default(), path)?;
    replacement.file().write_at(0, contents)?;
    replacement.commit()
}

/// Removes the file at `path`, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    Storage::default().remove(path)
}
