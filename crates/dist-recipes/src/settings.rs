use std::io::Read;
use std::path::Path;

use dist_core::paths::at_path;
use dist_core::{Error, Result};
use dist_data::files::decode;
use dist_train::ParameterGroup;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::config::{Config, FINE_TUNING_LR, Unset};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The keys whose values are paths or names of the user's, and so keep their letter case.
const VERBATIM: [&str; 9] =
    ["data", "init", "ckpt", "trace", "log", "export", "tensorboard", "chat-template", "fields"];
/// The keys whose values are lists. One item may stand without brackets.
const LISTS: [&str; 6] = ["freeze", "train-only", "paths", "lora-targets", "val-data", "more-data"];

/// The two ways of saying how long a run is. Either overrides both.
const LENGTHS: [&str; 2] = ["steps", "epochs"];

type Table = Map<String, Value>;

/// Builds a [`Config`] from layers of keys and values, such as a file and then a command line.
/// Each layer is checked as it is added, and overrides those before it.
///
/// Keys may have underscores for hyphens, and keys and keywords any letter case.
#[derive(Clone, Debug, Default)]
pub struct Settings(Table);

impl Settings {
    /// Adds the keys of a TOML file of at most 1 MiB, which override those given before. Paths in
    /// it are relative to the working directory. An unknown key or a value of the wrong type is an
    /// error.
    pub fn with_file(self, path: &Path) -> Result<Self> {
        dist_core::paths::require_local("config", path)?;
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

    /// Adds the fields of a struct or the entries of a map, which override the keys given before.
    /// It fails on an unknown key, on a value of the wrong type, and if `layer` has both `steps`
    /// and `epochs`.
    pub fn with(mut self, layer: &impl Serialize) -> Result<Self> {
        let layer = tidied(table(layer)?, &table(&Config::default())?, "")?;
        match LENGTHS.map(|key| layer.contains_key(key)) {
            [true, true] => {
                return Err(Error::invalid("steps and epochs", "give only one of them"));
            }
            [false, false] => {}
            _ => self.0.retain(|key, _| !LENGTHS.contains(&key.as_str())),
        }
        for (key, value) in layer {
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

    /// Returns the configuration, with defaults for the keys that no layer gave. With `init`, the
    /// default `lr` is 5 × 10⁻⁵, and [`Recipe::load`](crate::Recipe::load) goes on to choose the
    /// defaults that depend on the model and its data, such as an `lr` of 3 × 10⁻⁴ for LoRA. It
    /// leaves alone any field that the program has changed in between.
    pub fn into_config(mut self) -> Result<Config> {
        let lacks = |key| !self.0.contains_key(key);
        let unset = Unset {
            lr: lacks("lr"),
            batch: lacks("batch"),
            micro_batch: lacks("micro-batch"),
            steps: lacks("steps"),
            recompute: lacks("recompute"),
            sample_tokens: lacks("sample-tokens"),
        };
        if self.0.contains_key("init") {
            self.0.entry("lr").or_insert(FINE_TUNING_LR.into());
        }
        if let Some(Value::Array(paths)) = self.0.get("data").cloned() {
            let mut paths = paths.into_iter();
            self.0.insert("data".into(), paths.next().unwrap_or("".into()));
            if let Value::Array(more) =
                self.0.entry("more-data").or_insert(Value::Array(Vec::new()))
            {
                more.splice(0..0, paths);
            }
        }
        let mut config: Config =
            serde_json::from_value(Value::Object(self.0)).map_err(Error::external)?;
        if config.init.is_some() {
            config.unset = unset;
        }
        config.unset.steps |= config.epochs.is_some();
        Ok(config)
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
            (Value::String(_), _) if LISTS.contains(&key.as_str()) => {
                value = Value::Array(vec![value])
            }
            (Value::Array(groups), _) if key == "groups" => {
                let known = table(&ParameterGroup::default())?;
                for group in groups.iter_mut().filter_map(Value::as_object_mut) {
                    *group = tidied(std::mem::take(group), &known, "groups.")?;
                }
            }
            (Value::String(word), _) if !VERBATIM.contains(&key.as_str()) => {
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
