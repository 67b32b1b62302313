//! CSV and its relatives: a header that names the fields, and then a record in each row.

use std::io::{Chain, Read, Take};

use csv::{ByteRecord, ReaderBuilder};
use minijinja::Value;

use super::{MAX_RECORD_BYTES, Record, Records};
use crate::errors::Checked;
use crate::files::encoding::{UnixLines, count_line_ends};
use crate::remarks::Remark;

const DELIMITERS: [u8; 4] = *b",\t;|";
/// How much of a file is searched for its header.
const START_BYTES: u64 = 1 << 20;
/// How many titles may stand above the header.
const MAX_TITLES: usize = 8;
/// A row that is added to each file. The `csv` crate lets a quote that is never closed swallow the
/// rest of the file, and then this row never comes.
const LAST_ROW: &[u8] = b"\n\xff\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    delimiter: u8,
    /// How many rows with something in them stand above it.
    titles: usize,
    /// Whether it has a space after each delimiter, which is then no part of a cell.
    is_spaced: bool,
    pub(super) names: Vec<String>,
}

fn csv_reader<R: Read>(file: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(file)
}

fn filled_cells(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

fn names_in(row: &ByteRecord) -> Vec<String> {
    let name = |cell| String::from_utf8_lossy(cell).trim_start_matches('\u{feff}').trim().into();
    row.iter().map(name).collect()
}

impl Header {
    /// Tries each delimiter for a header that `is_usable`. It is the first row, or else the first
    /// with several cells. If none is usable, this returns the likeliest.
    pub(crate) fn find(file: impl Read, is_usable: impl Fn(&[String]) -> bool) -> Checked<Self> {
        let mut start = Vec::new();
        file.take(START_BYTES).read_to_end(&mut start).map_err(|error| error.to_string())?;
        let mut candidates = Vec::new();
        for delimiter in DELIMITERS {
            let rows = csv_reader(&start[..], delimiter).into_byte_records().flatten();
            let rows = rows.filter(|row| filled_cells(row) > 0);
            for (titles, row) in rows.take(MAX_TITLES + 1).enumerate() {
                let has_several = filled_cells(&row) > 1;
                if titles == 0 || has_several {
                    let is_spaced =
                        has_several && row.iter().skip(1).all(|it| it.starts_with(b" "));
                    candidates.push(Self { delimiter, titles, is_spaced, names: names_in(&row) });
                }
                if has_several {
                    break;
                }
            }
        }
        candidates
            .sort_by_key(|it| (!is_usable(&it.names), it.titles, usize::MAX - it.names.len()));
        candidates.into_iter().next().ok_or("it has no records".into())
    }
}

pub(crate) struct Reader<R> {
    /// The limit is renewed for each row.
    rows: csv::Reader<Take<Chain<UnixLines<R>, &'static [u8]>>>,
    header: Header,
    /// How many rows with something in them have been read.
    count: usize,
    /// The row after the one that is returned, and its line.
    ahead: Option<(u64, ByteRecord)>,
}

impl<R: Read> Reader<R> {
    pub(crate) fn new(file: R, header: Header) -> Self {
        let rows = csv_reader(UnixLines::new(file).chain(LAST_ROW).take(0), header.delimiter);
        Self { rows, header, count: 0, ahead: None }
    }

    /// The next row with something in it, and the line that it starts on.
    fn read_row(&mut self) -> Checked<Option<(u64, ByteRecord)>> {
        let mut row = ByteRecord::new();
        loop {
            self.rows.get_mut().set_limit(MAX_RECORD_BYTES as u64);
            let found = self.rows.read_byte_record(&mut row).map_err(|error| error.to_string())?;
            let lines = count_line_ends(row.as_slice());
            let line = self.rows.position().line().saturating_sub(lines + 1).max(1);
            if self.rows.get_ref().limit() == 0 {
                let reason = "the row is longer than 64 MiB, or a quote in it is never closed";
                return Err(format!("line {}: {reason}", line + 1));
            }
            if !found || filled_cells(&row) > 0 {
                return Ok(found.then_some((line, row)));
            }
        }
    }

    fn fields_of(&self, row: &ByteRecord) -> Checked<Value> {
        let names = &self.header.names;
        // A spreadsheet may pad any row with empty cells.
        let needed = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if row.len() < needed || row.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            let delimiter = char::from(self.header.delimiter);
            return Err(format!(
                "the header has {needed} cells and this row has {}; a cell with {delimiter:?} or a \
                 line end in it must be in double quotes",
                row.len()
            ));
        }
        let cells: Result<Vec<_>, _> = row.iter().map(str::from_utf8).collect();
        let mut cells = cells.map_err(|_| "it is not UTF-8; save the file as \"CSV UTF-8\"")?;
        for cell in cells.iter_mut().skip(1).filter(|_| self.header.is_spaced) {
            if cell.starts_with(" \"") {
                return Err("a quote follows a space, so it is unclear whether it belongs to the \
                            text; remove the spaces after the delimiters"
                    .into());
            }
            *cell = cell.strip_prefix(' ').unwrap_or(cell);
        }
        Ok(Value::from_pairs(names.iter().zip(cells)))
    }
}

impl<R: Read> Records for Reader<R> {
    fn next(&mut self) -> Checked<Option<Record>> {
        loop {
            let ahead = self.ahead.take().map_or_else(|| self.read_row(), |row| Ok(Some(row)))?;
            let Some((line, row)) = ahead else { return Ok(None) };
            self.ahead = self.read_row()?;
            if self.ahead.is_none() {
                return match row.as_slice() == LAST_ROW.trim_ascii() {
                    true => Ok(None),
                    false => Err(format!("line {}: a quote is never closed", line + 1)),
                };
            }
            self.count += 1;
            let fields = match self.count - 1 {
                number if number < self.header.titles => Err(Remark::AboveHeader),
                number if number == self.header.titles => continue,
                _ if names_in(&row) == self.header.names => Err(Remark::RepeatedHeader),
                _ => Ok(self.fields_of(&row).map_err(|reason| format!("line {line}: {reason}"))?),
            };
            return Ok(Some(Record { line, size: row.as_slice().len(), fields }));
        }
    }

    fn bytes_read(&self) -> u64 {
        self.rows.position().byte()
    }
}
