//! What a run writes, and the one rule for its paths: an output may replace only what a run wrote
//! for the same purpose, it lies in no input's or other output's place, and it can be written.
//! All of that is checked before the first step: here what needs the model, and the rest in `places`.

pub(crate) mod export;
pub(crate) mod trace;

use std::io::Write;
use std::path::Path;

use dist_core::paths::at_path;
use dist_core::{Error, Result};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::Recipe;
use crate::paths::is_on_store;

impl Recipe {
    /// Fails if the export would replace another model, or if an output cannot be written. It
    /// creates the outputs that are missing, and changes no file that is there.
    pub fn check_outputs(&self) -> Result<()> {
        let config = &self.config;
        if let Some(folder) = &config.export {
            export::check(self, folder)?;
            check_room(folder, export::bytes(self)?)?;
        }
        if let Some(folder) = &config.ckpt {
            // The first save shows whether a whole checkpoint fits.
            check_room(folder, 1)?;
        }
        config.tensorboard.iter().try_for_each(|folder| check_room(folder, 1))?;
        config.log.iter().chain(&config.trace).try_for_each(|path| dist_log::check_writable(path))
    }
}

/// Creates `folder`, and fails unless a file of this size can be written there now. A store does
/// not say how much room it has, only whether it takes a file at all.
fn check_room(folder: &Path, bytes: u64) -> Result<()> {
    if is_on_store(folder) {
        let probe = folder.join(".dkpt-probe");
        dist_ckpt::files::write(&probe, &[0])?;
        return Ok(dist_ckpt::files::remove(&probe)?);
    }
    std::fs::create_dir_all(folder).map_err(at_path(folder))?;
    let written = tempfile::tempfile_in(folder).and_then(|mut file| {
        match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP) => file.write_all(&[0]),
            // On macOS this is another number than the one above.
            Err(error) if error == Errno::NOTSUP => file.write_all(&[0]),
            Err(error) => Err(error.into()),
        }
    });
    written.map_err(|error| {
        Error::invalid(format_args!("cannot write in {}", folder.display()), error)
    })
}
