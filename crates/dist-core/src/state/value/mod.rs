//! The JSON text of a small value.
//!
//! Most values are plain JSON. One that plain JSON would change, such as an infinity or
//! `Some(None)`, is `{"distkit.tree":NODE}`, with the nodes that docs/checkpoint-format.md gives
//! for a struct: `Some(f32::INFINITY)` is `["some",["f32",2139095040]]`.

mod read;
mod write;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Result, Value};

use self::read::Reader;
use self::write::{Findings, Writer};

const TREE_START: &str = r#"{"distkit.tree":"#;
/// Ends a plain text that has a `null`. Release 0.1.0 also wrote `null` for a float that is not
/// finite, and without this mark a `None` could not be told from one of those.
const NULLS_ARE_MEANT: char = ' ';

pub(super) fn to_json(value: &(impl Serialize + ?Sized)) -> Result<String> {
    let findings = Findings::default();
    let tree = value.serialize(Writer::new(&findings))?;
    if !findings.needs_tree.get() {
        let mut plain = serde_json::to_string(value)?;
        if findings.has_null.get() {
            plain.push(NULLS_ARE_MEANT);
        }
        if !plain.starts_with(TREE_START) {
            return Ok(plain);
        }
    }
    Ok(format!("{TREE_START}{tree}}}"))
}

pub(super) fn from_json<V: DeserializeOwned>(json: &str) -> Result<V> {
    if let Some(tree) = json.strip_prefix(TREE_START).and_then(|rest| rest.strip_suffix('}')) {
        return V::deserialize(Reader(&tree.parse()?));
    }
    serde_json::from_str(json).or_else(|error| {
        if json.ends_with(NULLS_ARE_MEANT) || !json.contains("null") {
            return Err(error);
        }
        let plain: Value = json.parse()?;
        V::deserialize(Reader(&read::tree_of_plain(plain)))
    })
}
