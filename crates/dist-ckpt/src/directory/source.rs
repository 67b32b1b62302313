//! What is being saved, in two halves: the constants, and all the rest.

use dist_core::state::Snapshot;

use crate::Result;
use crate::sink::{self, Contents, Pieces, Sink};

pub(super) enum Source<'a> {
    Snapshot(Snapshot<'a>),
    /// It has no constants.
    Other(Contents<'a>),
}

impl Source<'_> {
    pub(super) fn has_constants(&self) -> bool {
        matches!(self, Self::Snapshot(snapshot) if snapshot.tensors().any(|(_, it)| it.is_constant))
    }

    pub(super) fn emit_constants(&self, sink: &mut dyn Sink) -> Result<()> {
        let Self::Snapshot(snapshot) = self else { return Ok(()) };
        sink::emit_tensors(snapshot.tensors().filter(|(_, it)| it.is_constant), Pieces::Kept, sink)
    }

    pub(super) fn emit_rest(&self, sink: &mut dyn Sink) -> Result<()> {
        match self {
            Self::Snapshot(snapshot) => {
                snapshot.values().try_for_each(|(name, json)| sink.value(name, json))?;
                let tensors = snapshot.tensors().filter(|(_, it)| !it.is_constant);
                sink::emit_tensors(tensors, Pieces::Kept, sink)
            }
            Self::Other(contents) => contents(sink),
        }
    }
}
