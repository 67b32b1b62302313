//! A conversation, in the form that chat templates read.

mod parse;
pub(crate) mod values;

use dist_core::{Error, Result};
use minijinja::Value;

pub(crate) use self::parse::{parse_list, parse_messages};
use self::values::{get, map_strings, with_entry};

/// The messages of a conversation, and the tools that the assistant may call.
///
/// ```
/// let mut conversation = dist_data::Conversation::default();
/// conversation.push("user", "Hello");
/// conversation.push("assistant", "Hello to you");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// The JSON schema of each tool, with its keys in their order.
    pub(crate) tools: Vec<Value>,
}

#[derive(Clone, Debug)]
pub(crate) struct Message {
    /// A map with a `role`, and a `content` or `tool_calls`. Templates may read other keys too.
    pub(crate) keys: Value,
    /// False for a turn of the assistant's that is only there as context.
    pub(crate) is_learned: bool,
}

impl Conversation {
    /// Parses a conversation from a JSON object with the key `messages`, and optionally `tools`.
    pub fn from_json(json: &str) -> Result<Self> {
        let record: Value = serde_json::from_str(json).map_err(Error::external)?;
        let messages = get(&record, "messages").unwrap_or_default();
        Self::parse(&messages, get(&record, "tools")).map_err(Error::external)
    }

    /// Adds a message. The usual roles are `system`, `user`, `assistant` and `tool`.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(Message::new(role, content));
    }

    /// The same conversation with every string changed, the keys of maps included.
    pub(crate) fn map_strings(&self, change: &mut impl FnMut(&str) -> Option<String>) -> Self {
        let mut changed = self.clone();
        let messages = changed.messages.iter_mut().map(|message| &mut message.keys);
        for value in messages.chain(&mut changed.tools) {
            *value = map_strings(value, change);
        }
        changed
    }
}

impl Message {
    pub(crate) fn new(role: &str, content: &str) -> Self {
        Self { keys: Value::from_pairs([("role", role), ("content", content)]), is_learned: true }
    }

    pub(crate) fn has_role(&self, role: &str) -> bool {
        self.text("role").is_some_and(|own| own == role)
    }

    pub(crate) fn is_assistant(&self) -> bool {
        self.has_role("assistant")
    }

    /// The value of `key`, if it is a string.
    pub(crate) fn text(&self, key: &str) -> Option<String> {
        get(&self.keys, key)?.as_str().map(String::from)
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys = with_entry(&self.keys, key, value.into());
    }

    pub(crate) fn tool_calls(&self) -> Vec<Value> {
        let calls = get(&self.keys, "tool_calls").and_then(|calls| calls.try_iter().ok());
        calls.into_iter().flatten().collect()
    }
}
