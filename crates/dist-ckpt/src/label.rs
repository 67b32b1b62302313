//! How a part of a tensor is described, in a file of any format and on its way to one.

use dist_core::element_count;
use serde::{Deserialize, Serialize};

use crate::ElementType;
use crate::geometry::{self, Region};

const MAX_AXES: usize = 32;

/// Which elements of which tensor a part holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) name: Box<str>,
    pub(crate) dtype: ElementType,
    pub(crate) shape: Box<[usize]>,
    /// The owner, if each rank has a copy of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rank: Option<usize>,
    /// `None` is the whole tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) piece: Option<Box<Region>>,
}

impl Label {
    pub(crate) fn whole(name: &str, dtype: ElementType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), rank: None, piece: None }
    }

    /// Whether the label is within the format's limits. The other methods rely on it.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.shape.len() > MAX_AXES {
            return Err(format!("it has {} axes, and the limit is {MAX_AXES}", self.shape.len()));
        }
        let count = element_count(&self.shape).ok();
        if count.and_then(|count| self.dtype.bytes(count)).is_none() {
            return Err(format!("{}{:?} is no possible number of bytes", self.dtype, self.shape));
        }
        match &self.piece {
            Some(_) if self.dtype.is_packed() => Err(format!("{} has no pieces", self.dtype)),
            Some(piece) if !piece.is_inside(&self.shape) => {
                Err(format!("{piece} is not inside {:?}", self.shape))
            }
            _ => Ok(()),
        }
    }

    /// The size of the whole tensor.
    pub(crate) fn tensor_bytes(&self) -> usize {
        geometry::volume(&self.shape) * self.dtype.bits() / 8
    }

    /// The size of what is held.
    pub(crate) fn bytes(&self) -> usize {
        let of_piece = |piece: &Region| piece.len() * self.dtype.size();
        self.piece.as_deref().map_or_else(|| self.tensor_bytes(), of_piece)
    }

    /// The whole tensor. That of a packed type counts as a vector of bytes.
    pub(crate) fn tensor_region(&self) -> Region {
        if self.dtype.is_packed() {
            Region::whole(&[self.tensor_bytes()])
        } else {
            Region::whole(&self.shape)
        }
    }

    /// What is held.
    pub(crate) fn region(&self) -> Region {
        self.piece.as_deref().cloned().unwrap_or_else(|| self.tensor_region())
    }
}
