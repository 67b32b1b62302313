//! The lines of an index until their place in the file is known. They are held compressed, since
//! those of many small tensors would outweigh all the rest of a save's memory and traffic.

use std::io::{self, BufRead, BufReader, BufWriter, Write};

use super::index::Record;

/// A long value goes in lines of this much, so that no reader holds it several times over.
const VALUE_LINE_BYTES: usize = 1 << 16;

pub(crate) struct Draft(BufWriter<zstd::Encoder<'static, Vec<u8>>>);

impl Draft {
    pub(crate) fn new() -> io::Result<Self> {
        zstd::Encoder::new(Vec::new(), 1).map(BufWriter::new).map(Self)
    }

    pub(crate) fn add(&mut self, record: &Record<'_>) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, record)?;
        self.0.write_all(b"\n")
    }

    pub(crate) fn add_value(&mut self, name: &str, mut json: &str) -> io::Result<()> {
        loop {
            let (now, later) = json.split_at(json.floor_char_boundary(VALUE_LINE_BYTES));
            self.add(&Record::Value { name: name.into(), json: now.into() })?;
            if later.is_empty() {
                return Ok(());
            }
            json = later;
        }
    }

    /// Finished drafts can be joined end to end.
    pub(crate) fn finish(self) -> io::Result<Vec<u8>> {
        self.0.into_inner()?.finish()
    }
}

/// The text of finished drafts.
pub(crate) fn text(drafts: &[u8]) -> io::Result<impl BufRead> {
    zstd::Decoder::with_buffer(drafts).map(|text| BufReader::with_capacity(1 << 20, text))
}

/// Calls `visit` with one block of `text` after another.
pub(crate) fn for_each_block<E>(
    mut text: impl BufRead,
    failed: impl FnOnce(io::Error) -> E,
    mut visit: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        let len = match text.fill_buf() {
            Ok([]) => return Ok(()),
            Ok(block) => visit(block).map(|()| block.len())?,
            Err(error) => return Err(failed(error)),
        };
        text.consume(len);
    }
}
