//! Which field of a record holds what.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use dist_core::Error;
use serde::{Deserialize, Serialize};

/// What a field can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Text,
    Messages,
    Prompt,
    Completion,
    /// More of the prompt, as in Alpaca.
    Input,
    System,
    /// Earlier turns, as pairs of a prompt and its completion.
    History,
    Tools,
}

const PARTS: [(Part, &str); 8] = [
    (Part::Text, "text"),
    (Part::Messages, "messages"),
    (Part::Prompt, "prompt"),
    (Part::Completion, "completion"),
    (Part::Input, "input"),
    (Part::System, "system"),
    (Part::History, "history"),
    (Part::Tools, "tools"),
];

/// The fields of a record that are read, written as `PART=FIELD` with commas between.
///
/// | name | and perhaps |
/// |---|---|
/// | `text` | |
/// | `messages` | `system`, `tools` |
/// | `prompt` and `completion` | `input`, `system`, `history`, `tools` |
///
/// ```
/// let fields: dist_data::Fields = "completion=answer, prompt=question".parse()?;
/// assert_eq!(fields.to_string(), "prompt=question,completion=answer");
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fields(pub(crate) BTreeMap<Part, String>);

impl FromStr for Fields {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        const FORMS: &str = "text=FIELD, messages=FIELD, or prompt=FIELD,completion=FIELD";
        let refuse = |reason: String| Err(Error::external(reason));
        let mut fields = BTreeMap::new();
        for pair in text.split(',') {
            let (name, field) = pair.split_once('=').unwrap_or_default();
            let name = name.trim();
            if field.trim().is_empty() {
                return refuse(format!("`{pair}` names no field; write {FORMS}"));
            }
            let Some(&(part, _)) = PARTS.iter().find(|(_, known)| *known == name) else {
                let known = PARTS.map(|(_, name)| name).join(", ");
                return refuse(format!(
                    "`{name}` is not one of {known}; your field goes after `=`"
                ));
            };
            if fields.insert(part, field.trim().to_string()).is_some() {
                return refuse(format!("`{name}` is given twice"));
            }
        }
        match Vec::from_iter(fields.keys().copied())[..] {
            [Part::Text] | [Part::Prompt, Part::Completion, ..] => Ok(Self(fields)),
            [Part::Messages, ref rest @ ..]
                if rest.iter().all(|part| matches!(part, Part::System | Part::Tools)) =>
            {
                Ok(Self(fields))
            }
            _ => refuse(format!("these parts do not make a record; write one of {FORMS}")),
        }
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pair = |(part, name): &(Part, &str)| Some(format!("{name}={}", self.0.get(part)?));
        f.write_str(&Vec::from_iter(PARTS.iter().filter_map(pair)).join(","))
    }
}

impl TryFrom<String> for Fields {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Fields> for String {
    fn from(fields: Fields) -> Self {
        fields.to_string()
    }
}
