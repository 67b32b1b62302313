use std::ops::Range;
use std::path::Path;

use dist_core::{BufferPool, Error, Result, Tensor};
use dist_train::Dataset;
use walkdir::{DirEntry, WalkDir};

use crate::at_path;
use crate::gpt2::{Description, Tokenizer};

/// Held-out sequences that a validation reads, at most.
const MAX_VALIDATION: usize = 2048;
/// The same in tokens, for long sequences.
const MAX_VALIDATION_TOKENS: usize = 1 << 17;

/// A text whose sample `i` is the `context` tokens from `i` on, each with the next as its target.
pub(crate) struct Text {
    /// The tokens, each as `token_bytes` little-endian bytes.
    pub(crate) bytes: Vec<u8>,
    token_bytes: usize,
    pub(crate) context: usize,
}

/// A file's text with no byte-order mark and with LF line ends, so that how it was saved does not
/// change a run. UTF-16 becomes UTF-8, and other encodings stay as they are. `None` if it is binary.
pub(crate) fn decode(mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = units.as_chunks().0.iter().map(|&pair| unit(pair));
        char::decode_utf16(units)
            .map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect::<String>()
            .into_bytes()
    };
    match &bytes[..] {
        [0xef, 0xbb, 0xbf, ..] => drop(bytes.drain(..3)),
        [0xff, 0xfe, units @ ..] => bytes = utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => bytes = utf16(units, u16::from_be_bytes),
        _ => {}
    }
    bytes.dedup_by(|next, previous| {
        let line_end = (*previous, *next) == (b'\r', b'\n');
        if line_end {
            *previous = b'\n';
        }
        line_end
    });
    (!bytes.contains(&0)).then_some(bytes)
}

/// Hidden entries, and folders that are marked as caches, such as cargo's `target`.
fn is_clutter(entry: &DirEntry) -> bool {
    let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
    entry.depth() > 0 && (hidden || entry.path().join("CACHEDIR.TAG").exists())
}

impl Text {
    /// Reads a file, or the text files under a folder in the order of their paths.
    pub(crate) fn read(path: &Path, model: &Description, context: usize) -> Result<Self> {
        let refuse = |reason: &dyn std::fmt::Display| Error::invalid(path.display(), reason);
        let kind = path.metadata().map_err(at_path(path))?.file_type();
        if !kind.is_file() && !kind.is_dir() {
            return Err(refuse(
                &"every rank reads the data, so it must be a regular file or a folder",
            ));
        }
        let mut bytes: Option<Vec<u8>> = None;
        for entry in WalkDir::new(path)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(|entry| !is_clutter(entry))
        {
            let entry = entry.map_err(|error| refuse(&error))?;
            if !entry.path().is_file() {
                continue;
            }
            match (decode(std::fs::read(entry.path()).map_err(at_path(entry.path()))?), &mut bytes)
            {
                (Some(text), Some(bytes)) => bytes.extend(text),
                (Some(text), None) => bytes = Some(text),
                (None, _) => {}
            }
        }
        let bytes = bytes.ok_or_else(|| {
            refuse(&"no text was found there; IDX images need the model mlp or cnn")
        })?;
        let (text, unit) = match model.tokenizer {
            Tokenizer::Bytes => (Self { bytes, token_bytes: 1, context }, "bytes"),
            Tokenizer::Learned(_) => {
                let tokens = model.tokenizer.encode_text(&bytes).map_err(|error| refuse(&error))?;
                model.check_tokens(&tokens)?;
                let bytes = tokens.into_iter().flat_map(u32::to_le_bytes).collect();
                (Self { bytes, token_bytes: size_of::<u32>(), context }, "tokens")
            }
        };
        let needed = 10 * (context + 1);
        match text.len() {
            0 => Err(refuse(&"the text is empty")),
            len if len < needed => Err(refuse(&format_args!(
                "the text has {len} {unit}, and a context of {context} needs {needed} to hold a tenth out"
            ))),
            _ => Ok(text),
        }
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.token_bytes
    }

    /// The `context` tokens from `start` on.
    pub(crate) fn sequence(&self, start: usize) -> impl Iterator<Item = u32> {
        let tokens = self.bytes[start * self.token_bytes..].chunks(self.token_bytes);
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u32::from(low));
        tokens.take(self.context).map(value)
    }

    /// The last tenth.
    pub(crate) fn held_out(&self) -> Range<usize> {
        self.len() - self.len().div_ceil(10)..self.len()
    }

    /// The samples from 0 up that lie, targets and all, before the held-out part.
    pub(crate) fn training_samples(&self) -> usize {
        self.held_out().start - self.context
    }

    /// Sequences that do not overlap, spread evenly over the held-out part.
    pub(crate) fn validation_samples(&self) -> Vec<usize> {
        let Range { start, end } = self.held_out();
        let most = (MAX_VALIDATION_TOKENS / self.context).clamp(1, MAX_VALIDATION);
        (start..end - self.context)
            .step_by(self.context.max((end - start).div_ceil(most)))
            .collect()
    }

    fn sequences(&self, samples: &[usize], shift: usize, pool: &BufferPool) -> Result<Vec<Tensor>> {
        let mut tokens = Tensor::scratch::<u32>(pool, &[samples.len(), self.context])?;
        for (row, sample) in
            tokens.as_slice_mut::<u32>()?.chunks_exact_mut(self.context).zip(samples)
        {
            row.iter_mut()
                .zip(self.sequence(sample + shift))
                .for_each(|(slot, token)| *slot = token);
        }
        Ok(vec![tokens])
    }
}

impl Dataset for Text {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        self.sequences(samples, 0, pool)
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        self.sequences(samples, 1, pool)
    }

    fn nominal_weight(&self) -> f64 {
        self.context as f64
    }
}
