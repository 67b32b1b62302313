//! Tests that need a simulated disk, or chunks small enough to try every one.

mod constants;
mod damage;
mod directory;
mod generations;
mod layouts;
mod power_loss;
mod simulated;
#[cfg(feature = "s3")]
pub(crate) mod store;

use std::path::Path;

use dist_comm::{Group, Options, run_ranks};
use dist_core::State;
use dist_core::state::{Piece, Placement, Restore, Snapshot};

use crate::storage::Storage;
use crate::{Directory, SaveOptions};

/// Chunks of four `u32`s.
fn small_chunks(storage: Storage) -> SaveOptions {
    let mut options = SaveOptions::new().with_threads(2);
    (options.chunk_bytes, options.storage) = (16, storage);
    options
}

fn on_ranks<R: Send>(ranks: usize, work: impl Fn(&Group) -> R + Sync) -> Vec<R> {
    run_ranks(ranks, &Options::default(), |group| dist_comm::Result::<R>::Ok(work(&group))).unwrap()
}

fn open(path: impl AsRef<Path>, group: &Group, storage: Storage) -> Directory {
    Directory::shared(path.as_ref(), group).unwrap().with_options(small_chunks(storage))
}

fn piece(offset: &[usize], shape: &[usize], range: Option<std::ops::Range<usize>>) -> Placement {
    Placement::Piece(Piece { offset: offset.to_vec(), shape: shape.to_vec(), range })
}

/// Share `rank` of `len` things, in equal shares but for the last ones, which may be empty.
fn share(len: usize, rank: usize, ranks: usize) -> std::ops::Range<usize> {
    let each = len.div_ceil(ranks);
    len.min(rank * each)..len.min((rank + 1) * each)
}

/// One rank's state. Every element is a function of the step, the name and its logical index.
#[derive(Clone, Debug, Default, PartialEq)]
struct Held {
    step: u64,
    parts: Vec<(&'static str, Vec<usize>, Placement, Vec<u32>)>,
}

impl Held {
    fn at(step: u64) -> Self {
        Self { step, parts: Vec::new() }
    }

    /// A replicated tensor and one that is split by columns.
    fn typical(step: u64, rank: usize, ranks: usize) -> Self {
        let columns = share(5, rank, ranks);
        Self::at(step).with("weight", &[5, 8], Placement::Replicated).with(
            "moment",
            &[3, 5],
            piece(&[0, columns.start], &[3, columns.len()], None),
        )
    }

    fn with(mut self, name: &'static str, shape: &[usize], placement: Placement) -> Self {
        let base = self.step as u32 * 1_000_000 + u32::from(name.as_bytes()[0]) * 1000;
        let logical = base..base + shape.iter().product::<usize>() as u32;
        let logical = ndarray::ArrayD::from_shape_vec(shape, logical.collect()).unwrap();
        let values = match &placement {
            Placement::Piece(Piece { offset, shape, range }) => {
                let inside = logical.slice_each_axis(|axis| {
                    let axis = axis.axis.index();
                    (offset[axis]..offset[axis] + shape[axis]).into()
                });
                let inside: Vec<u32> = inside.iter().copied().collect();
                inside[range.clone().unwrap_or(0..inside.len())].to_vec()
            }
            Placement::PerRank(rank) => {
                logical.iter().map(|value| value + 100 * *rank as u32).collect()
            }
            _ => logical.into_iter().collect(),
        };
        self.parts.push((name, shape.to_vec(), placement, values));
        self
    }

    /// The same layout, holding nothing yet.
    fn blank(&self) -> Self {
        let mut blank = Self { step: 0, ..self.clone() };
        blank.parts.iter_mut().for_each(|part| part.3.fill(0));
        blank
    }
}

impl State for Held {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> dist_core::Result<()> {
        to.value("step", &self.step)?;
        let mut parts = self.parts.iter();
        parts.try_for_each(|(name, shape, at, values)| to.tensor(name, shape, at.clone(), values))
    }

    fn load(&mut self, from: &Restore<'_>) -> dist_core::Result<()> {
        self.step = from.value("step")?;
        let mut parts = self.parts.iter_mut();
        parts.try_for_each(|(name, shape, at, values)| from.tensor(name, shape, at, values))
    }
}

/// Saves the typical state on the real disk.
fn save_typical(path: &Path, step: u64, ranks: usize) {
    on_ranks(ranks, |group| {
        let state = Held::typical(step, group.rank(), ranks);
        open(path, group, Storage::default()).save(step, &state).unwrap();
    });
}

/// The sorted names in a real folder.
fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names = Storage::default().list(folder.as_ref()).unwrap();
    names.sort();
    names
}
