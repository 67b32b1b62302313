//! A link through two rings in shared memory. Its endpoint carries no data: it wakes the other
//! side, and its end shows that the other side has gone.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::ring::{Area, INLINE_BYTES, LINE, Memory, Moved, Reader, Word, Writer};
use crate::algorithms::Fold;
use crate::job::Endpoint;
use crate::os::Region;

const CELLS: usize = 64;
/// Processors fetch lines in pairs, so words with different writers are two lines apart.
const WORD_STRIDE: usize = 2 * LINE;
const CELLS_START: usize = 4 * WORD_STRIDE;
const BULK_START: usize = CELLS_START + CELLS * LINE;

/// The bulk bytes of the ring from the rank that dialled, and of the one back to it.
pub(super) type Capacities = [usize; 2];

pub(super) fn region_len(capacities: Capacities) -> usize {
    2 * BULK_START + capacities[0] + capacities[1]
}

/// One ring's part of a region.
struct Mapped {
    start: *mut u8,
    bulk_bytes: usize,
    _region: Arc<Region>,
}

// SAFETY: `start` points into the region, which this keeps mapped whatever thread it is on.
unsafe impl Send for Mapped {}

impl Mapped {
    fn new(region: &Arc<Region>, offset: usize, bulk_bytes: usize) -> Self {
        let start = region.address(offset..offset + BULK_START + bulk_bytes);
        Self { start, bulk_bytes, _region: region.clone() }
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let offset = match word {
            Word::Stamp(cell) => CELLS_START + cell % CELLS * LINE,
            Word::Released => 0,
            Word::ReaderAsleep => WORD_STRIDE,
            Word::WriterAsleep => 2 * WORD_STRIDE,
        };
        // SAFETY: the word is in the mapping, on a line's edge, and only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.start.add(offset).cast()) }
    }

    /// Checked, since the lengths come from another process.
    #[inline]
    fn address(&self, area: Area, bytes: Range<usize>) -> *mut u8 {
        let (offset, len) = match area {
            Area::Cell(cell) => {
                (CELLS_START + (cell % CELLS + 1) * LINE - INLINE_BYTES, INLINE_BYTES)
            }
            Area::Bulk => (BULK_START, self.bulk_bytes),
        };
        assert!(bytes.end <= len, "a ring in shared memory is corrupt");
        self.start.wrapping_add(offset + bytes.start)
    }
}

impl Memory for Mapped {
    const CELLS: usize = CELLS;

    #[inline]
    fn bulk_bytes(&self) -> usize {
        self.bulk_bytes
    }

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    unsafe fn write(&self, area: Area, offset: usize, bytes: &[u8]) {
        let target = self.address(area, offset..offset + bytes.len());
        // SAFETY: the target is in the mapping, and the caller vouches that it is ours alone.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    #[inline]
    unsafe fn read(&self, area: Area, bytes: Range<usize>, visit: impl FnOnce(&[u8])) {
        let (len, source) = (bytes.len(), self.address(area, bytes));
        // SAFETY: the source is in the mapping, and the caller vouches that it is not changing.
        visit(unsafe { std::slice::from_raw_parts(source, len) });
    }
}

pub(super) struct Rings {
    writer: Writer<Mapped>,
    reader: Reader<Mapped>,
    /// The other side has gone. What it wrote before can still be read.
    closed: bool,
}

impl Rings {
    /// One of the two ends of a fresh region of [`region_len`] bytes.
    pub(super) fn new(region: &Arc<Region>, capacities: Capacities, dialled: bool) -> Self {
        // Short messages would otherwise fault in a page now and then, for thousands of steps.
        region.populate();
        let forward = Mapped::new(region, 0, capacities[0]);
        let backward = Mapped::new(region, BULK_START + capacities[0], capacities[1]);
        let (outgoing, incoming) = if dialled { (forward, backward) } else { (backward, forward) };
        // SAFETY: a region goes with one connection, whose two ends take opposite roles.
        unsafe {
            Self { writer: Writer::new(outgoing), reader: Reader::new(incoming), closed: false }
        }
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        endpoint: &Endpoint,
        head: &[u8],
        body: &[u8],
    ) -> io::Result<usize> {
        let moved = self.writer.write(head, body);
        self.conclude(endpoint, moved)
    }

    #[inline]
    pub(super) fn read(
        &mut self,
        endpoint: &Endpoint,
        into: &mut [u8],
        fold: Option<Fold>,
    ) -> io::Result<usize> {
        let moved = self.reader.read(into.len(), |bytes| match fold {
            Some(fold) => fold(&mut into[..bytes.len()], bytes),
            None => into[..bytes.len()].copy_from_slice(bytes),
        });
        self.conclude(endpoint, moved)
    }

    #[inline]
    fn conclude(&self, endpoint: &Endpoint, moved: Moved) -> io::Result<usize> {
        if moved.wake {
            endpoint.wake();
        }
        if moved.bytes == 0 && self.closed {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        Ok(moved.bytes)
    }

    pub(super) fn set_asleep(&self, reader: bool, writer: bool) {
        self.reader.set_asleep(reader);
        self.writer.set_asleep(writer);
    }

    pub(super) fn clear_wake_ups(&mut self, endpoint: &Endpoint) {
        self.closed |= endpoint.clear_wake_ups();
    }
}
