//! What a file's records are, by the names of their fields, and the text or example in each.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::names_of;
use crate::conversation::values::{as_text, entries, get};
use crate::conversation::{Conversation, Message, parse_list, parse_messages};
use crate::errors::Checked;
use crate::fields::{Fields, Part};

/// The usual names, in the order in which they are tried. Many sets have a `text` field beside
/// the ones that it was made from, so it comes last.
const USUAL: [&[(Part, &str)]; 8] = [
    &[(Part::Messages, "messages")],
    &[(Part::Messages, "conversations")],
    &[(Part::Messages, "conversation")],
    &[(Part::Prompt, "instruction"), (Part::Completion, "output")],
    &[(Part::Prompt, "instruction"), (Part::Completion, "response")],
    &[(Part::Prompt, "prompt"), (Part::Completion, "completion")],
    &[(Part::Prompt, "prompt"), (Part::Completion, "response")],
    &[(Part::Text, "text")],
];
/// How many of a record's fields a message lists.
const MAX_LISTED: usize = 12;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// The fields that are read. Any record may lack those that are not its main ones.
    fields: Fields,
    is_alpaca: bool,
    /// The fields of the file's first record that are not read.
    unread: Vec<String>,
}

pub(crate) enum Example {
    Conversation(Conversation),
    /// A prompt and its completion with nothing around them, which need no chat template.
    Pair(String, String),
}

fn is_same_name(given: &str, wanted: &str) -> bool {
    given.trim().to_lowercase() == wanted.to_lowercase()
}

fn listed(names: &[String]) -> String {
    let shown = names.iter().take(MAX_LISTED).map(|name| format!("`{name:.40}`"));
    let more = (names.len() > MAX_LISTED).then(|| "…".into());
    if names.is_empty() { "none".into() } else { Vec::from_iter(shown.chain(more)).join(", ") }
}

impl Shape {
    /// The shape of records with these fields. Names match in any case.
    pub(crate) fn of(names: &[String], named: Option<&Fields>) -> Checked<Self> {
        let find = |wanted: &str| {
            let exact = names.iter().find(|name| *name == wanted);
            exact.or(names.iter().find(|name| is_same_name(name, wanted))).cloned()
        };
        let wanted = match named {
            Some(named) => Vec::from_iter(named.0.iter().map(|(&part, name)| (part, &name[..]))),
            None => USUAL
                .iter()
                .find(|usual| usual.iter().all(|(_, name)| find(name).is_some()))
                .ok_or_else(|| {
                    format!(
                        "it has no usable field, only {}; name yours with --fields text=FIELD, \
                         messages=FIELD, or prompt=FIELD,completion=FIELD",
                        listed(names)
                    )
                })?
                .to_vec(),
        };
        let is_alpaca = named.is_none() && wanted[0].1 == "instruction";
        let mut fields = Fields(Default::default());
        for (part, name) in wanted {
            let missing = || format!("it has no field `{name}`, only {}", listed(names));
            fields.0.insert(part, find(name).ok_or_else(missing)?);
        }

        let mut optional = vec![(Part::System, "system"), (Part::Tools, "tools")];
        if is_alpaca {
            let input = if find("input").is_none() && find("context").is_some() {
                "context"
            } else {
                "input"
            };
            optional.extend([(Part::Input, input), (Part::History, "history")]);
        }
        for (part, name) in optional {
            let name = find(name).unwrap_or(name.into());
            if !fields.0.contains_key(&Part::Text) && !fields.0.values().any(|it| *it == name) {
                fields.0.entry(part).or_insert(name);
            }
        }

        let mut shape = Self { fields, is_alpaca, unread: Vec::new() };
        for (index, name) in names.iter().enumerate() {
            if shape.reads(name) && names[..index].contains(name) {
                return Err(format!("it has two fields named `{name}`"));
            } else if !shape.reads(name) && !name.is_empty() {
                shape.unread.push(name.clone());
            }
        }
        Ok(shape)
    }

    pub(crate) fn is_text(&self) -> bool {
        self.fields.0.contains_key(&Part::Text)
    }

    pub(super) fn reads(&self, name: &str) -> bool {
        self.fields.0.values().any(|read| read == name)
    }

    /// A sentence on the fields that are not read, if there are any.
    pub(crate) fn note(&self) -> Option<String> {
        let unread = (!self.unread.is_empty()).then(|| listed(&self.unread))?;
        Some(format!("these fields are not read: {unread}"))
    }

    /// A part's value, unless it is null. A record must have the fields of its main parts.
    fn value(&self, record: &Value, part: Part) -> Checked<Option<Value>> {
        let Some(name) = self.fields.0.get(&part) else { return Ok(None) };
        if let Some(value) = get(record, name) {
            return Ok(Some(value));
        }
        match entries(record).find(|(key, _)| is_same_name(&key.to_string(), name)) {
            Some((_, value)) => Ok(Some(value).filter(|value| !value.is_none())),
            None if part > Part::Completion => Ok(None),
            None => Err(format!("it has no field `{name}`, only {}", listed(&names_of(record)))),
        }
    }

    /// A part's text, which is empty for null.
    fn text_of(&self, record: &Value, part: Part) -> Checked<String> {
        let Some(value) = self.value(record, part)? else { return Ok(String::new()) };
        let name = &self.fields.0[&part];
        as_text(&value).ok_or_else(|| format!("its `{name}` is a {}, and not text", value.kind()))
    }

    /// The text of a `text` record.
    pub(crate) fn text(&self, record: &Value) -> Checked<String> {
        self.text_of(record, Part::Text)
    }

    /// The example in a record, or `None` if its completion is empty.
    pub(crate) fn example(&self, record: &Value) -> Checked<Option<Example>> {
        let tools = self.value(record, Part::Tools)?;
        let mut conversation = Conversation::default();
        if self.fields.0.contains_key(&Part::Messages) {
            let messages = self.value(record, Part::Messages)?.unwrap_or("".into());
            conversation = Conversation::parse(&messages, tools)?;
        } else {
            conversation.set_tools(tools)?;
            conversation.messages = self.history(record)?;
            let mut prompt = self.turns(record, Part::Prompt, "user")?;
            let completion = self.turns(record, Part::Completion, "assistant")?;
            if completion.is_empty() {
                return Ok(None);
            }
            prompt.iter_mut().for_each(|message| message.is_learned = false);
            conversation.messages.extend(prompt.into_iter().chain(completion));
        }
        let system = self.text_of(record, Part::System)?;
        let first = conversation.messages.first().filter(|message| message.has_role("system"));
        if !system.is_empty() && first.is_none_or(|it| it.text("content") != Some(system.clone())) {
            conversation.messages.insert(0, Message::new("system", &system));
        }

        let is_bare = conversation.messages.len() == 2 && conversation.tools.is_empty();
        let has_strings = self.fields.0.contains_key(&Part::Prompt)
            && self.listed_messages(record, Part::Prompt)?.is_none()
            && self.listed_messages(record, Part::Completion)?.is_none();
        if is_bare && has_strings && !self.is_alpaca {
            let content = |at: usize| conversation.messages[at].text("content").unwrap_or_default();
            return Ok(Some(Example::Pair(content(0), content(1))));
        }
        Ok(Some(Example::Conversation(conversation)))
    }

    /// The items of a part that is a list of messages. In a table that is a string of JSON.
    fn listed_messages(&self, record: &Value, part: Part) -> Checked<Option<Vec<Value>>> {
        let Some(value) = self.value(record, part)? else { return Ok(None) };
        if value.kind() == ValueKind::Seq {
            return parse_list(&value, "its messages").map(Some);
        }
        let is_message = |item: &Value| get(item, "role").and(get(item, "content")).is_some();
        let json = value.as_str().filter(|text| text.starts_with("[{"));
        let items = json.and_then(|json| serde_json::from_str::<Vec<Value>>(json).ok());
        Ok(items.filter(|items| items.iter().all(is_message)))
    }

    /// The messages of a prompt or a completion. A string is one message with this `role`.
    fn turns(&self, record: &Value, part: Part, role: &str) -> Checked<Vec<Message>> {
        let input = match part {
            Part::Prompt => self.text_of(record, Part::Input)?,
            _ => String::new(),
        };
        if let Some(listed) = self.listed_messages(record, part)? {
            return match input.is_empty() {
                true => parse_messages(&listed),
                false => Err("it has an input, and a list of messages for its prompt".into()),
            };
        }
        let mut text = self.text_of(record, part)?;
        if !text.is_empty() && !input.is_empty() {
            text.push('\n');
        }
        text.push_str(&input);
        let is_missing = part == Part::Completion && text.is_empty();
        Ok(if is_missing { Vec::new() } else { vec![Message::new(role, &text)] })
    }

    fn history(&self, record: &Value) -> Checked<Vec<Message>> {
        let Some(history) = self.value(record, Part::History)? else { return Ok(Vec::new()) };
        let mut messages = Vec::new();
        for pair in parse_list(&history, "the turns of its history")? {
            let items = pair.try_iter().ok().filter(|_| pair.kind() == ValueKind::Seq);
            let texts = Vec::from_iter(items.into_iter().flatten().map(|item| as_text(&item)));
            let [Some(prompt), Some(completion)] = &texts[..] else {
                return Err("each turn of its history must be a list of two strings".into());
            };
            messages.extend([Message::new("user", prompt), Message::new("assistant", completion)]);
        }
        Ok(messages)
    }
}
