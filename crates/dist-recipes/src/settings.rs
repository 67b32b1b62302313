use std::io::Read;
use std::path::Path;

use dist_core::{Error, Result};
use dist_train::ParameterGroup;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::encoding::decode;
use crate::{Config, at_path};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The keys whose values are paths, and so keep their letter case.
const PATHS: [&str; 6] = ["data", "init", "ckpt", "trace", "log", "export"];
/// The keys whose values are lists of patterns. One pattern may stand without brackets.
const PATTERNS: [&str; 3] = ["freeze", "train-only", "paths"];
/// The learning rate that suits new weights would undo much of what trained ones know.
pub(crate) const FINE_TUNING_LR: f64 = 5e-5;

type Table = Map<String, Value>;

/// Builds a [`Config`] from layers of keys and values, such as a file and then a command line.
/// Each layer is checked as it is added, and overrides those before it.
///
/// Keys may have underscores for hyphens, and keys and keywords any letter case.
#[derive(Clone, Debug, Default)]
pub struct Settings(Table);

impl Settings {
    /// Adds a TOML file of at most 1 MiB. Paths in it are relative to the working directory.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        let in_file = |reason: &dyn std::fmt::Display| Error::invalid(path.display(), reason);
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path).map_err(at_path(path))?;
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(at_path(path))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(in_file(&"a configuration file may have at most 1 MiB"));
        }
        let text = decode(bytes).and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.ok_or_else(|| in_file(&"it is not text in UTF-8 or UTF-16"))?;
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            in_file(&format_args!(
                "line {}: {}",
                before.matches('\n').count() + 1,
                error.message().trim()
            ))
        })?;
        self.with(&table).map_err(|error| in_file(&error))
    }

    /// Adds the fields of a struct or the entries of a map.
    pub fn with(mut self, layer: &impl Serialize) -> Result<Self> {
        for (key, value) in tidied(table(layer)?, &table(&Config::default())?, "")? {
            // One key at a time, so that an error can name it.
            let alone = Self(Table::from_iter([(key.clone(), value.clone())])).into_config();
            alone.map_err(|error| {
                let reason = error.to_string();
                Error::invalid(&key, reason.strip_prefix(&format!("{key}: ")).unwrap_or(&reason))
            })?;
            self.0.insert(key, value);
        }
        Ok(self)
    }

    /// The configuration, with defaults for the keys that no layer gave. With `init`, that of `lr`
    /// is 5 × 10⁻⁵.
    pub fn into_config(mut self) -> Result<Config> {
        if self.0.contains_key("init") {
            self.0.entry("lr").or_insert(FINE_TUNING_LR.into());
        }
        serde_json::from_value(Value::Object(self.0)).map_err(Error::external)
    }
}

/// `typed` with its keys as `known` spells them and its keywords in lower case, inner tables too.
fn tidied(typed: Table, known: &Table, prefix: &str) -> Result<Table> {
    let mut tidy = Table::new();
    for (key, mut value) in typed {
        let key = key.to_ascii_lowercase().replace('_', "-");
        let refuse = |reason: &str| Err(Error::invalid(format_args!("`{prefix}{key}`"), reason));
        match (&mut value, known.get(&key)) {
            (_, None) => return refuse(&format!("no such key; {}", hint(&key, prefix))),
            // JSON has no NaN or infinity, and would turn either into "use the default".
            (Value::Null, _) => return refuse("it is not a finite number"),
            (Value::String(_), _) if PATTERNS.contains(&key.as_str()) => {
                value = Value::Array(vec![value])
            }
            (Value::Array(groups), _) if key == "groups" => {
                let known = table(&ParameterGroup::default())?;
                for group in groups.iter_mut().filter_map(Value::as_object_mut) {
                    *group = tidied(std::mem::take(group), &known, "groups.")?;
                }
            }
            (Value::String(word), _) if !PATHS.contains(&key.as_str()) => {
                word.make_ascii_lowercase()
            }
            (Value::Object(inner), Some(Value::Object(known))) => {
                *inner = tidied(std::mem::take(inner), known, &format!("{key}."))?;
            }
            _ => {}
        }
        if tidy.insert(key.clone(), value).is_some() {
            return refuse("it is given twice");
        }
    }
    Ok(tidy)
}

/// Names the nearest key of any table, since a key is easily typed under the wrong heading.
fn hint(key: &str, prefix: &str) -> String {
    let mut top = table(&Config::default()).unwrap_or_default();
    top.insert("groups".into(), table(&ParameterGroup::default()).unwrap_or_default().into());
    let inner =
        top.iter().filter_map(|(name, value)| Some((format!("{name}."), value.as_object()?)));
    let tables = inner.chain([(String::new(), &top)]);
    let keys =
        tables.flat_map(|(prefix, table)| table.keys().map(move |key| (prefix.clone(), key)));
    let distance = |(table, known): &(String, &String)| {
        (!known.starts_with(key), strsim::damerau_levenshtein(known, key), table != prefix)
    };
    let (table, nearest) = keys.min_by_key(distance).unzip();
    let place =
        if table.as_deref() == Some("") && !prefix.is_empty() { ", above the tables" } else { "" };
    format!(
        "did you mean `{}{}`{place}?",
        table.unwrap_or_default(),
        nearest.map_or("", String::as_str)
    )
}

fn table(value: &impl Serialize) -> Result<Table> {
    serde_json::to_value(value).and_then(serde_json::from_value).map_err(Error::external)
}
