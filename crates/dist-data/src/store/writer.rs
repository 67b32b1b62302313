//! Writes a [`Store`] from its start to its end.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};

use super::{Footer, LOSS_BIT, READ_BYTES, Store, ending, fingerprint_of};
use crate::Sample;

pub(crate) struct Writer {
    file: File,
    /// What is yet to be hashed and written. BLAKE3 is several times faster on large inputs.
    pending: Vec<u8>,
    hash: blake3::Hasher,
    /// The index waits in a file of its own until the tokens have ended.
    index: BufWriter<File>,
    pub(crate) footer: Footer,
}

impl Writer {
    /// Both files are empty, and open for reading and writing. Only `file` is kept.
    pub(crate) fn new(file: File, scratch: File, key: &str, has_byte_tokens: bool) -> Self {
        Self {
            file,
            pending: Vec::new(),
            hash: blake3::Hasher::new(),
            index: BufWriter::new(scratch),
            footer: Footer { key: key.into(), has_byte_tokens, ..Footer::default() },
        }
    }

    /// Adds to a text whose tokens are its bytes.
    pub(crate) fn add_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.count(bytes.len(), bytes.iter().copied().max().unwrap_or_default().into());
        self.pending.extend_from_slice(bytes);
        self.write_if_full()
    }

    /// Adds to a text whose tokens take 4 bytes.
    pub(crate) fn add_tokens(&mut self, tokens: &[u32]) -> io::Result<()> {
        self.count(tokens.len(), tokens.iter().copied().max().unwrap_or_default());
        self.pending.extend(tokens.iter().flat_map(|token| token.to_le_bytes()));
        self.write_if_full()
    }

    pub(crate) fn add_example(&mut self, sample: &Sample) -> io::Result<()> {
        let Sample { tokens, has_loss } = sample;
        let largest = tokens.iter().copied().max().unwrap_or_default();
        if largest >= LOSS_BIT {
            return Err(io::Error::other(format!("token {largest} is too large to be stored")));
        }
        self.index.write_all(&(self.footer.tokens as u64).to_le_bytes())?;
        self.index.write_all(&(tokens.len() as u32).to_le_bytes())?;
        self.index.write_all(&(sample.tokens_with_loss() as u32).to_le_bytes())?;
        self.footer.examples += 1;
        self.count(tokens.len(), largest);
        for (&token, &has_loss) in tokens.iter().zip(has_loss) {
            let stored = if has_loss { token | LOSS_BIT } else { token };
            self.pending.extend_from_slice(&stored.to_le_bytes());
        }
        self.write_if_full()
    }

    fn count(&mut self, tokens: usize, largest: u32) {
        self.footer.tokens += tokens;
        self.footer.largest_token = self.footer.largest_token.max(largest);
    }

    fn write_if_full(&mut self) -> io::Result<()> {
        if self.pending.len() as u64 >= READ_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> io::Result<()> {
        self.hash.update(&self.pending);
        self.file.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }

    pub(crate) fn finish(mut self) -> io::Result<Store> {
        self.write()?;
        self.index.rewind()?;
        while self.index.get_ref().take(READ_BYTES).read_to_end(&mut self.pending)? > 0 {
            self.write()?;
        }
        self.file.write_all(&ending(&self.hash, &serde_json::to_vec(&self.footer)?))?;
        Ok(Store { file: self.file, footer: self.footer, fingerprint: fingerprint_of(&self.hash) })
    }
}
