//! Parquet, of which only the columns that are used are read.

use std::cell::Cell;
use std::error::Error;
use std::fs::File;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, Once};

use minijinja::Value;
use parquet::basic::ConvertedType;
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;

use super::{Record, Records, Shape};
use crate::errors::Checked;
use crate::files;

/// How many values of a column are decoded at once. Each keeps its page in memory.
const BATCH: usize = 16;
/// The names of the levels that parquet puts between a list and its items.
const LIST_LEVELS: [&str; 3] = ["list", "element", "item"];

type Fallible<T> = Result<T, Box<dyn Error>>;

pub(super) struct Reader {
    rows: RowIter<'static>,
    /// The path of each column that holds JSON, as `datasets` writes values of mixed types.
    json_columns: Vec<Vec<String>>,
    rows_read: u64,
    bytes_per_row: f64,
}

/// The crate panics on some damaged files. This makes that an error, and keeps the panic's report
/// off the terminal.
fn without_panics<T>(call: impl FnOnce() -> Fallible<T>) -> Checked<T> {
    thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_EXPECTED.get() {
                report(panic);
            }
        }));
    });
    IS_EXPECTED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_EXPECTED.set(false);
    let cause = match outcome {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => panic.downcast::<String>().map_or("it is damaged".into(), |text| *text),
    };
    Err(format!("it cannot be read as parquet: {cause}"))
}

/// Parquet is read from its end, so a packed file is first unpacked into one with no name.
fn open_unpacked(path: &Path) -> io::Result<impl ChunkReader + use<>> {
    let mut contents = files::open(path)?;
    if !contents.is_packed {
        return File::open(path);
    }
    let mut unpacked = tempfile::tempfile()?;
    io::copy(&mut contents.reader, &mut unpacked)?;
    Ok(unpacked)
}

pub(super) fn column_names(path: &Path) -> Checked<Vec<String>> {
    without_panics(|| {
        let file = SerializedFileReader::new(open_unpacked(path)?)?;
        let columns = file.metadata().file_metadata().schema().get_fields();
        Ok(columns.iter().map(|column| column.name().into()).collect())
    })
}

impl Reader {
    pub(super) fn open(path: &Path, shape: &Shape) -> Checked<Self> {
        without_panics(|| {
            let file = open_unpacked(path)?;
            let bytes = file.len();
            let file = SerializedFileReader::new(file)?;
            let about = file.metadata().file_metadata();
            let bytes_per_row = bytes as f64 / about.num_rows().max(1) as f64;

            let leaves = about.schema_descr().columns().iter();
            let json_leaves = leaves.filter(|leaf| leaf.converted_type() == ConvertedType::JSON);
            let mut json_columns = Vec::from_iter(json_leaves.map(|it| it.path().parts().to_vec()));
            for path in &mut json_columns {
                path.retain(|name| !LIST_LEVELS.contains(&name.as_str()));
            }

            let used = about.schema().get_fields().iter().filter(|it| shape.reads(it.name()));
            let schema = Type::group_type_builder(about.schema().name());
            let schema = schema.with_fields(used.map(Arc::clone).collect()).build()?;
            let rows = RowIter::from_file_into(Box::new(file)).project(Some(schema))?;
            Ok(Self {
                rows: rows.with_batch_size(BATCH),
                json_columns,
                rows_read: 0,
                bytes_per_row,
            })
        })
    }

    /// `path` names the structs that `field` lies in, and `size` grows by the text that it holds.
    fn convert(&self, field: &Field, path: &[&str], size: &mut usize) -> Fallible<Value> {
        Ok(match field {
            Field::Null => Value::from(()),
            Field::Str(text) => {
                *size += text.len();
                match self.json_columns.iter().any(|column| column == path) {
                    true => serde_json::from_str(text)?,
                    false => text.into(),
                }
            }
            Field::Bytes(bytes) => {
                self.convert(&Field::Str(bytes.as_utf8()?.into()), path, size)?
            }
            Field::Group(members) => {
                let mut pairs = Vec::new();
                for (name, member) in members.get_column_iter() {
                    // A struct has the keys of all the rows, and null for those that this one lacks.
                    if path.is_empty() || *member != Field::Null {
                        pairs.push((name, self.convert(member, &[path, &[name]].concat(), size)?));
                    }
                }
                Value::from_pairs(pairs)
            }
            Field::ListInternal(list) => {
                let items = list.elements().iter().map(|item| self.convert(item, path, size));
                items.collect::<Fallible<Value>>()?
            }
            Field::MapInternal(map) => {
                let mut pairs = Vec::new();
                for (key, item) in map.entries() {
                    pairs.push((self.convert(key, path, size)?, self.convert(item, path, size)?));
                }
                Value::from_pairs(pairs)
            }
            // Numbers and booleans display as JSON does. Dates do not, and become text.
            other => {
                let text = other.to_string();
                serde_json::from_str(&text).unwrap_or_else(|_| text.into())
            }
        })
    }
}

impl Records for Reader {
    fn next(&mut self) -> Checked<Option<Record>> {
        let line = self.rows_read + 1;
        let record = without_panics(|| {
            let Some(row) = self.rows.next() else { return Ok(None) };
            self.rows_read = line;
            let mut size = 0;
            let fields = self.convert(&Field::Group(row?), &[], &mut size)?;
            Ok(Some(Record { line, size, fields: Ok(fields) }))
        });
        record.map_err(|reason| format!("row {line}: {reason}"))
    }

    fn bytes_read(&self) -> u64 {
        (self.rows_read as f64 * self.bytes_per_row) as u64
    }
}
