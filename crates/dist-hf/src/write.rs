//! Writing a folder's files, each whole or not at all.

use std::path::Path;

use dist_ckpt::{SaveOptions, files};
use dist_core::state::{Placement, Snapshot};
use dist_core::{DType, Result, Tensor, bf16, f16};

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
    files::create_folder_of(path)?;
    Ok(SaveOptions::new().save_snapshot(path, &snapshot)?)
}

/// Gives `path` these contents, or with none removes it. It never writes through a link: those of
/// a downloaded folder lead into a cache.
pub(crate) fn replace(path: &Path, contents: Option<&[u8]>) -> Result<()> {
    match contents {
        Some(contents) => files::write(path, contents)?,
        None if files::exists(path)? => files::remove(path)?,
        None => {}
    }
    Ok(())
}
