//! The shared-memory protocol: a stream of bytes from one writer to one reader, with no locks.
//!
//! The stream is a sequence of *cells*, each one cache line. A cell's *stamp* holds its number,
//! so the reader polls the very line that brings a short message. Longer data goes to a circular
//! *bulk* area, in *pieces* that the stamps announce. The reader *releases* both when it is done.
//!
//! A side that runs dry raises its *asleep* flag, looks once more, and sleeps. The other looks at
//! that flag after each change, with a fence between, so one of them always sees the other.
//!
//! It is written over [`Memory`] so that loom can check it.

use std::ops::Range;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub(super) const LINE: usize = 64;
/// The data in a cell, after its stamp.
pub(super) const INLINE_BYTES: usize = LINE - 8;
/// The reader can start on one piece while the writer fills the next.
const MAX_PIECE_BYTES: usize = 32 << 10;

/// The atomic words of a ring.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Stamp(usize),
    Released,
    ReaderAsleep,
    WriterAsleep,
}

/// The plain bytes of a ring.
#[derive(Clone, Copy)]
pub(super) enum Area {
    Cell(usize),
    Bulk,
}

/// What the two sides share. It starts as zeros.
pub(super) trait Memory {
    /// A power of two.
    const CELLS: usize;

    /// A power of two, and at least a line.
    fn bulk_bytes(&self) -> usize;
    fn load(&self, word: Word, order: Ordering) -> u64;
    fn store(&self, word: Word, value: u64, order: Ordering);
    fn swap(&self, word: Word, value: u64) -> u64;
    /// Sequentially consistent.
    fn fence(&self);

    /// # Safety
    /// The other side must not be using these bytes.
    unsafe fn write(&self, area: Area, offset: usize, bytes: &[u8]);

    /// # Safety
    /// The other side must not be writing these bytes.
    unsafe fn read(&self, area: Area, bytes: Range<usize>, visit: impl FnOnce(&[u8]));

    /// Whether the other side must be woken. It is told once per sleep.
    #[inline]
    fn rouse(&self, flag: Word) -> bool {
        self.fence();
        self.load(flag, Relaxed) != 0 && self.swap(flag, 0) != 0
    }

    /// After raising its flag, a side must try once more before it sleeps.
    fn set_asleep(&self, flag: Word, asleep: bool) {
        // A swap, as in `rouse`: loom does not order a plain store against another thread's swap.
        self.swap(flag, asleep.into());
        self.fence();
    }
}

/// How far a side has come. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    cells: u32,
    bulk: u32,
}

impl Position {
    #[inline]
    fn advance(&mut self, piece: usize) {
        self.cells = self.cells.wrapping_add(1);
        self.bulk = self.bulk.wrapping_add(piece.next_multiple_of(LINE) as u32);
    }
}

/// What a call moved, and whether the other side must now be woken.
#[derive(Clone, Copy, Default)]
pub(super) struct Moved {
    pub(super) bytes: usize,
    pub(super) wake: bool,
}

pub(super) struct Writer<M> {
    memory: M,
    written: Position,
    /// As last seen: it is read again only when room is short.
    released: Position,
}

impl<M: Memory> Writer<M> {
    /// # Safety
    /// `memory` must have no other writer, and at most one [`Reader`].
    pub(super) unsafe fn new(memory: M) -> Self {
        Self { memory, written: Position::default(), released: Position::default() }
    }

    /// Writes all of `head`, which must fit a cell, and the start of `body`; or nothing. The body
    /// is cut only at multiples of a line.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8], body: &[u8]) -> Moved {
        let is_short = head.len() + body.len() <= INLINE_BYTES;
        let (capacity, cell) = (self.memory.bulk_bytes(), self.written.cells as usize % M::CELLS);
        let offset = self.written.bulk as usize & (capacity - 1);
        let piece =
            if is_short { 0 } else { body.len().min(MAX_PIECE_BYTES).min(capacity - offset) };
        if !self.has_room(piece) {
            let released = self.memory.load(Word::Released, Acquire);
            self.released = Position { cells: (released >> 32) as u32, bulk: released as u32 };
            if !self.has_room(piece) {
                return Moved::default();
            }
        }
        let inline = if is_short { head.len() + body.len() } else { head.len() };
        // SAFETY: the reader has released this cell and this piece, and comes back to them only
        // after the stamp below.
        unsafe {
            if !is_short {
                self.memory.write(Area::Bulk, offset, &body[..piece]);
            }
            self.memory.write(Area::Cell(cell), 0, head);
            if is_short {
                self.memory.write(Area::Cell(cell), head.len(), body);
            }
        }
        self.written.advance(piece);
        let stamp = u64::from(self.written.cells) << 32 | (inline as u64) << 24 | piece as u64;
        self.memory.store(Word::Stamp(cell), stamp, Release);
        Moved { bytes: inline + piece, wake: self.memory.rouse(Word::ReaderAsleep) }
    }

    #[inline]
    fn has_room(&self, piece: usize) -> bool {
        let cells = self.written.cells.wrapping_sub(self.released.cells) as usize;
        let bulk = self.written.bulk.wrapping_sub(self.released.bulk) as usize;
        cells < M::CELLS && bulk + piece <= self.memory.bulk_bytes()
    }

    pub(super) fn set_asleep(&self, asleep: bool) {
        self.memory.set_asleep(Word::WriterAsleep, asleep);
    }
}

pub(super) struct Reader<M> {
    memory: M,
    finished: Position,
    /// Bytes taken from the current cell and its piece.
    taken: usize,
}

impl<M: Memory> Reader<M> {
    /// # Safety
    /// `memory` must have no other reader, and at most one [`Writer`].
    pub(super) unsafe fn new(memory: M) -> Self {
        Self { memory, finished: Position::default(), taken: 0 }
    }

    /// Shows `visit` the next bytes, at most `limit`, where they lie.
    #[inline]
    pub(super) fn read(&mut self, limit: usize, visit: impl FnOnce(&[u8])) -> Moved {
        let cell = self.finished.cells as usize % M::CELLS;
        let stamp = self.memory.load(Word::Stamp(cell), Acquire);
        if (stamp >> 32) as u32 != self.finished.cells.wrapping_add(1) {
            return Moved::default();
        }
        let (inline, piece) = (usize::from((stamp >> 24) as u8), stamp as usize & 0xff_ffff);
        let (area, start, left) = match self.taken.checked_sub(inline) {
            None => (Area::Cell(cell), self.taken, inline - self.taken),
            Some(taken) => {
                let offset = self.finished.bulk as usize & (self.memory.bulk_bytes() - 1);
                (Area::Bulk, offset + taken, piece - taken)
            }
        };
        let bytes = left.min(limit);
        // SAFETY: the stamp says that these bytes are written, and they are not yet released.
        unsafe { self.memory.read(area, start..start + bytes, visit) };
        self.taken += bytes;
        if self.taken < inline + piece {
            return Moved { bytes, wake: false };
        }
        self.taken = 0;
        self.finished.advance(piece);
        // Short messages are released half a ring at a time, which spares most of them a fence.
        if piece == 0 && !(self.finished.cells as usize).is_multiple_of(M::CELLS / 2) {
            return Moved { bytes, wake: false };
        }
        let released = u64::from(self.finished.cells) << 32 | u64::from(self.finished.bulk);
        self.memory.store(Word::Released, released, Release);
        Moved { bytes, wake: self.memory.rouse(Word::WriterAsleep) }
    }

    pub(super) fn set_asleep(&self, asleep: bool) {
        self.memory.set_asleep(Word::ReaderAsleep, asleep);
    }
}
