//! How anything with state shows it to a checkpoint: named tensors and small values, each
//! replicated, per rank, or in pieces.
//!
//! ```
//! use dist_core::state::{Placement, Restore, Snapshot, State};
//!
//! struct Average { count: u64, mean: Vec<f32> }
//!
//! impl State for Average {
//!     fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
//!         to.value("count", &self.count)?;
//!         to.tensor("mean", &[self.mean.len()], Placement::Replicated, &self.mean)
//!     }
//!
//!     fn load(&mut self, from: &Restore<'_>) -> dist_core::Result<()> {
//!         self.count = from.value("count")?;
//!         from.tensor("mean", &[self.mean.len()], &Placement::Replicated, &mut self.mean)
//!     }
//! }
//!
//! let saved = Average { count: 2, mean: vec![0.5, 1.5] };
//! let mut loaded = Average { count: 0, mean: vec![0.0; 2] };
//! loaded.load(&Restore::new(&Snapshot::of(&saved)?))?;
//! assert_eq!((loaded.count, loaded.mean), (2, saved.mean));
//! # Ok::<(), dist_core::Error>(())
//! ```

mod placement;
mod restore;
mod snapshot;
mod value;

pub use placement::{Piece, Placement};
pub use restore::{Restore, Source, TensorInfo};
pub use snapshot::{SavedTensor, Snapshot};

use crate::Result;

/// Something that a checkpoint can save and load again, on the same layout of ranks or another. It
/// is the counterpart of PyTorch's `state_dict` and `load_state_dict`.
pub trait State {
    /// Adds this rank's tensors and small values to the snapshot `to`, which may borrow them.
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()>;

    /// Overwrites the parts of the state that this rank holds now with those in `from`, whichever
    /// ranks saved them.
    fn load(&mut self, from: &Restore<'_>) -> Result<()>;
}

/// Two states in one checkpoint, such as a trainer and its batches. Their names must differ.
impl<A: State + ?Sized, B: State + ?Sized> State for (&mut A, &mut B) {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.0.save(to)?;
        self.1.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.0.load(from)?;
        self.1.load(from)
    }
}

fn qualified(prefix: &str, name: &str) -> String {
    match (prefix, name) {
        ("", only) | (only, "") => only.to_owned(),
        _ => format!("{prefix}.{name}"),
    }
}
