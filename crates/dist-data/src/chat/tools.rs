//! Tools, for a template that has no form for them and would silently leave them out.

use minijinja::Value;

use super::jinja::Jinja;
use super::tojson::to_json;
use crate::Conversation;
use crate::conversation::Message;
use crate::conversation::values::get;
use crate::errors::Checked;

/// A made-up conversation in which each part of tool use has a word of its own.
const PROBE: &str = r#"{
    "tools": [{"type": "function", "function": {"name": "look", "description": "ProbeTool",
        "parameters": {"type": "object", "required": ["word"],
            "properties": {"word": {"type": "string", "description": "A word"}}}}}],
    "messages": [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "type": "function",
            "function": {"name": "look", "arguments": {"word": "ProbeCall"}}}]},
        {"role": "tool", "name": "look", "tool_call_id": "call00000", "content": "ProbeResult"},
        {"role": "assistant", "content": "Reply"}]}"#;

pub(super) fn probe() -> Checked<Conversation> {
    Conversation::from_json(PROBE).map_err(|error| error.to_string())
}

/// Which parts of tool use a template writes.
#[derive(Debug)]
pub(super) struct ToolSupport {
    tools: bool,
    calls: bool,
    results: bool,
}

impl ToolSupport {
    pub(super) fn of(jinja: &Jinja) -> Checked<Self> {
        let mut probe = probe()?;
        let text = jinja.render(&probe, false).unwrap_or_default();
        probe.messages.truncate(1);
        Ok(Self {
            tools: jinja.render(&probe, true).is_ok_and(|text| text.contains("ProbeTool")),
            calls: text.contains("ProbeCall"),
            results: text.contains("ProbeResult"),
        })
    }

    /// The conversation with what the template lacks written as JSON, or `None` if that is nothing.
    /// Tools join the system message, calls the assistant's text, and results come from the user.
    pub(super) fn as_text(&self, conversation: &Conversation) -> Checked<Option<Conversation>> {
        let mut changed = conversation.clone();
        let mut is_changed = false;
        for message in &mut changed.messages {
            let calls = message.tool_calls();
            if !self.calls && !calls.is_empty() {
                for call in calls {
                    append_json(message, &get(&call, "function").unwrap_or(call))?;
                }
                message.set("tool_calls", ());
                is_changed = true;
            }
            if !self.results && message.has_role("tool") {
                if message.text("content").is_none() {
                    append_json(message, &get(&message.keys, "content").unwrap_or_default())?;
                }
                message.set("role", "user");
                is_changed = true;
            }
        }
        if !self.tools && !changed.tools.is_empty() {
            if !changed.messages.first().is_some_and(|first| first.has_role("system")) {
                changed.messages.insert(0, Message::new("system", ""));
            }
            append_json(&mut changed.messages[0], &std::mem::take(&mut changed.tools).into())?;
            is_changed = true;
        }
        Ok(is_changed.then_some(changed))
    }
}

/// Adds `value` to a message's text, on a line of its own.
fn append_json(message: &mut Message, value: &Value) -> Checked<()> {
    let json = to_json(value).map_err(|error| error.to_string())?;
    let text = message.text("content").filter(|text| !text.is_empty());
    message.set("content", text.map_or(json.clone(), |text| format!("{text}\n{json}")));
    Ok(())
}
