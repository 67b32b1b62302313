//! Writing a GPT-2 as a folder that `transformers` loads.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use dist_core::{Error, Result};

use super::{COMPANIONS, CONFIG, Description, TOKENIZER, WEIGHTS_FILE};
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

/// Fails if an export would replace or remove a file that is not an earlier model's.
pub(crate) fn check_export(folder: &Path) -> Result<()> {
    let is_there = |name: &&str| folder.join(name).exists();
    match [CONFIG, TOKENIZER].into_iter().chain(COMPANIONS).find(is_there) {
        Some(name) if !is_there(&WEIGHTS_FILE) => Err(Error::invalid(
            folder.join(name).display(),
            format_args!("the export would overwrite it, and no {WEIGHTS_FILE} lies beside it"),
        )),
        _ => Ok(()),
    }
}

/// Whole or not at all, and never through a link: those of a downloaded folder lead into a cache.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::create(&temporary)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    std::fs::rename(temporary, path)
}
