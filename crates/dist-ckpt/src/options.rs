//! The settings of a save, and the reports of its progress.

use std::fmt;
use std::sync::Arc;

use crate::label::Label;
use crate::sink::{Contents, Sink};
use crate::storage::Storage;
use crate::{Encoding, Result};

/// The raw size of the chunks that we write.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// Each thread holds a few chunks, so their number bounds the memory of a save or a read.
const MAX_THREADS: usize = 8;

pub(crate) fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// How far a save or a check has come, in uncompressed bytes of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The uncompressed bytes that have been saved or verified so far.
    pub done: u64,
    /// The uncompressed bytes to save or verify in all. In a collective save, it counts only this
    /// rank's part.
    pub total: u64,
}

type EncodingRule = dyn Fn(&str) -> Encoding + Send + Sync;

/// The settings of a save, with the methods that save one checkpoint.
///
/// Each save is atomic and durable: when it returns the file is on the disk, and a crash before
/// that leaves the old file or the new one. A path that ends in `.safetensors` gets that format,
/// one that ends in `.safetensors.index.json` gets Hugging Face's index with its shards, and any
/// other gets distkit's format.
///
/// Saving `NAME.safetensors` removes an older `NAME.safetensors.index.json` and its shards. Saving
/// `model.safetensors.index.json` removes the `model.safetensors` that would hide it. A path in a
/// step's folder, or of a shard that an index lists, is refused.
///
/// ```
/// use dist_ckpt::{ByteOrder, Codec, Encoding, SaveOptions};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("counts.dkpt");
///
/// let small = Encoding::new(Codec::Gzip).with_level(9)?.with_byte_order(ByteOrder::Big);
/// let options = SaveOptions::new()
///     .with_encoding(move |name| if name == "0" { small } else { Encoding::new(Codec::Zstd) })
///     .with_progress(|progress| eprintln!("{} of {} bytes", progress.done, progress.total));
/// options.save(&path, &(vec![7u32; 1000], vec![0.5f32; 1000]))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SaveOptions {
    encoding: Option<Arc<EncodingRule>>,
    progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    pub(crate) threads: usize,
    pub(crate) max_shard_bytes: u64,
    pub(crate) chunk_bytes: usize,
    pub(crate) storage: Storage,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self {
            encoding: None,
            progress: None,
            threads: default_threads(),
            max_shard_bytes: 5_000_000_000,
            chunk_bytes: CHUNK_BYTES,
            storage: Storage::default(),
        }
    }
}

impl SaveOptions {
    /// Creates the default options: uncompressed and little-endian, with a thread for each core up
    /// to eight.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses each tensor's codec, level and byte order by calling `of_tensor` with its name.
    /// Saving as safetensors fails unless every tensor is uncompressed and little-endian.
    pub fn with_encoding(
        self,
        of_tensor: impl Fn(&str) -> Encoding + Send + Sync + 'static,
    ) -> Self {
        Self { encoding: Some(Arc::new(of_tensor)), ..self }
    }

    /// Calls `report` on the saving thread after every tensor, and every few MiB within one.
    pub fn with_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// Sets the number of threads that compress and checksum, clamped to 1 to 256. The default is
    /// one per core, up to eight. The file does not depend on it, and each thread adds about 4 MiB
    /// of memory.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: threads.clamp(1, 256), ..self }
    }

    /// Sets the most bytes of tensors in each shard of a Hugging Face index, like `max_shard_size`
    /// in `transformers`. The default is 5 GB. A larger tensor gets a file to itself.
    pub fn with_max_shard_bytes(self, max_shard_bytes: u64) -> Self {
        Self { max_shard_bytes, ..self }
    }

    pub(crate) fn encoding_of(&self, name: &str) -> Encoding {
        self.encoding.as_ref().map_or_else(Encoding::default, |of_tensor| of_tensor(name))
    }

    /// Gives `contents` to `sink`, and reports the progress.
    pub(crate) fn emit(&self, contents: Contents<'_>, sink: &mut dyn Sink) -> Result<()> {
        let Some(report) = &self.progress else { return contents(sink) };
        let mut meter =
            Meter { sink: None, progress: Progress { done: 0, total: 0 }, report: &**report };
        contents(&mut meter)?;
        report(meter.progress);
        meter.sink = Some(sink);
        contents(&mut meter)
    }
}

impl fmt::Debug for SaveOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaveOptions").field("threads", &self.threads).finish_non_exhaustive()
    }
}

/// Without a sink it adds up the total; with one it counts what passes.
struct Meter<'a> {
    sink: Option<&'a mut dyn Sink>,
    progress: Progress,
    report: &'a dyn Fn(Progress),
}

impl Sink for Meter<'_> {
    fn value(&mut self, name: &str, json: &str) -> Result<()> {
        self.sink.as_mut().map_or(Ok(()), |sink| sink.value(name, json))
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        if let Some(sink) = &mut self.sink {
            return sink.begin(label);
        }
        self.progress.total += label.bytes() as u64;
        Ok(false)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(sink) = &mut self.sink else { return Ok(()) };
        for step in bytes.chunks(4 * CHUNK_BYTES) {
            sink.write(step)?;
            self.progress.done += step.len() as u64;
            (self.report)(self.progress);
        }
        Ok(())
    }
}
