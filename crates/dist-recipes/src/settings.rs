use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use dist_core::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::data::decode;
use crate::{Config, at_path};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The keys whose values are paths, and so keep their letter case.
const PATHS: [&str; 6] = ["data", "init", "ckpt", "trace", "log", "export"];
/// The learning rate that suits new weights would undo much of what trained ones know.
const FINE_TUNING_LR: f64 = 5e-5;

/// Builds a [`Config`] from layers of keys and values, such as a file and then a command line.
/// Each layer is checked as it is added, and overrides those before it.
///
/// Keys may have underscores for hyphens, and keys and keywords any letter case.
#[derive(Clone, Debug, Default)]
pub struct Settings(Map<String, Value>);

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
        let (defaults, mut seen) = (table(&Config::default())?, BTreeSet::new());
        for (key, mut value) in table(layer)? {
            let key = key.to_ascii_lowercase().replace('_', "-");
            if !defaults.contains_key(&key) {
                let nearest =
                    defaults.keys().min_by_key(|known| strsim::damerau_levenshtein(known, &key));
                let hint =
                    nearest.map_or(String::new(), |nearest| format!("; did you mean `{nearest}`?"));
                return Err(Error::invalid(
                    format_args!("`{key}`"),
                    format_args!("no such key{hint}"),
                ));
            }
            if !seen.insert(key.clone()) {
                return Err(Error::invalid(format_args!("`{key}`"), "it is given twice"));
            }
            match &mut value {
                // JSON has no NaN or infinity, and would turn either into "use the default".
                Value::Null => return Err(Error::invalid(key, "it is not a finite number")),
                Value::String(word) if !PATHS.contains(&key.as_str()) => {
                    word.make_ascii_lowercase()
                }
                _ => {}
            }
            // One key at a time, so that an error can name it.
            let alone = Self(Map::from_iter([(key.clone(), value.clone())])).into_config();
            alone.map_err(|error| Error::invalid(&key, error))?;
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

fn table(value: &impl Serialize) -> Result<Map<String, Value>> {
    serde_json::to_value(value).and_then(serde_json::from_value).map_err(Error::external)
}
