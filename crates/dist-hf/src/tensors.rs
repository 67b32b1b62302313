//! The tensors of a safetensors file, under other names and widened to f32.

use std::collections::BTreeMap;

use dist_ckpt::Checkpoint;
use dist_core::state::{Placement, Restore, Source, TensorInfo};
use dist_core::{DType, Error, Float, Result, bf16, f16};

/// The value that says which step a file's weights are from, and so also that distkit wrote it.
pub(crate) const STEP: &str = "step";
/// Elements that are read at a time when every weight is looked at.
#[cfg(feature = "nn")]
const WINDOW: usize = 1 << 20;

/// Returns the training step that a file of exported weights is from, or `None` for a file that
/// notes no step.
pub fn exported_step(file: &Checkpoint) -> Option<u64> {
    Restore::new(file).value(STEP).ok()
}

/// One tensor, as the file has it.
#[derive(Debug)]
pub(crate) struct Stored {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

#[derive(Debug)]
pub(crate) struct Tensors {
    pub(crate) file: Checkpoint,
    /// By the names that they are asked for.
    pub(crate) by_name: BTreeMap<String, Stored>,
}

pub(crate) fn tensor_error(name: &str, reason: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("tensor `{name}`"), reason)
}

impl Tensors {
    /// `rename` gives a stored tensor's new name, or `None` to leave it out.
    pub(crate) fn new(
        file: Checkpoint,
        rename: impl Fn(&str, &[usize]) -> Result<Option<String>>,
    ) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for tensor in file.tensors() {
            let Some(name) = rename(tensor.name, tensor.shape)? else { continue };
            let Some(dtype @ (DType::F32 | DType::F16 | DType::BF16)) = tensor.element_type.dtype()
            else {
                let what = format_args!("type of tensor `{}`", tensor.name);
                return Err(Error::mismatch(what, "f32, f16 or bf16", tensor.element_type));
            };
            let stored = Stored { name: tensor.name.into(), dtype, shape: tensor.shape.into() };
            if let Some(twin) = by_name.insert(name.clone(), stored) {
                let reason =
                    format_args!("it is there both as `{}` and as `{}`", twin.name, tensor.name);
                return Err(tensor_error(&name, reason));
            }
        }
        Ok(Self { file, by_name })
    }

    /// Adds the values of `stored` to `hash`, as f32.
    #[cfg(feature = "nn")]
    pub(crate) fn hash(&self, stored: &Stored, hash: &mut blake3::Hasher) -> Result<()> {
        let shape = &stored.shape;
        let len = shape.iter().product();
        let mut window = Vec::new();
        for start in (0..len).step_by(WINDOW) {
            window.resize(WINDOW.min(len - start) * size_of::<f32>(), 0);
            let range = Some(start..len.min(start + WINDOW));
            let offset = vec![0; shape.len()];
            let piece = dist_core::state::Piece { offset, shape: shape.clone(), range };
            self.read_as_f32(stored, &Placement::Piece(piece), &mut window)?;
            hash.update(&window);
        }
        Ok(())
    }

    fn read_as_f32(&self, stored: &Stored, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        match stored.dtype {
            DType::F16 => self.widen::<f16>(stored, placement, bytes),
            DType::BF16 => self.widen::<bf16>(stored, placement, bytes),
            _ => self.file.read(&stored.name, placement, bytes),
        }
    }

    fn widen<F: Float<Wide = f32>>(
        &self,
        stored: &Stored,
        placement: &Placement,
        bytes: &mut [u8],
    ) -> Result<()> {
        let wide = bytes.as_chunks_mut().0;
        let mut narrow = vec![F::default(); wide.len()];
        Restore::new(&self.file).tensor(&stored.name, &stored.shape, placement, &mut narrow)?;
        let mut values = vec![0.0; narrow.len()];
        F::widen(&narrow, &mut values);
        wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.to_ne_bytes());
        Ok(())
    }
}

impl Source for Tensors {
    fn value(&self, _: &str) -> Result<Option<String>> {
        Ok(None)
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        let stored = self.by_name.get(name);
        Ok(stored.map(|stored| TensorInfo::new(DType::F32, stored.shape.clone(), Vec::new())))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        let stored =
            self.by_name.get(name).ok_or_else(|| Error::invalid(name, "no such parameter"))?;
        self.read_as_f32(stored, placement, bytes)
    }
}
