//! Reading records from JSON, CSV and parquet, one at a time.

pub(crate) mod json;
mod parquet;
mod shape;
pub(crate) mod table;

use std::io::Read;
use std::path::Path;

use minijinja::Value;

pub(crate) use self::shape::{Example, Shape};
use crate::conversation::values::entries;
use crate::errors::Checked;
use crate::files::encoding::to_utf8;
use crate::remarks::Remark;
use crate::{Fields, files};

/// The most that one record may take up in a JSON or CSV file.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// How many records after the first are searched for usable fields.
const MAX_SEARCHED: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// A `.json` file, which is as often a program's settings as data.
    Json,
    JsonLines,
    Table,
    Parquet,
}

pub(crate) struct Record {
    /// Its line, or in parquet its row, from 1.
    pub(crate) line: u64,
    /// About how many bytes it holds.
    pub(crate) size: usize,
    /// A map from its fields' names to their values, or why the line is no record.
    pub(crate) fields: Result<Value, Remark>,
}

pub(crate) trait Records {
    /// The next record. An error starts with the line.
    fn next(&mut self) -> Checked<Option<Record>>;

    /// About how many of the file's unpacked bytes have been read.
    fn bytes_read(&self) -> u64;
}

/// How one file's records are read.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) format: Format,
    /// Set for a table.
    header: Option<table::Header>,
    pub(crate) shape: Shape,
}

/// Why a file gives no [`Layout`].
pub(crate) enum Unusable {
    /// It may well be something other than training data.
    NoData(String),
    Damaged(String),
}

impl Format {
    /// The format that a file's name says, before any `.gz` or `.zst`.
    pub(crate) fn by_name(path: &Path) -> Option<Self> {
        match extension(path)?.as_str() {
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Table),
            "parquet" => Some(Self::Parquet),
            _ => None,
        }
    }

    /// What a record's number counts.
    pub(crate) fn unit(self) -> &'static str {
        if self == Self::Parquet { "row" } else { "line" }
    }
}

/// The extension of a file's name in lower case, before any `.gz` or `.zst`.
pub(crate) fn extension(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let mut extensions = name.split_once('.')?.1.rsplit('.');
    extensions.find(|it| !matches!(*it, "gz" | "gzip" | "zst" | "zstd")).map(String::from)
}

fn open_text(path: &Path) -> Checked<impl Read + use<>> {
    Ok(to_utf8(files::open(path).map_err(|error| error.to_string())?.reader))
}

/// The names of a record's fields.
pub(crate) fn names_of(record: &Value) -> Vec<String> {
    entries(record).map(|(name, _)| name.to_string()).collect()
}

/// The names of the fields of the first record. If those are of no use in JSON lines, a later
/// record's may be: then the file is data, and the first record is a bad one.
fn json_names(
    text: impl Read,
    format: Format,
    named: Option<&Fields>,
) -> Result<Vec<String>, Unusable> {
    let mut records = json::Reader::new(text);
    let mut next_names = || {
        let record = records.next()?.and_then(|record| record.fields.ok());
        Ok(record.as_ref().map(names_of))
    };
    let is_lines = format == Format::JsonLines;
    let first =
        next_names().map_err(if is_lines { Unusable::Damaged } else { Unusable::NoData })?;
    let first = first.ok_or(Unusable::NoData("it has no records".into()))?;
    let later =
        std::iter::from_fn(|| next_names().ok()?).take(if is_lines { MAX_SEARCHED } else { 0 });
    let mut candidates = std::iter::once(first.clone()).chain(later);
    Ok(candidates.find(|names| Shape::of(names, named).is_ok()).unwrap_or(first))
}

impl Layout {
    /// Finds the layout from a file's header, or else from its first record.
    pub(crate) fn of(
        path: &Path,
        format: Format,
        named: Option<&Fields>,
    ) -> Result<Self, Unusable> {
        let mut header = None;
        let names = match format {
            Format::Parquet => parquet::column_names(path).map_err(Unusable::Damaged)?,
            Format::Table => {
                let text = open_text(path).map_err(Unusable::Damaged)?;
                let is_usable = |names: &[String]| Shape::of(names, named).is_ok();
                let found = table::Header::find(text, is_usable).map_err(Unusable::NoData)?;
                header.insert(found).names.clone()
            }
            Format::Json | Format::JsonLines => {
                let text = open_text(path).map_err(Unusable::Damaged)?;
                json_names(text, format, named)?
            }
        };
        Ok(Self { format, header, shape: Shape::of(&names, named).map_err(Unusable::NoData)? })
    }

    pub(crate) fn open(&self, path: &Path) -> Checked<Box<dyn Records>> {
        Ok(match (&self.header, self.format) {
            (Some(header), _) => Box::new(table::Reader::new(open_text(path)?, header.clone())),
            (_, Format::Parquet) => Box::new(parquet::Reader::open(path, &self.shape)?),
            _ => Box::new(json::Reader::new(open_text(path)?)),
        })
    }
}
