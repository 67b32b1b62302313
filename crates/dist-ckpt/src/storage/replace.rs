use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Kind, Lock, OpenFile, Storage, folder_of, is_on_store};
use crate::{Error, Result};

/// A random number, never 0, that tells one save's files from another's.
pub(crate) fn new_save_id() -> Result<u64> {
    getrandom::u64().map(|id| id.max(1)).map_err(|error| Error::invalid("naming a save", error))
}

/// A save's id from the sixteen hexadecimal digits that stand for it in a file's name.
pub(crate) fn parse_save_id(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok().filter(|id| format!("{id:016x}") == text)
}

const TEMPORARY_PREFIX: &str = ".dkpt-";

/// Whether a [`Replacement`] gave a file this name.
pub(crate) fn is_temporary(name: &str) -> bool {
    let middle = name.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.strip_suffix(".tmp"));
    middle.and_then(|middle| parse_save_id(middle.split_once('-')?.1)).is_some()
}

/// A file that takes its target's place, whole or not at all. On a disk, whoever has the old file
/// open or mapped goes on seeing it.
pub(crate) struct Replacement {
    storage: Storage,
    /// Where it is until it is committed, if it has a name by then.
    temporary: Option<PathBuf>,
    file: OpenFile,
    /// Tells other saves that the temporary file is no leftover.
    _lock: Option<Lock>,
}

impl Replacement {
    pub(crate) fn begin(storage: &Storage, target: &Path) -> Result<Self> {
        if !is_on_store(target) {
            return Self::begin_revocable(storage, target);
        }
        // A store shows nothing of an upload before its end, and copies no object above 5 GB.
        name_of(storage, target)?;
        let file = storage.create(target)?;
        Ok(Self { storage: storage.clone(), temporary: None, file, _lock: None })
    }

    /// One that is first written beside its target, on a store too. Once it is synced, whoever
    /// removes that file makes sure that it is never committed.
    pub(crate) fn begin_revocable(storage: &Storage, target: &Path) -> Result<Self> {
        let name = name_of(storage, target)?;
        // A checksum of the name, since the name itself may be as long as names can be.
        let prefix = format!("{TEMPORARY_PREFIX}{:08x}-", crc32fast::hash(name.as_encoded_bytes()));
        let folder = folder_of(target);
        remove_leftovers(storage, folder, &prefix);
        let temporary = folder.join(format!("{prefix}{:016x}.tmp", new_save_id()?));
        let file = storage.of(target)?.create(&temporary).map_err(Error::io("create", target))?;
        let file = OpenFile::new(target, file);
        let _lock = storage.try_lock(&temporary).ok().flatten();
        Ok(Self { storage: storage.clone(), temporary: Some(temporary), file, _lock })
    }

    pub(crate) fn file(&self) -> &OpenFile {
        &self.file
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.file.sync()?;
        let target = self.file.path();
        self.temporary.iter().try_for_each(|temporary| self.storage.rename(temporary, target))?;
        self.temporary = None;
        self.storage.sync_folder(folder_of(target))
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            // The save has already failed; the next one removes what this cannot.
            self.storage.remove(temporary).ok();
        }
    }
}

/// The name of `target` in its folder, unless no file can take its place.
fn name_of<'a>(storage: &Storage, target: &'a Path) -> Result<&'a OsStr> {
    let (Kind::Missing | Kind::File, Some(name)) = (storage.kind(target)?, target.file_name())
    else {
        let what = format_args!("saving {}", target.display());
        return Err(Error::invalid(what, "it is a folder or a device, not a file"));
    };
    Ok(name)
}

/// Removes what killed saves to the same target left. Failing to is no reason to lose this save.
fn remove_leftovers(storage: &Storage, folder: &Path, prefix: &str) {
    for name in storage.list(folder).unwrap_or_default() {
        let path = folder.join(&name);
        if name.starts_with(prefix)
            && is_temporary(&name)
            && matches!(storage.kind(&path), Ok(Kind::File))
            && matches!(storage.try_lock(&path), Ok(Some(_)))
        {
            storage.remove(&path).ok();
        }
    }
}
