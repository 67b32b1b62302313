//! Where the things that can be saved (a struct, a snapshot, another checkpoint) meet the places
//! that they can go (a checkpoint file, safetensors, memory).

use dist_core::state::{Placement, SavedTensor, Snapshot};

use crate::geometry::{self, Region};
use crate::label::Label;
use crate::memory::room;
use crate::{Error, Result};

/// How much of a tensor is put together at a time on its way to a sink.
const WINDOW_BYTES: usize = 8 << 20;

pub(crate) trait Sink {
    fn value(&mut self, name: &str, json: &str) -> Result<()>;

    /// Starts a part, whose label has passed its check. If this returns true, exactly its bytes
    /// follow, native-endian.
    fn begin(&mut self, label: Label) -> Result<bool>;

    fn write(&mut self, bytes: &[u8]) -> Result<()>;
}

/// Gives a sink the same values and parts, in the same order, each time that it is called.
pub(crate) type Contents<'a> = &'a dyn Fn(&mut dyn Sink) -> Result<()>;

fn unsavable(name: &str, reason: String) -> Error {
    Error::invalid(format_args!("saving tensor `{name}`"), reason)
}

/// [`Sink::begin`] for a label that is not yet checked.
pub(crate) fn begin(sink: &mut dyn Sink, label: Label) -> Result<bool> {
    label.check().map_err(|reason| unsavable(&label.name, reason))?;
    sink.begin(label)
}

/// Gives `sink` the whole of a tensor, which `fill` reads into `buffer` a window at a time.
pub(crate) fn emit_windows(
    sink: &mut dyn Sink,
    label: &Label,
    buffer: &mut Vec<u8>,
    mut fill: impl FnMut(&Region, &mut [u8]) -> Result<()>,
) -> Result<()> {
    if !begin(sink, Label { piece: None, ..label.clone() })? {
        return Ok(());
    }
    let (whole, size, total) = (label.tensor_region(), label.dtype.size(), label.tensor_bytes());
    for start in (0..total).step_by(WINDOW_BYTES) {
        let window = room(buffer, WINDOW_BYTES.min(total - start));
        fill(&whole.window(start / size, window.len() / size), window)?;
        sink.write(window)?;
    }
    Ok(())
}

/// What becomes of a snapshot's pieces.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pieces {
    /// They stay as they are, for other ranks to complete.
    Kept,
    /// They are all that there is, and must make whole tensors.
    Joined,
}

pub(crate) fn emit_snapshot(
    snapshot: &Snapshot<'_>,
    pieces: Pieces,
    sink: &mut dyn Sink,
) -> Result<()> {
    snapshot.values().try_for_each(|(name, json)| sink.value(name, json))?;
    emit_tensors(snapshot.tensors(), pieces, sink)
}

pub(crate) fn emit_tensors<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a SavedTensor<'a>)>,
    pieces: Pieces,
    sink: &mut dyn Sink,
) -> Result<()> {
    let mut buffer = Vec::new();
    for (name, tensor) in tensors {
        let whole = || Label::whole(name, tensor.dtype.into(), &tensor.shape);
        if pieces == Pieces::Joined && matches!(tensor.parts[0].0, Placement::Piece(_)) {
            join_pieces(&whole(), tensor, &mut buffer, sink)?;
            continue;
        }
        for (placement, bytes) in &tensor.parts {
            let rank = if let Placement::PerRank(rank) = placement { Some(*rank) } else { None };
            let piece = Region::of(placement).map(Box::new);
            if begin(sink, Label { rank, piece, ..whole() })? {
                sink.write(bytes)?;
            }
        }
    }
    Ok(())
}

fn join_pieces(
    label: &Label,
    tensor: &SavedTensor<'_>,
    buffer: &mut Vec<u8>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let held: Vec<Region> = tensor.parts.iter().flat_map(|part| Region::of(&part.0)).collect();
    let size = label.dtype.size();
    emit_windows(sink, label, buffer, |wanted, window| {
        let gap = |reason| unsavable(&label.name, reason);
        geometry::assemble(wanted, &held, gap, |run| {
            let from = &tensor.parts[run.source].1[run.from * size..][..run.len * size];
            window[run.to * size..][..from.len()].copy_from_slice(from);
            Ok(())
        })
    })
}
