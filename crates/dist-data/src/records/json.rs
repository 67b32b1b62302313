//! JSON records: objects one after another, as in JSON lines, or inside an array.

use std::io::Read;

use minijinja::Value;

use super::{MAX_RECORD_BYTES, Record, Records};
use crate::errors::Checked;
use crate::files::encoding::count_line_ends;

/// The least that is read at once.
const READ_BYTES: usize = 64 << 10;
/// Files that were joined with `cat` have one between their records.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Steps over what lies between the objects, and leaves each object to `serde_json`.
pub(crate) struct Reader<R> {
    file: R,
    buffer: Vec<u8>,
    /// How much of `buffer` is done with.
    used: usize,
    bytes_read: u64,
    line: u64,
    is_in_array: bool,
}

impl<R: Read> Reader<R> {
    pub(crate) fn new(file: R) -> Self {
        Self { file, buffer: Vec::new(), used: 0, bytes_read: 0, line: 1, is_in_array: false }
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    fn advance(&mut self, bytes: usize) {
        self.line += count_line_ends(&self.rest()[..bytes]);
        self.used += bytes;
        self.bytes_read += bytes as u64;
    }

    /// Doubles what is at hand, and returns false at the end of the file.
    fn read_more(&mut self) -> Checked<bool> {
        self.buffer.drain(..self.used);
        self.used = 0;
        if self.buffer.len() >= MAX_RECORD_BYTES {
            return Err("the record is longer than 64 MiB".into());
        }
        let wanted = self.buffer.len().clamp(READ_BYTES, MAX_RECORD_BYTES / 2);
        let wanted = wanted.min(MAX_RECORD_BYTES - self.buffer.len());
        let read = self.file.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
        Ok(read.map_err(|error| error.to_string())? > 0)
    }

    fn read_record(&mut self) -> Checked<Option<Record>> {
        loop {
            if self.rest().len() < BYTE_ORDER_MARK.len() {
                self.read_more()?;
            }
            match self.rest() {
                [] if self.is_in_array => return Err("the file ends inside its array".into()),
                [] => return Ok(None),
                [b'{', ..] => return self.read_object().map(Some),
                [b' ' | b'\t' | b'\r' | b'\n' | b',', ..] => {}
                [b'[', ..] if !self.is_in_array => self.is_in_array = true,
                [b']', ..] if self.is_in_array => self.is_in_array = false,
                rest if rest.starts_with(BYTE_ORDER_MARK) => {
                    self.advance(BYTE_ORDER_MARK.len() - 1)
                }
                rest => {
                    let start = String::from_utf8_lossy(&rest[..rest.len().min(20)]);
                    let start = start.lines().next().unwrap_or_default();
                    return Err(format!("a record must be a JSON object, and this is `{start}`"));
                }
            }
            self.advance(1);
        }
    }

    fn read_object(&mut self) -> Checked<Record> {
        loop {
            let mut values = serde_json::Deserializer::from_slice(self.rest()).into_iter::<Value>();
            let parsed = values.next().transpose();
            let size = values.byte_offset();
            match parsed {
                Ok(value) => {
                    let line = self.line;
                    self.advance(size);
                    return Ok(Record { line, size, fields: Ok(value.unwrap_or_default()) });
                }
                Err(error) if error.is_eof() && self.read_more()? => {}
                Err(error) => return Err(self.explain(&error)),
            }
        }
    }

    /// `serde_json` counts lines from the record's start, and the user from the file's.
    fn explain(&self, error: &serde_json::Error) -> String {
        let message = error.to_string();
        let cause = match message.split(" at line ").next().unwrap_or_default() {
            "invalid unicode code point" => "it is not UTF-8",
            cause => cause,
        };
        let line = self.line + error.line().saturating_sub(1) as u64;
        format!("the record is not JSON: {cause} (at line {line}, column {})", error.column())
    }
}

impl<R: Read> Records for Reader<R> {
    fn next(&mut self) -> Checked<Option<Record>> {
        self.read_record().map_err(|reason| format!("line {}: {reason}", self.line))
    }

    fn bytes_read(&self) -> u64 {
        self.bytes_read
    }
}
