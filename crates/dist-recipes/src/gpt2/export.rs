//! Writing a GPT-2 as a folder that `transformers` loads.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dist_core::Result;

use super::{COMPANIONS, CONFIG, Description, TOKENIZER};
use crate::at_path;

impl Description {
    /// Writes every file but the weights, over those of any model that the folder held.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let config = self.architecture.to_json();
        let companions = COMPANIONS.map(|name| (name, self.companions.get(name)));
        let essentials = [(TOKENIZER, Some(&self.tokenizer_json)), (CONFIG, Some(&config))];
        companions.into_iter().chain(essentials).try_for_each(|(name, text)| {
            let path = folder.join(name);
            match text {
                Some(text) => replace(&path, text),
                None if path.exists() => std::fs::remove_file(&path),
                None => Ok(()),
            }
            .map_err(at_path(&path))
        })
    }
}

/// The files that an export writes or removes beside the weights.
pub(crate) fn side_files() -> impl Iterator<Item = &'static str> {
    [CONFIG, TOKENIZER].into_iter().chain(COMPANIONS)
}

/// Whole or not at all, and never through a link: those of a downloaded folder lead into a cache.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    // As for any new file, the umask takes its part of these.
    let permissions = Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
