//! Streams parts into a file. The caller fills *blocks* with whole chunks, several threads encode
//! them, and one writes them in order, so the file's bytes do not depend on the threads.

use std::collections::VecDeque;
use std::{io, mem, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};
use dist_core::DType;

use super::MAX_INDEX_BYTES;
use super::codec::{self, Compressor};
use super::draft::{self, Draft};
use super::header::{HEADER_BYTES, Header};
use super::index::{Chunk, Part, Record};
use crate::label::Label;
use crate::sink::{Contents, Sink};
use crate::storage::OpenFile;
use crate::{ElementType, Encoding, Error, Result, SaveOptions};

/// Bounds the labels in flight when tensors are tiny.
const PARTS_PER_BLOCK: usize = 1024;

struct BlockChunk {
    /// The raw length, until encoding makes it the stored one.
    len: usize,
    dtype: ElementType,
    encoding: Encoding,
    checksum: u32,
}

#[derive(Default)]
struct Block {
    bytes: Vec<u8>,
    chunks: Vec<BlockChunk>,
    /// The parts that begin here.
    parts: Vec<Part>,
}

impl Block {
    /// Replaces each chunk by its stored form, which is never longer.
    fn encode(&mut self, compressor: &mut Compressor) -> io::Result<()> {
        let (mut from, mut to) = (0, 0);
        for chunk in &mut self.chunks {
            let raw = from..from + chunk.len;
            from = raw.end;
            codec::reorder(&mut self.bytes[raw.clone()], chunk.dtype.word(), chunk.encoding.order);
            match compressor.compress(&self.bytes[raw.clone()], chunk.dtype, chunk.encoding)? {
                Some(stored) => {
                    chunk.len = stored.len();
                    self.bytes[to..][..stored.len()].copy_from_slice(stored);
                }
                None if raw.start != to => self.bytes.copy_within(raw, to),
                None => {}
            }
            chunk.checksum = crc32fast::hash(&self.bytes[to..][..chunk.len]);
            to += chunk.len;
        }
        self.bytes.truncate(to);
        Ok(())
    }
}

/// The caller's end.
struct Filler<'a> {
    options: &'a SaveOptions,
    shard: Option<u32>,
    encoders: Vec<Sender<Block>>,
    spare: Receiver<Block>,
    sent: usize,
    block: Block,
    values: Draft,
    dtype: ElementType,
    encoding: Encoding,
    left_in_part: usize,
    left_in_chunk: usize,
}

impl Filler<'_> {
    fn send(&mut self) -> Result<()> {
        // The writing thread's own error takes the place of this one.
        let stopped = || Error::invalid("saving", "the writing thread stopped");
        let encoder = &self.encoders[self.sent % self.encoders.len()];
        encoder.send(mem::take(&mut self.block)).map_err(|_| stopped())?;
        self.sent += 1;
        self.block = self.spare.recv().map_err(|_| stopped())?;
        Ok(())
    }
}

impl Sink for Filler<'_> {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        self.values.add_value(name, json).map_err(no_index)
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        if self.block.parts.len() == PARTS_PER_BLOCK {
            self.send()?;
        }
        self.encoding = self.options.encoding_of(&label.name);
        (self.dtype, self.left_in_part) = (label.dtype, label.bytes());
        self.block.parts.push(Part {
            tensor: label,
            shard: self.shard,
            codec: self.encoding.codec,
            order: self.encoding.order,
            chunk_bytes: self.options.chunk_bytes as u32,
            chunks: Vec::new(),
        });
        Ok(true)
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.left_in_chunk == 0 {
                let len = self.left_in_part.min(self.options.chunk_bytes);
                assert!(len > 0, "more bytes than the part's label says");
                if self.block.bytes.len() + len > self.options.chunk_bytes {
                    self.send()?;
                }
                let Self { dtype, encoding, .. } = *self;
                self.block.chunks.push(BlockChunk { len, dtype, encoding, checksum: 0 });
                self.left_in_part -= len;
                self.left_in_chunk = len;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.left_in_chunk));
            self.block.bytes.extend_from_slice(now);
            self.left_in_chunk -= now.len();
            bytes = later;
        }
        Ok(())
    }
}

/// What [`write_chunks`] leaves to be written.
pub(crate) struct Written {
    pub(crate) chunks_end: u64,
    /// Finished [`Draft`]s.
    pub(crate) index: Vec<u8>,
}

/// Takes blocks from the encoders in the order in which they were dealt.
fn write_blocks(
    file: &OpenFile,
    encoded: Vec<Receiver<io::Result<Block>>>,
    spare: Sender<Block>,
) -> Result<Written> {
    let (mut chunks_end, mut index) = (HEADER_BYTES, Draft::new().map_err(no_index)?);
    let mut open: VecDeque<Part> = VecDeque::new();
    let close_full = |open: &mut VecDeque<Part>, index: &mut Draft| {
        let is_full =
            |part: &mut Part| part.chunks.len() * part.chunk_bytes as usize >= part.tensor.bytes();
        let mut full = std::iter::from_fn(|| open.pop_front_if(is_full));
        full.try_for_each(|part| index.add(&Record::Part(part))).map_err(no_index)
    };
    for block in encoded.iter().cycle().map_while(|encoder| encoder.recv().ok()) {
        let mut block = block.map_err(Error::io("compress", file.path()))?;
        file.stream_at(chunks_end, &block.bytes)?;
        block.bytes.clear();
        open.extend(block.parts.drain(..));
        close_full(&mut open, &mut index)?;
        for chunk in block.chunks.drain(..) {
            open[0].chunks.push(Chunk(chunks_end, chunk.len as u32, chunk.checksum));
            chunks_end += chunk.len as u64;
            close_full(&mut open, &mut index)?;
        }
        // The caller needs no more once it has sent its last.
        spare.send(block).ok();
    }
    Ok(Written { chunks_end, index: index.finish().map_err(no_index)? })
}

/// Writes the chunks of `contents` after the room for a header. The index names `shard` as their
/// place.
pub(crate) fn write_chunks(
    file: &OpenFile,
    shard: Option<u32>,
    contents: Contents<'_>,
    options: &SaveOptions,
) -> Result<Written> {
    let (recycle, spare) = unbounded();
    // These blocks are all the memory in flight, so the channels need no bounds of their own.
    for _ in 0..2 * options.threads + 2 {
        recycle.send(Block::default()).expect("the receiver is alive");
    }
    thread::scope(|scope| {
        let builder = |name: &str| thread::Builder::new().name(format!("distkit-ckpt-{name}"));
        let no_thread = || Error::io("start a thread to write", file.path());
        let (mut encoders, mut encoded) = (Vec::new(), Vec::new());
        for _ in 0..options.threads {
            let ((to_encoder, blocks), (to_writer, from_encoder)) = (unbounded(), unbounded());
            let encode = move || {
                let mut compressor = Compressor::default();
                blocks.iter().all(|mut block: Block| {
                    to_writer.send(block.encode(&mut compressor).map(|()| block)).is_ok()
                });
            };
            builder("encode").spawn_scoped(scope, encode).map_err(no_thread())?;
            encoders.push(to_encoder);
            encoded.push(from_encoder);
        }
        let write = || write_blocks(file, encoded, recycle);
        let writer = builder("write").spawn_scoped(scope, write).map_err(no_thread())?;
        let mut filler = Filler {
            options,
            shard,
            encoders,
            spare,
            sent: 0,
            block: Block::default(),
            values: Draft::new().map_err(no_index)?,
            dtype: DType::U8.into(),
            encoding: Encoding::default(),
            left_in_part: 0,
            left_in_chunk: 0,
        };
        let filled = options.emit(contents, &mut filler).and_then(|()| filler.send());
        drop(filler.encoders);
        let mut written = writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        written.index.extend(filler.values.finish().map_err(no_index)?);
        filled.map(|()| written)
    })
}

pub(crate) fn no_index(error: io::Error) -> Error {
    Error::invalid("making a checkpoint's index", error)
}

/// Completes a file that has an index.
pub(crate) fn write_index(
    file: &OpenFile,
    version: u32,
    save_id: u64,
    written: &Written,
) -> Result<()> {
    let (index_offset, mut index_bytes) = (written.chunks_end, 0);
    let mut checksum = crc32fast::Hasher::new();
    draft::for_each_block(draft::text(&written.index).map_err(no_index)?, no_index, |block| {
        file.write_at(index_offset + index_bytes, block)?;
        checksum.update(block);
        index_bytes += block.len() as u64;
        Ok(())
    })?;
    if index_bytes > MAX_INDEX_BYTES {
        let reason = "the names and small values are over the format's limit of 1 GiB";
        return Err(Error::invalid(format_args!("saving {}", file.path().display()), reason));
    }
    let index_checksum = checksum.finalize();
    Header { version, is_shard: false, save_id, index_offset, index_bytes, index_checksum }
        .write(file)
}
