//! The sends and receives that are under way, and their buffers.

use std::collections::BTreeMap;
use std::{fmt, io};

use super::frame::malformed;
use crate::backend::{Envelope, Payload};

pub(super) enum Buffer {
    Owned(Box<dyn Payload>),
    /// A blocking call's slice. The call removes its transfer before it returns.
    Source(*const [u8]),
    Target(*mut [u8]),
}

// SAFETY: the pointers stand for a `&[u8]` and a `&mut [u8]`, which may go to another thread.
unsafe impl Send for Buffer {}

/// What errors call a send or a receive.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) sends: bool,
    /// With the peer's rank in the whole job.
    pub(super) envelope: Envelope,
    pub(super) len: usize,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, way) = if self.sends { ("send", "to") } else { ("recv", "from") };
        let Envelope { peer, tag, dtype } = self.envelope;
        write!(f, "{name}({dtype} x {}, {way} rank {peer}, tag {tag})", self.len / dtype.size())
    }
}

pub(super) struct Transfer {
    pub(super) label: Label,
    pub(super) buffer: Buffer,
    pub(super) done: bool,
    /// Nobody will wait for it, so it is removed when it is done.
    pub(super) abandoned: bool,
}

impl Transfer {
    pub(super) fn source(&mut self) -> &[u8] {
        match self.buffer {
            // SAFETY: the slice outlives the transfer: see `Buffer`.
            Buffer::Source(data) => unsafe { &*data },
            _ => self.target(),
        }
    }

    pub(super) fn target(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            Buffer::Owned(payload) => (**payload).as_mut(),
            // SAFETY: the slice outlives the transfer, and was lent exclusively: see `Buffer`.
            Buffer::Target(data) => unsafe { &mut **data },
            Buffer::Source(_) => &mut [],
        }
    }
}

#[derive(Default)]
pub(super) struct Transfers {
    by_id: BTreeMap<u64, Transfer>,
    count: u64,
}

impl Transfers {
    pub(super) fn add(&mut self, sends: bool, envelope: Envelope, buffer: Buffer) -> (u64, Label) {
        let label = Label { sends, envelope, len: 0 };
        let mut transfer = Transfer { label, buffer, done: false, abandoned: false };
        transfer.label.len = transfer.source().len();
        self.count += 1;
        (self.count, self.by_id.entry(self.count).or_insert(transfer).label)
    }

    /// A transfer is missing only if a frame names a wrong one, or the job has failed.
    pub(super) fn get(&mut self, id: u64) -> io::Result<&mut Transfer> {
        self.by_id.get_mut(&id).ok_or_else(malformed)
    }

    pub(super) fn finish(&mut self, id: u64) {
        if let Some(transfer) = self.by_id.get_mut(&id) {
            transfer.done = true;
            if transfer.abandoned {
                self.remove(id);
            }
        }
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<Transfer> {
        self.by_id.remove(&id)
    }
}
