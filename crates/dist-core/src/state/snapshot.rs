use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use super::value::to_json;
use super::{Placement, Source, State, TensorInfo, qualified};
use crate::{DType, Element, Error, Result};

/// The parts of one tensor that a rank has added to a [`Snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SavedTensor<'a> {
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The shape of the whole tensor, however it is sharded.
    pub shape: Vec<usize>,
    /// Each part that the rank holds, with its elements as native-endian bytes. There is more than
    /// one only if they are all pieces.
    pub parts: Vec<(Placement, Cow<'a, [u8]>)>,
    /// Whether the tensor was added within [`Snapshot::constants`], and so seldom changes.
    pub is_constant: bool,
}

/// One rank's tensors and small values by name, like a PyTorch `state_dict`. It borrows the tensors
/// from their owners where it can. Names nest with dots.
///
/// As a [`Source`] it serves each part as it was saved, or a run of one; putting pieces together
/// for another layout is a checkpoint's job.
#[derive(Clone, Debug, Default)]
pub struct Snapshot<'a> {
    prefix: String,
    is_constant: bool,
    tensors: BTreeMap<String, SavedTensor<'a>>,
    values: BTreeMap<String, String>,
}

impl<'a> Snapshot<'a> {
    /// Takes a snapshot of everything that `state` saves on this rank.
    pub fn of(state: &'a (impl State + ?Sized)) -> Result<Self> {
        let mut snapshot = Self::default();
        state.save(&mut snapshot)?;
        Ok(snapshot)
    }

    /// Runs `save` with `name` and a dot put before every name that it adds.
    pub fn nest(&mut self, name: &str, save: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let inner = qualified(&self.prefix, name);
        let outer = std::mem::replace(&mut self.prefix, inner);
        let result = save(self);
        self.prefix = outer;
        result
    }

    /// Runs `save`, and marks the tensors that it adds as seldom changed, as frozen weights are. A
    /// directory of checkpoints then stores them once for as long as they stay the same. It checks
    /// that they have, so a wrong mark costs only time.
    pub fn constants(&mut self, save: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outer = std::mem::replace(&mut self.is_constant, true);
        let result = save(self);
        self.is_constant = outer;
        result
    }

    /// Adds a small value that is the same on every rank. It comes back exactly, with its NaNs and
    /// infinities. What differs by rank belongs in a tensor. It fails if `name` is already taken.
    pub fn value(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let name = qualified(&self.prefix, name);
        let refuse = |reason: String| Error::invalid(format_args!("saving value `{name}`"), reason);
        if self.values.contains_key(&name) {
            return Err(refuse("the name is already taken".into()));
        }
        let json = to_json(value).map_err(|error| refuse(error.to_string()))?;
        self.values.insert(name, json);
        Ok(())
    }

    /// Adds `values`, the part `placement` that this rank holds of a tensor whose whole shape is
    /// `shape`. It fails if their number does not fit that part, or if `name` is already taken by
    /// anything but other pieces of the same tensor.
    pub fn tensor<T: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        placement: Placement,
        values: impl Into<Cow<'a, [T]>>,
    ) -> Result<()> {
        let (name, values) = (qualified(&self.prefix, name), values.into());
        placement.check(&name, shape, values.len())?;
        let bytes = match values {
            Cow::Borrowed(values) => Cow::Borrowed(bytemuck::cast_slice(values)),
            Cow::Owned(values) => Cow::Owned(bytemuck::cast_slice(&values).to_vec()),
        };
        let Some(known) = self.tensors.get_mut(&name) else {
            let parts = vec![(placement, bytes)];
            self.tensors.insert(
                name,
                SavedTensor {
                    dtype: T::DTYPE,
                    shape: shape.to_vec(),
                    parts,
                    is_constant: self.is_constant,
                },
            );
            return Ok(());
        };
        let what = format_args!("saving tensor `{name}`");
        if !matches!((&known.parts[0].0, &placement), (Placement::Piece(_), Placement::Piece(_))) {
            return Err(Error::invalid(what, "the name is already taken"));
        }
        Error::expect_equal(what, (known.dtype, &known.shape[..]), (T::DTYPE, shape))?;
        known.parts.push((placement, bytes));
        Ok(())
    }

    /// Returns the snapshot's tensors with their names, in name order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &SavedTensor<'a>)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Returns the name and the JSON text of each of the snapshot's small values, in name order.
    pub fn values(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, json)| (name.as_str(), json.as_str()))
    }
}

impl Source for Snapshot<'_> {
    fn value(&self, name: &str) -> Result<Option<String>> {
        Ok(self.values.get(name).cloned())
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        Ok(self.tensors.get(name).map(|tensor| {
            let ranks = match tensor.parts[0].0 {
                Placement::PerRank(rank) => vec![rank],
                _ => Vec::new(),
            };
            TensorInfo::new(tensor.dtype, tensor.shape.clone(), ranks)
        }))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        let what = format_args!("loading tensor `{name}`");
        let saved = self.tensors.get(name).and_then(|tensor| {
            tensor.parts.iter().find_map(|(saved, values)| {
                let run = placement.run_within(saved, &tensor.shape)?;
                values.get(run.start * tensor.dtype.size()..run.end * tensor.dtype.size())
            })
        });
        let Some(saved) = saved else {
            return Err(Error::invalid(what, format_args!("the snapshot lacks {placement:?}")));
        };
        Error::expect_equal(what, saved.len(), bytes.len())?;
        bytes.copy_from_slice(saved);
        Ok(())
    }
}
