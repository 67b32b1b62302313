mod open;
mod read;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use dist_core::state::{Piece, Placement, Source, TensorInfo};
use dist_core::{Element, ThreadPool};
use ndarray::ArrayD;
use parking_lot::Mutex;

use crate::format::header::Header;
use crate::format::index::{Index, Part};
use crate::geometry::Region;
use crate::label::Label;
use crate::sink::{self, Sink};
use crate::storage::{OpenFile, Storage};
use crate::{ByteOrder, Codec, ElementType, Error, Progress, Result, memory};

/// An open checkpoint or safetensors model, from which anything can be read alone.
///
/// Only the index is in memory. Every chunk is checked against its checksum as it is read. As a
/// [`Source`] it serves any piece of any tensor, whichever pieces were saved:
/// `state.load(&Restore::new(&checkpoint))`.
///
/// ```
/// use dist_ckpt::{Checkpoint, ndarray::array};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("layers.dkpt");
///
/// dist_ckpt::save(&path, &[array![[1, 2, 3], [4, 5, 6]]])?;
/// let checkpoint = Checkpoint::open(&path)?;
/// assert_eq!(checkpoint.slice::<i32>("0", &[0..2, 1..2])?, array![[2], [5]].into_dyn());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Checkpoint {
    storage: Storage,
    /// The file that has the index.
    file: Arc<OpenFile>,
    /// `None` for safetensors.
    pub(crate) header: Option<Header>,
    pub(crate) index: Index,
    open_shards: Mutex<HashMap<u32, read::OpenShard>>,
    scratch: Mutex<Vec<read::Scratch>>,
    pool: OnceLock<ThreadPool>,
}

/// A tensor as a [`Checkpoint`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredTensor<'a> {
    /// The tensor's name, such as `layers.0.weight`.
    pub name: &'a str,
    /// The type of the tensor's elements.
    pub element_type: ElementType,
    /// The shape of the whole tensor, however it was sharded.
    pub shape: &'a [usize],
    /// The ranks that each saved a copy of their own, in ascending order. It is empty unless the
    /// tensor was saved per rank.
    pub ranks: Vec<usize>,
    /// The number of parts, such as the shards of several ranks, that the tensor is stored in.
    pub parts: usize,
    /// The codec that the tensor's first part is compressed with.
    pub codec: Codec,
    /// The byte order of the tensor's first part.
    pub byte_order: ByteOrder,
    /// The uncompressed size of all the tensor's parts, in bytes.
    pub bytes: u64,
    /// The size of all the tensor's parts as they are stored, in bytes.
    pub stored_bytes: u64,
}

impl<'a> StoredTensor<'a> {
    fn new(parts: &'a [Part]) -> Self {
        let first = &parts[0];
        let mut ranks: Vec<usize> = parts.iter().flat_map(|part| part.tensor.rank).collect();
        ranks.dedup();
        let chunks = parts.iter().flat_map(|part| &part.chunks);
        Self {
            name: &first.tensor.name,
            element_type: first.tensor.dtype,
            shape: &first.tensor.shape,
            ranks,
            parts: parts.len(),
            codec: first.codec,
            byte_order: first.order,
            bytes: parts.iter().map(|part| part.tensor.bytes() as u64).sum(),
            stored_bytes: chunks.map(|chunk| u64::from(chunk.1)).sum(),
        }
    }
}

impl Checkpoint {
    /// Opens a checkpoint file, one step of a [`Directory`](crate::Directory), the newest step of
    /// a whole one, a safetensors file, a Hugging Face index, or a model's folder that has either.
    ///
    /// In a folder, `model.safetensors` wins over an index. Beside steps, either is read only if
    /// its value `step` is later than the newest of them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        open::open(&Storage::default(), path.as_ref())
    }

    pub(crate) fn open_file(storage: &Storage, file: OpenFile) -> Result<Self> {
        open::open_file(storage, file)
    }

    /// Returns the path of the file that holds the checkpoint's index.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Returns the paths of the shard files, which hold the tensors of a checkpoint that is not a
    /// single file.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = PathBuf> {
        self.index.shards.iter().map(|shard| self.path().with_file_name(&shard.file))
    }

    /// Returns whether the checkpoint has checksums. Safetensors files have none, so damage to
    /// their numbers cannot be detected.
    pub fn has_checksums(&self) -> bool {
        self.header.is_some()
    }

    /// Lists the checkpoint's tensors in name order, without reading their data.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        self.index.tensors().map(StoredTensor::new)
    }

    /// Lists the values that are not tensors, each as its name and its JSON text, in name order.
    /// The metadata of a safetensors file appear as JSON strings.
    pub fn values(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.index.values.iter().map(|(name, json)| (name.as_str(), json.as_str()))
    }

    /// Reads the whole tensor `name`. It fails if there is no such tensor, if its elements are not
    /// of type `T`, or if it was saved per rank.
    pub fn tensor<T: Element>(&self, name: &str) -> Result<ArrayD<T>> {
        let whole: Vec<_> = self.label(name)?.shape.iter().map(|&extent| 0..extent).collect();
        self.slice(name, &whole)
    }

    /// Reads a slice of the tensor `name`, given a range for each axis, from only the chunks that
    /// hold some of it. It fails as [`Checkpoint::tensor`] does, and if the ranges do not fit the
    /// tensor's shape.
    pub fn slice<T: Element>(&self, name: &str, ranges: &[Range<usize>]) -> Result<ArrayD<T>> {
        if ranges.iter().any(|range| range.start > range.end) {
            return Err(unloadable(name, format_args!("a range of {ranges:?} runs backwards")));
        }
        let offset = ranges.iter().map(|range| range.start).collect();
        let shape: Vec<usize> = ranges.iter().map(Range::len).collect();
        let piece = Placement::Piece(Piece { offset, shape: shape.clone(), range: None });
        let values = self.elements(name, &piece)?;
        ArrayD::from_shape_vec(shape, values).map_err(|error| unloadable(name, error))
    }

    /// Reads and decompresses every chunk, telling `report` the progress. It fails if a chunk is
    /// damaged or if a tensor's parts leave a gap.
    pub fn verify(&self, mut report: impl FnMut(Progress)) -> Result<()> {
        self.verify_share(0, 1, &mut report)
    }

    pub(crate) fn label(&self, name: &str) -> Result<&Label> {
        let missing = || unloadable(name, format_args!("{} has none", self.path().display()));
        self.index.parts_of(name).first().map(|part| &part.tensor).ok_or_else(missing)
    }

    pub(crate) fn elements<T: Element>(&self, name: &str, placement: &Placement) -> Result<Vec<T>> {
        let stored = self.label(name)?.dtype;
        if stored.dtype() != Some(T::DTYPE) {
            let what = format_args!("element type of saved tensor `{name}`");
            return Err(dist_core::Error::mismatch(what, T::DTYPE, stored).into());
        }
        let (parts, wanted) = self.locate(name, placement)?;
        memory::filled(wanted.len(), |output| self.read_region(parts, &wanted, output))
    }

    /// The native-endian bytes of a whole tensor.
    pub(crate) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (parts, wanted) = self.locate(name, &Placement::Replicated)?;
        let len = parts[0].tensor.tensor_bytes();
        memory::filled(len, |output| self.read_region(parts, &wanted, output))
    }

    /// The parts that `placement` is to be found among, and its region.
    fn locate(&self, name: &str, placement: &Placement) -> Result<(&[Part], Region)> {
        let label = self.label(name)?;
        placement.element_count(&label.shape).map_err(|error| unloadable(name, error))?;
        let piece = Region::of(placement);
        if piece.is_some() && label.dtype.is_packed() {
            return Err(unloadable(name, format_args!("{} is only read whole", label.dtype)));
        }
        let rank = if let Placement::PerRank(rank) = placement { Some(*rank) } else { None };
        let parts = self.index.parts_of(name);
        let mut copies = parts.chunk_by(|a, b| a.tensor.rank == b.tensor.rank);
        let Some(copy) = copies.find(|copy| copy[0].tensor.rank == rank) else {
            let reason = match (StoredTensor::new(parts).ranks, rank) {
                (ranks, _) if ranks.is_empty() => "it was not saved per rank".to_owned(),
                (ranks, Some(rank)) => format!("ranks {ranks:?} saved a copy, but not rank {rank}"),
                (ranks, None) => format!("it was saved per rank, by ranks {ranks:?}"),
            };
            return Err(unloadable(name, reason));
        };
        Ok((copy, piece.unwrap_or_else(|| label.tensor_region())))
    }

    pub(crate) fn emit(&self, sink: &mut dyn Sink) -> Result<()> {
        self.values().try_for_each(|(name, json)| sink.value(name, json))?;
        let mut buffer = Vec::new();
        self.index.copies().try_for_each(|parts| {
            let fill = |wanted: &Region, bytes: &mut [u8]| self.read_region(parts, wanted, bytes);
            sink::emit_windows(sink, &parts[0].tensor, &mut buffer, fill)
        })
    }
}

fn unloadable(name: &str, reason: impl fmt::Display) -> Error {
    Error::invalid(format_args!("loading tensor `{name}`"), reason)
}

impl Source for Checkpoint {
    fn value(&self, name: &str) -> dist_core::Result<Option<String>> {
        Ok(self.index.values.get(name).cloned())
    }

    fn describe(&self, name: &str) -> dist_core::Result<Option<TensorInfo>> {
        let parts @ [_, ..] = self.index.parts_of(name) else { return Ok(None) };
        let StoredTensor { element_type, shape, ranks, .. } = StoredTensor::new(parts);
        let opaque = || unloadable(name, format_args!("{element_type} has no Rust type"));
        Ok(Some(TensorInfo::new(element_type.dtype().ok_or_else(opaque)?, shape.to_vec(), ranks)))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> dist_core::Result<()> {
        let (parts, wanted) = self.locate(name, placement)?;
        let len = wanted.len() * parts[0].tensor.dtype.size();
        dist_core::Error::expect_equal(format_args!("bytes of tensor `{name}`"), len, bytes.len())?;
        Ok(self.read_region(parts, &wanted, bytes)?)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.path()).finish()
    }
}
