use std::fmt;

use serde::de::DeserializeOwned;

use super::value::from_json;
use super::{Placement, qualified};
use crate::{DType, Element, Error, Result};

/// The description of a saved tensor in a [`Source`], without its values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The type of the saved tensor's elements.
    pub dtype: DType,
    /// The shape of the whole tensor, however it was sharded.
    pub shape: Vec<usize>,
    /// The ranks that saved a copy of their own, ascending. Empty unless it was saved per rank.
    pub ranks: Vec<usize>,
}

impl TensorInfo {
    /// Describes a saved tensor. `ranks` must be empty unless it was saved per rank.
    pub fn new(dtype: DType, shape: Vec<usize>, ranks: Vec<usize>) -> Self {
        Self { dtype, shape, ranks }
    }
}

/// Saved state that can be read by name: a checkpoint, or a [`Snapshot`](super::Snapshot).
pub trait Source {
    /// Returns the JSON text of the small value `name`, or `None` if none was saved.
    fn value(&self, name: &str) -> Result<Option<String>>;

    /// Returns the type and shape of the tensor `name`, or `None` if none was saved.
    fn describe(&self, name: &str) -> Result<Option<TensorInfo>>;

    /// Fills `bytes` with a part of a tensor, native-endian. A part that was not saved is an
    /// error, never zeros.
    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()>;
}

/// The reader that `State::load` gets. It reads values and tensors from a [`Source`] by name, under
/// a prefix, and checks their types and shapes.
pub struct Restore<'a> {
    source: &'a dyn Source,
    prefix: String,
}

impl fmt::Debug for Restore<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Restore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl<'a> Restore<'a> {
    /// Creates a reader of `source` with no prefix, which takes names in full.
    pub fn new(source: &'a dyn Source) -> Self {
        Self { source, prefix: String::new() }
    }

    /// Returns a reader of what [`Snapshot::nest`](super::Snapshot::nest) saved under `name`.
    pub fn nest(&self, name: &str) -> Self {
        Self { source: self.source, prefix: qualified(&self.prefix, name) }
    }

    /// Reads the small value `name`. It fails if none was saved, or if it is not a `V`.
    pub fn value<V: DeserializeOwned>(&self, name: &str) -> Result<V> {
        self.optional_value(name)?.ok_or_else(|| missing("value", &qualified(&self.prefix, name)))
    }

    /// Reads the small value `name`, or returns `None` if none was saved. It fails if the value is
    /// not a `V`.
    pub fn optional_value<V: DeserializeOwned>(&self, name: &str) -> Result<Option<V>> {
        let name = qualified(&self.prefix, name);
        let parsed = self.source.value(&name)?.map(|json| from_json(&json)).transpose();
        parsed.map_err(|error| Error::invalid(format_args!("loading value `{name}`"), error))
    }

    /// Returns the type and shape of the tensor `name`, or `None` if none was saved.
    pub fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        self.source.describe(&qualified(&self.prefix, name))
    }

    /// Fills `values` with the part `placement` of the tensor `name`. It fails unless the tensor
    /// was saved with the type `T` and the whole shape `shape`, and `values` is as long as that
    /// part.
    pub fn tensor<T: Element>(
        &self,
        name: &str,
        shape: &[usize],
        placement: &Placement,
        values: &mut [T],
    ) -> Result<()> {
        let name = qualified(&self.prefix, name);
        let saved = self.source.describe(&name)?.ok_or_else(|| missing("tensor", &name))?;
        if (saved.dtype, &saved.shape[..]) != (T::DTYPE, shape) {
            return Err(Error::mismatch(
                format_args!("saved tensor `{name}`"),
                format_args!("{}{shape:?}", T::DTYPE),
                format_args!("{}{:?}", saved.dtype, saved.shape),
            ));
        }
        placement.check(&name, shape, values.len())?;
        T::fill_bytes(values, |bytes| self.source.read(&name, placement, bytes))
    }
}

fn missing(kind: &str, name: &str) -> Error {
    Error::invalid(format_args!("loading {kind} `{name}`"), "the saved state has none of this name")
}
