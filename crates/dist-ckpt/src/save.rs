//! The calls that save one checkpoint, in the format that its path asks for.

use std::path::Path;

use dist_core::state::Snapshot;
use serde::Serialize;

use crate::format::header::FIRST_VERSION;
use crate::format::writer;
use crate::safetensors::{self, Export};
use crate::sink::{self, Contents, Pieces};
use crate::storage::Replacement;
use crate::target::Target;
use crate::{Checkpoint, Result, SaveOptions, structs};

impl SaveOptions {
    /// Saves any `Serialize` value to `path` with these options. [`save`](crate::save) says how its
    /// tensors are named.
    pub fn save(&self, path: impl AsRef<Path>, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.write(path.as_ref(), None, &|sink| structs::emit(value, sink))
    }

    /// Saves the snapshot of a [`State`](dist_core::State) that this process holds all of. The
    /// pieces of each tensor are joined, and a gap between them is an error.
    pub fn save_snapshot(&self, path: impl AsRef<Path>, snapshot: &Snapshot<'_>) -> Result<()> {
        self.write(path.as_ref(), None, &|sink| sink::emit_snapshot(snapshot, Pieces::Joined, sink))
    }

    /// Copies all that the checkpoint `from` holds to `path`, in the format that `path` names and
    /// with these options, a few MiB at a time.
    ///
    /// If `from` is a single file, `path` may be that file. Any other `path` that would replace or
    /// remove a file of `from` is refused, and so is an existing file that is not a checkpoint.
    pub fn convert(&self, from: &Checkpoint, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), Some(from), &|sink| from.emit(sink))
    }

    fn write(
        &self,
        path: &Path,
        source: Option<&Checkpoint>,
        contents: Contents<'_>,
    ) -> Result<()> {
        let target = Target::new(&self.storage, path, source)?;
        if safetensors::is_named(path) {
            return self.write_safetensors(&target, contents);
        }
        let replacement = Replacement::begin(&self.storage, path)?;
        let written = writer::write_chunks(replacement.file(), None, contents, self)?;
        writer::write_index(replacement.file(), FIRST_VERSION, 0, &written)?;
        replacement.commit()
    }

    fn write_safetensors(&self, target: &Target<'_>, contents: Contents<'_>) -> Result<()> {
        let export = Export::plan(target.path, contents, self)?;
        let outdated = if export.has_index() {
            let single = target.older_single_file()?;
            export.files().try_for_each(|shard| target.check_replaceable(shard))?;
            Vec::from_iter(single)
        } else {
            target.older_index_files()?
        };
        export.write(contents, self)?;
        target.remove_outdated(&outdated)
    }
}
