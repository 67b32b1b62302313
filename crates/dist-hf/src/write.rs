//! Writing a folder's files, each whole or not at all.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dist_ckpt::SaveOptions;
use dist_core::state::{Placement, Snapshot};
use dist_core::{DType, Error, Result, Tensor, bf16, f16};

use crate::tensors::STEP;

/// Writes tensors of f32, bf16 or f16 as a safetensors file that Hugging Face's loaders take, and
/// creates its folder. The file notes the training `step` that they are from.
pub fn write_tensors<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (String, &'a Tensor)>,
    step: u64,
) -> Result<()> {
    let mut snapshot = Snapshot::default();
    for (name, tensor) in tensors {
        let shape = tensor.shape();
        let whole = Placement::Replicated;
        match tensor.dtype() {
            DType::BF16 => snapshot.tensor(&name, shape, whole, tensor.as_slice::<bf16>()?),
            DType::F16 => snapshot.tensor(&name, shape, whole, tensor.as_slice::<f16>()?),
            _ => snapshot.tensor(&name, shape, whole, tensor.as_slice::<f32>()?),
        }?;
    }
    snapshot.value("format", "pt")?;
    snapshot.value(STEP, &step)?;
    create_folder_of(path).map_err(|error| Error::invalid(path.display(), error))?;
    Ok(SaveOptions::new().save_snapshot(path, &snapshot)?)
}

/// Gives `path` these contents, or with none removes it.
pub(crate) fn replace(path: &Path, contents: Option<&[u8]>) -> Result<()> {
    let result = match contents {
        Some(contents) => write_and_rename(path, contents),
        None if path.exists() => std::fs::remove_file(path),
        None => Ok(()),
    };
    result.map_err(|error| Error::invalid(path.display(), error))
}

fn create_folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).map(|()| folder)
}

/// It never writes through a link: those of a downloaded folder lead into a cache.
fn write_and_rename(path: &Path, contents: &[u8]) -> io::Result<()> {
    // As for any new file, the umask takes its part of these.
    let permissions = Permissions::from_mode(0o666);
    let mut file =
        tempfile::Builder::new().permissions(permissions).tempfile_in(create_folder_of(path)?)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
