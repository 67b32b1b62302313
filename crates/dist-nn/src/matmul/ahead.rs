//! Brings what later tiles need into the second-level cache, while a tile computes.
//!
//! The processor's own prefetcher stops at the end of a page, and a burst of requests stalls the
//! core. So memory is asked for in *runs* of four lines, one run every few steps of a tile.

use dist_core::kernels::{Prefetch, prefetch};

use super::tile::Strided;

const LINE_BYTES: usize = 64;
const RUN_BYTES: usize = 4 * LINE_BYTES;
const MAX_RUNS: usize = 32;

/// The runs that cover a part of a matrix, to be handed out over some tiles.
pub(super) struct Region {
    /// The start of the contiguous stretch at hand.
    stretch: *const u8,
    done: usize,
    stretch_bytes: usize,
    between_stretches: isize,
    runs_left: usize,
    runs_per_tile: usize,
}

impl Region {
    /// `rows` × `columns` of `matrix`, which need not exist: a prefetch never faults.
    #[inline(always)]
    pub(super) fn new<T>(matrix: Strided<T>, rows: usize, columns: usize, tiles: usize) -> Self {
        let (stretches, len, stride) = match (matrix.row, matrix.column) {
            (stride, 1) => (rows, columns, stride),
            (1, stride) => (columns, rows, stride),
            _ => (0, 0, 0),
        };
        let stretch_bytes = len * size_of::<T>();
        let runs_left = stretches * stretch_bytes.div_ceil(RUN_BYTES);
        Self {
            stretch: matrix.first.cast(),
            done: 0,
            stretch_bytes,
            between_stretches: stride.wrapping_mul(size_of::<T>() as isize),
            runs_left,
            runs_per_tile: runs_left.div_ceil(tiles.max(1)),
        }
    }
}

/// The runs that one tile asks for.
pub(super) struct Ahead {
    runs: [*const u8; MAX_RUNS],
    len: usize,
}

impl Ahead {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { runs: [std::ptr::null(); MAX_RUNS], len: 0 }
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    /// Takes on one tile's share of `region`.
    #[inline(always)]
    pub(super) fn add(&mut self, region: &mut Region) {
        let count = region.runs_per_tile.min(region.runs_left).min(MAX_RUNS - self.len);
        for run in &mut self.runs[self.len..self.len + count] {
            *run = region.stretch.wrapping_add(region.done);
            region.done += RUN_BYTES;
            if region.done >= region.stretch_bytes {
                region.stretch = region.stretch.wrapping_offset(region.between_stretches);
                region.done = 0;
            }
        }
        region.runs_left -= count;
        self.len += count;
    }

    #[inline(always)]
    pub(super) fn runs(&self) -> &[*const u8] {
        &self.runs[..self.len]
    }
}

#[inline(always)]
pub(super) fn fetch(run: *const u8) {
    // One line more, since a run need not start on one.
    for line in 0..=RUN_BYTES / LINE_BYTES {
        prefetch(run.wrapping_add((line * LINE_BYTES).min(RUN_BYTES - 1)), Prefetch::Later);
    }
}
