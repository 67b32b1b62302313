//! Reads chunks, in parallel and straight into their destination where they fit it whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_core::ThreadPool;
use rayon::prelude::*;

use super::Checkpoint;
use crate::format::MAX_CHUNK_BYTES;
use crate::format::codec::{self, Decompressor};
use crate::format::header::Header;
use crate::format::index::{Chunk, Part};
use crate::geometry::{self, Region};
use crate::memory::room;
use crate::options::{CHUNK_BYTES, default_threads};
use crate::storage::OpenFile;
use crate::{Error, Progress, Result};

/// Keeps a checkpoint of thousands of shards within the limit on descriptors. It counts over the
/// whole process, in which many ranks may be threads that each read every shard.
const MAX_OPEN_SHARDS: usize = 128;
static OPEN_SHARDS: AtomicUsize = AtomicUsize::new(0);
/// The chunks that are checked between reports of progress.
const VERIFY_BATCH: usize = 64;

/// A shard that is kept open, and counted in [`OPEN_SHARDS`].
pub(super) struct OpenShard(Arc<OpenFile>);

impl OpenShard {
    fn new(file: OpenFile) -> Self {
        OPEN_SHARDS.fetch_add(1, Relaxed);
        Self(Arc::new(file))
    }
}

impl Drop for OpenShard {
    fn drop(&mut self) {
        OPEN_SHARDS.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
struct Decoder {
    decompressor: Decompressor,
    stored: Vec<u8>,
}

/// What one thread needs to read.
#[derive(Default)]
pub(super) struct Scratch {
    decoder: Decoder,
    raw: Vec<u8>,
}

impl Checkpoint {
    fn pool(&self) -> Result<&ThreadPool> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let pool = ThreadPool::new(default_threads())?;
        Ok(self.pool.get_or_init(|| pool))
    }

    fn with_scratch<R>(&self, work: impl FnOnce(&mut Scratch) -> R) -> R {
        let mut scratch = self.scratch.lock().pop().unwrap_or_default();
        let result = work(&mut scratch);
        self.scratch.lock().push(scratch);
        result
    }

    /// Opens a shard, and checks that it is the one that the index means.
    pub(crate) fn shard(&self, number: u32) -> Result<Arc<OpenFile>> {
        let mut open = self.open_shards.lock();
        if let Some(OpenShard(file)) = open.get(&number) {
            return Ok(file.clone());
        }
        let shard = &self.index.shards[number as usize];
        let file = self.storage.open_member(&self.path().with_file_name(&shard.file))?;
        if let Some(manifest) = self.header
            && Header::read(&file)?.save_id != shard.save_id.unwrap_or(manifest.save_id)
        {
            return Err(Error::damaged(file.path(), "it comes from another save"));
        }
        let len = file.len()?;
        if len != shard.bytes {
            let reason = format_args!("it has {len} bytes where the index says {}", shard.bytes);
            return Err(Error::damaged(file.path(), reason));
        }
        if OPEN_SHARDS.load(Relaxed) >= MAX_OPEN_SHARDS {
            open.clear();
        }
        Ok(open.entry(number).or_insert(OpenShard::new(file)).0.clone())
    }

    /// Fills `raw` with a whole chunk, native-endian.
    fn read_chunk(
        &self,
        part: &Part,
        number: usize,
        decoder: &mut Decoder,
        raw: &mut [u8],
    ) -> Result<()> {
        let file = part.shard.map_or_else(|| Ok(self.file.clone()), |shard| self.shard(shard))?;
        let Chunk(offset, len, checksum) = part.chunks[number];
        let damaged = |why: &str| Error::damaged(file.path(), format_args!("chunk {number} {why}"));
        let fetch = |stored: &mut [u8]| {
            let mut hasher = crc32fast::Hasher::new();
            let piece_bytes = file.piece_bytes();
            for (piece, at) in stored.chunks_mut(piece_bytes).zip((offset..).step_by(piece_bytes)) {
                file.read_at(at, piece)?;
                if self.has_checksums() {
                    hasher.update(piece);
                }
            }
            let is_sound = !self.has_checksums() || hasher.finalize() == checksum;
            if is_sound { Ok(()) } else { Err(damaged("fails its checksum")) }
        };
        let word = part.tensor.dtype.word();
        if len as usize == raw.len() {
            fetch(raw)?;
        } else {
            let stored = room(&mut decoder.stored, len as usize);
            fetch(stored)?;
            (decoder.decompressor.decompress(stored, word, part.codec, raw))
                .map_err(|error| damaged(&format!("is not valid {}: {error}", part.codec)))?;
        }
        codec::reorder(raw, word, part.order);
        Ok(())
    }

    /// Fills `output` with `wanted`, out of the parts of one tensor.
    pub(super) fn read_region(
        &self,
        parts: &[Part],
        wanted: &Region,
        output: &mut [u8],
    ) -> Result<()> {
        let held: Vec<Region> = parts.iter().map(|part| part.tensor.region()).collect();
        let size = parts[0].tensor.dtype.size();
        // A chunk that two windows share is read twice, so they are larger where edges may differ.
        let is_aligned = matches!(&held[..], [only] if only == wanted);
        let step = if is_aligned { CHUNK_BYTES } else { MAX_CHUNK_BYTES };
        let read = |(number, window): (usize, &mut [u8])| {
            let wanted = wanted.window(number * step / size, window.len() / size);
            self.with_scratch(|scratch| self.read_window(parts, &held, &wanted, scratch, window))
        };
        let result = if output.len() <= step {
            output.chunks_mut(step).enumerate().try_for_each(read)
        } else {
            self.pool()?.run(|| output.par_chunks_mut(step).enumerate().try_for_each(read))
        };
        result.map_err(|error| error.in_tensor(&parts[0].tensor.name))
    }

    fn read_window(
        &self,
        parts: &[Part],
        held: &[Region],
        wanted: &Region,
        scratch: &mut Scratch,
        window: &mut [u8],
    ) -> Result<()> {
        let size = parts[0].tensor.dtype.size();
        let mut in_scratch = None;
        let gap = |reason| Error::damaged(self.path(), reason);
        geometry::assemble(wanted, held, gap, |run| {
            let part = &parts[run.source];
            let full = part.chunk_bytes as usize;
            let (mut from, mut rest) =
                (run.from * size, &mut window[run.to * size..][..run.len * size]);
            while !rest.is_empty() {
                let (number, skip) = (from / full, from % full);
                let raw_bytes = part.raw_bytes(number);
                let (now, later) = rest.split_at_mut((raw_bytes - skip).min(rest.len()));
                if now.len() == raw_bytes {
                    self.read_chunk(part, number, &mut scratch.decoder, now)?;
                } else {
                    let raw = room(&mut scratch.raw, raw_bytes);
                    if in_scratch.replace((run.source, number)) != Some((run.source, number)) {
                        self.read_chunk(part, number, &mut scratch.decoder, raw)?;
                    }
                    now.copy_from_slice(&raw[skip..][..now.len()]);
                }
                from += now.len();
                rest = later;
            }
            Ok(())
        })
    }

    /// Checks every `ranks`-th chunk and shard from number `rank`, so that a group can share the
    /// work.
    pub(crate) fn verify_share(
        &self,
        rank: usize,
        ranks: usize,
        report: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        self.index.check_coverage(self.path())?;
        let share = || {
            let parts = self.index.parts.iter();
            let chunks = parts.flat_map(|part| (0..part.chunks.len()).map(move |at| (part, at)));
            chunks.skip(rank).step_by(ranks)
        };
        let raw_bytes = |(part, number): (&Part, usize)| part.raw_bytes(number) as u64;
        let check = |&(part, number): &(&Part, usize)| {
            let result = self.with_scratch(|Scratch { decoder, raw }| {
                self.read_chunk(part, number, decoder, room(raw, part.raw_bytes(number)))
            });
            result.err().map(|error| error.in_tensor(&part.tensor.name))
        };
        let mut progress = Progress { done: 0, total: share().map(raw_bytes).sum() };
        report(progress);
        let mut chunks = share().peekable();
        while chunks.peek().is_some() {
            let batch: Vec<_> = chunks.by_ref().take(VERIFY_BATCH).collect();
            let bytes: u64 = batch.iter().copied().map(raw_bytes).sum();
            let failure = if bytes <= CHUNK_BYTES as u64 {
                batch.iter().find_map(check)
            } else {
                self.pool()?.run(|| batch.par_iter().find_map_first(check))
            };
            failure.map_or(Ok(()), Err)?;
            progress.done += bytes;
            report(progress);
        }
        // Those with no chunks have not been opened yet.
        let mut shards = (0..self.index.shards.len() as u32).skip(rank).step_by(ranks);
        shards.try_for_each(|number| self.shard(number).map(drop))
    }
}
