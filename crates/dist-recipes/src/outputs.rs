//! The paths that a run writes to.

use std::fs::File;
use std::path::Path;

use dist_core::Result;

use crate::gpt2::export::check_export;
use crate::{Config, Recipe, at_path};

pub(crate) fn open_to_append(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).map_err(at_path(path))
}

impl Recipe {
    /// Creates the files and folders that the run will write, so that a bad path fails before the
    /// training and not after it.
    pub fn check_outputs(&self) -> Result<()> {
        let Config { ckpt, export, log, trace, .. } = &self.config;
        for folder in ckpt.iter().chain(export) {
            std::fs::create_dir_all(folder).map_err(at_path(folder))?;
        }
        export
            .iter()
            .filter(|_| self.data.language().is_some())
            .try_for_each(|it| check_export(it))?;
        log.iter().chain(trace).try_for_each(|path| open_to_append(path).map(drop))
    }
}
