//! A copy of one rank's state that outlives its trainer, and the list of what is in it.

use std::collections::BTreeMap;
use std::ops::Range;

use dist_core::DType;
use dist_core::state::{Placement, Snapshot};
use serde::{Deserialize, Serialize};

use crate::engine::saved_steps;

/// Where some elements lie in their tensor: a run of those of a box.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    /// The box's start and extent on each axis. `None` is the whole tensor.
    pub(super) frame: Option<[Vec<usize>; 2]>,
    pub(super) run: Range<usize>,
}

impl Part {
    pub(super) fn new(placement: &Placement, shape: &[usize]) -> Self {
        let Placement::Piece(piece) = placement else {
            return Self { frame: None, run: 0..shape.iter().product() };
        };
        Self {
            frame: (piece.shape != shape).then(|| [piece.offset.clone(), piece.shape.clone()]),
            run: piece.range.clone().unwrap_or(0..piece.shape.iter().product()),
        }
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        self.frame == other.frame
            && self.run.start <= other.run.start
            && other.run.end <= self.run.end
    }

    /// Where the elements of `run` lie among this part's bytes.
    pub(super) fn bytes_of(&self, run: &Range<usize>, dtype: DType) -> Range<usize> {
        (run.start - self.run.start) * dtype.size()..(run.end - self.run.start) * dtype.size()
    }
}

/// What one rank has of one tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) parts: Vec<Part>,
    /// The rank whose own copy it is, if each has one.
    pub(super) owner: Option<usize>,
    /// Of a replicated tensor that is held. Running statistics differ if their average has failed.
    pub(super) digest: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Catalogue(pub(super) BTreeMap<String, Entry>);

impl Catalogue {
    pub(super) fn of(snapshot: &Snapshot<'_>) -> Self {
        let entries = snapshot.tensors().map(|(name, tensor)| {
            let parts =
                tensor.parts.iter().map(|(placement, _)| Part::new(placement, &tensor.shape));
            let owner = match tensor.parts[0].0 {
                Placement::PerRank(rank) => Some(rank),
                _ => None,
            };
            let shape = tensor.shape.clone();
            let entry =
                Entry { dtype: tensor.dtype, shape, parts: parts.collect(), owner, digest: None };
            (name.to_owned(), entry)
        });
        Self(entries.collect())
    }
}

/// What a rank has from its last group, and what its new trainer has room for.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Listing {
    pub(super) held: Catalogue,
    pub(super) wanted: Catalogue,
}

pub(super) struct Held {
    pub(super) steps: u64,
    pub(super) values: BTreeMap<String, String>,
    pub(super) catalogue: Catalogue,
    /// For each tensor, the bytes of each part.
    pub(super) bytes: BTreeMap<String, Vec<Vec<u8>>>,
}

impl Held {
    /// `None` if the snapshot holds no trainer.
    pub(super) fn copy_of(snapshot: &Snapshot<'_>) -> Option<Self> {
        let mut catalogue = Catalogue::of(snapshot);
        let mut bytes = BTreeMap::new();
        for ((name, tensor), entry) in snapshot.tensors().zip(catalogue.0.values_mut()) {
            if let [(Placement::Replicated, whole)] = &tensor.parts[..] {
                entry.digest = Some(blake3::hash(whole).to_hex()[..16].into());
            }
            bytes.insert(name.into(), tensor.parts.iter().map(|(_, part)| part.to_vec()).collect());
        }
        let values = snapshot.values().map(|(name, json)| (name.into(), json.into())).collect();
        Some(Self { steps: saved_steps(snapshot)?, values, catalogue, bytes })
    }
}
