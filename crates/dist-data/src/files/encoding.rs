//! From a file's bytes to its text.

use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

const CHUNK_BYTES: usize = 64 << 10;

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass as they are.
pub(crate) fn to_utf8(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// Turns CRLF into LF, so that the system that saved a text does not change a run.
pub(crate) fn unify_line_ends(text: &mut Vec<u8>) {
    if !text.contains(&b'\r') {
        return;
    }
    text.dedup_by(|next, previous| {
        let is_line_end = *previous == b'\r' && *next == b'\n';
        if is_line_end {
            *previous = b'\n';
        }
        is_line_end
    });
}

/// Turns a file's bytes into its text: it drops a byte-order mark, turns UTF-16 that has one into
/// UTF-8, and turns CRLF into LF. It returns `None` if the text has a zero byte.
pub fn decode(bytes: Vec<u8>) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(bytes.len());
    to_utf8(&bytes[..]).read_to_end(&mut text).ok()?;
    unify_line_ends(&mut text);
    (!text.contains(&0)).then_some(text)
}

/// Reads a text in chunks that end neither inside a character nor inside a CRLF.
pub(crate) struct Chunks<R> {
    reader: R,
    /// The start of the next chunk.
    held: Vec<u8>,
}

impl<R: Read> Chunks<R> {
    pub(crate) fn new(reader: R) -> Self {
        Self { reader, held: Vec::new() }
    }

    /// The next chunk, or `None` at the end.
    pub(crate) fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = std::mem::take(&mut self.held);
        chunk.reserve(CHUNK_BYTES);
        if self.reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? == CHUNK_BYTES {
            let end = chunk.len();
            let starts_character = (end - 3..end).rfind(|&at| chunk[at] >= 0xc0);
            let cut = starts_character.unwrap_or(end - usize::from(chunk.ends_with(b"\r")));
            self.held = chunk.split_off(cut);
        }
        Ok((!chunk.is_empty()).then_some(chunk))
    }
}

/// Reads a text with LF for CRLF.
pub(crate) struct UnixLines<R> {
    chunks: Chunks<R>,
    current: Cursor<Vec<u8>>,
}

impl<R: Read> UnixLines<R> {
    pub(crate) fn new(reader: R) -> Self {
        Self { chunks: Chunks::new(reader), current: Cursor::default() }
    }
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            let mut chunk = self.chunks.next()?.unwrap_or_default();
            unify_line_ends(&mut chunk);
            self.current = Cursor::new(chunk);
        }
        self.current.read(buffer)
    }
}

pub(crate) fn count_line_ends(text: &[u8]) -> u64 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u64
}
