//! JSON as Python's `json.dumps` writes it, which is what `tojson` means in a chat template.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::marks::NONCHARACTERS;
use crate::conversation::values::entries;

/// A template can build a value that holds itself, or the same one very many times.
const MAX_DEPTH: usize = 160;
const MAX_BYTES: usize = 16 << 20;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// The filter, with the arguments that `transformers` gives it.
pub(super) fn filter(value: &Value, first: Option<Value>, named: Kwargs) -> Result<String, Error> {
    let argument = |name| named.get::<Option<Value>>(name).map(Option::unwrap_or_default);
    let indent = argument("indent")?;
    let spaces = indent.as_usize().map(|width| " ".repeat(width.min(MAX_INDENT)));
    let mut style = Style::new(spaces.or(indent.as_str().map(String::from)));
    style.ensure_ascii = first.unwrap_or(argument("ensure_ascii")?).is_true();
    style.sort_keys = argument("sort_keys")?.is_true();
    if let [after_item, after_key] = &Vec::from_iter(argument("separators")?.try_iter()?)[..] {
        style.after_item = after_item.to_string();
        style.after_key = after_key.to_string();
    }
    named.assert_all_used()?;
    let mut json = String::new();
    style.write(&mut json, value, 0).map(|()| json)
}

/// `value` on one line.
pub(super) fn to_json(value: &Value) -> Result<String, Error> {
    let mut json = String::new();
    Style::new(None).write(&mut json, value, 0).map(|()| json)
}

impl Style {
    fn new(indent: Option<String>) -> Self {
        let after_item = if indent.is_some() { "," } else { ", " }.into();
        Self { ensure_ascii: false, sort_keys: false, indent, after_item, after_key: ": ".into() }
    }

    fn write(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || json.len() > MAX_BYTES {
            return Err(invalid("the value is too large or too deep for tojson"));
        }
        match value.kind() {
            ValueKind::None => json.push_str("null"),
            ValueKind::Bool => write!(json, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(json, "{value}")?,
            ValueKind::Number => json.push_str(&python_float(value.clone().try_into()?)),
            ValueKind::String => self.write_string(json, value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| (None, item));
                self.write_items(json, ['[', ']'], items, depth)?;
            }
            ValueKind::Map => {
                let mut items = Vec::from_iter(entries(value).map(|(key, item)| (Some(key), item)));
                if self.sort_keys {
                    items.sort_by_cached_key(|(key, _)| key.as_ref().map(Value::to_string));
                }
                self.write_items(json, ['{', '}'], items.into_iter(), depth)?;
            }
            other => return Err(invalid(format!("tojson cannot write a value that is {other}"))),
        }
        Ok(())
    }

    fn write_items(
        &self,
        json: &mut String,
        [open, close]: [char; 2],
        items: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        let new_line = |json: &mut String, depth| {
            if let Some(indent) = &self.indent {
                json.push('\n');
                json.extend(std::iter::repeat_n(indent.as_str(), depth));
            }
        };
        json.push(open);
        let mut is_empty = true;
        for (key, item) in items {
            if !is_empty {
                json.push_str(&self.after_item);
            }
            is_empty = false;
            new_line(json, depth + 1);
            if let Some(key) = key {
                self.write_string(json, &key.to_string())?;
                json.push_str(&self.after_key);
            }
            self.write(json, &item, depth + 1)?;
        }
        if !is_empty {
            new_line(json, depth);
        }
        json.push(close);
        Ok(())
    }

    fn write_string(&self, json: &mut String, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(|error| invalid(error.to_string()))?;
        for character in quoted.chars() {
            // Marks must come through as they are.
            if !self.ensure_ascii || character <= '~' || NONCHARACTERS.contains(&character) {
                json.push(character);
            } else {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(json, "\\u{unit:04x}")?;
                }
            }
        }
        Ok(())
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python writes `1e-05` for `1e-5`.
pub(super) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
