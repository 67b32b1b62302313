//! Reading messages in OpenAI's form (`role`, `content`) and in ShareGPT's (`from`, `value`).

use minijinja::Value;
use minijinja::value::ValueKind;

use super::values::{as_text, entries, get};
use super::{Conversation, Message};
use crate::errors::Checked;

/// Each role that templates know, and then its other names.
const ROLES: [&[&str]; 6] = [
    &["system"],
    &["user", "human"],
    &["assistant", "gpt", "chatgpt", "model", "bot", "function_call"],
    &["tool", "observation", "function"],
    &["developer"],
    &["ipython"],
];
/// The names of an assistant's reasoning. `transformers` copies it to the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

impl Conversation {
    pub(crate) fn parse(messages: &Value, tools: Option<Value>) -> Checked<Self> {
        let listed = parse_list(messages, "its messages")?;
        let mut conversation = Self { messages: parse_messages(&listed)?, tools: Vec::new() };
        conversation.set_tools(tools)?;
        // ShareGPT lists bare functions, and templates expect each inside a tool.
        if listed.first().is_some_and(|message| get(message, "from").is_some()) {
            for tool in conversation.tools.iter_mut().filter(|it| get(it, "function").is_none()) {
                *tool =
                    Value::from_pairs([("type", "function".into()), ("function", tool.clone())]);
            }
        }
        Ok(conversation)
    }

    pub(crate) fn set_tools(&mut self, tools: Option<Value>) -> Checked<()> {
        self.tools = tools.map_or(Ok(Vec::new()), |tools| parse_list(&tools, "its tools"))?;
        match self.tools.iter().all(|tool| tool.kind() == ValueKind::Map) {
            true => Ok(()),
            false => Err("each of its tools must be an object".into()),
        }
    }
}

/// The items of a list. A table holds the list, or each item, as a string of JSON.
pub(crate) fn parse_list(value: &Value, what: &str) -> Checked<Vec<Value>> {
    let unquote = |value: Value| match value.as_str() {
        Some(text) if text.trim().is_empty() => Ok(Value::from(Vec::<Value>::new())),
        Some(text) => serde_json::from_str(text)
            .map_err(|error| format!("{what} are a string that is not JSON: {error}")),
        None => Ok(value),
    };
    let list = unquote(value.clone())?;
    match list.kind() {
        ValueKind::Seq => list.try_iter().into_iter().flatten().map(unquote).collect(),
        other => Err(format!("{what} must be a list, not a value of the kind {other}")),
    }
}

pub(crate) fn parse_messages(listed: &[Value]) -> Checked<Vec<Message>> {
    let mut calls = CallIds::default();
    let parse = |(index, message)| {
        let in_message = |reason| format!("message {}: {reason}", index + 1);
        parse_message(message, &mut calls).map_err(in_message)
    };
    listed.iter().enumerate().map(parse).collect()
}

/// ShareGPT gives its calls no ids, and some templates need them: Mistral's, of nine characters.
#[derive(Default)]
struct CallIds {
    made: usize,
    /// The first call that has had no result.
    unanswered: usize,
}

fn call_id(number: usize) -> Value {
    format!("call{number:05}").into()
}

fn parse_message(given: &Value, calls: &mut CallIds) -> Checked<Message> {
    let name = get(given, "role").or_else(|| get(given, "from"));
    let name = name.ok_or("it has no `role` or `from`")?.to_string().trim().to_lowercase();
    let Some(&&[role, ..]) = ROLES.iter().find(|names| names.contains(&name.as_str())) else {
        return Err(format!("its role `{name}` is not system, user, assistant or tool"));
    };
    // OpenAI's files mark a turn that is not to be learned with a weight of 0.
    let is_learned = get(given, "weight").is_none_or(|weight| weight.is_true());
    let kept = entries(given).filter(|(_, value)| !value.is_none());
    let mut message = Message { keys: Value::from_pairs(kept), is_learned };
    message.set("role", role);
    if let Some(reasoning) = REASONING.iter().find_map(|key| get(given, key)) {
        message.set(REASONING[0], reasoning.clone());
        message.set(REASONING[1], get(given, REASONING[1]).unwrap_or(reasoning));
    }
    if let Some(listed) = get(given, "tool_calls") {
        // Some templates only ask whether the key is there, so an empty list must go.
        let listed = parse_list(&listed, "its tool calls")?;
        message.set("tool_calls", (!listed.is_empty()).then_some(listed));
    }
    if get(given, "function_call").is_some() {
        return Err("it has a `function_call`, which templates ignore; use `tool_calls`".into());
    }

    match get(given, "content").or_else(|| get(given, "value")) {
        Some(content) if name == "function_call" => {
            message.set("content", "");
            message.set("tool_calls", parse_calls(&content, calls)?);
        }
        Some(content) => message.set("content", parse_content(content, role)?),
        None if message.tool_calls().is_empty() => {
            return Err("it has no `content` or `value`".into());
        }
        None => {}
    }
    if name == "observation" {
        message.set("tool_call_id", call_id(calls.unanswered));
        calls.unanswered += 1;
    }
    Ok(message)
}

/// A content may be a list of parts. A text model's template reads one string, so they are joined.
fn parse_content(content: Value, role: &str) -> Checked<Value> {
    let text_of = |part: Value| {
        let is_text = get(&part, "type").is_some_and(|kind| kind.to_string().ends_with("text"));
        as_text(&get(&part, "text").filter(|_| is_text)?)
    };
    let text = match content.kind() {
        ValueKind::Seq if content.is_true() => {
            content.try_iter().into_iter().flatten().map(text_of).collect()
        }
        _ => as_text(&content),
    };
    match text {
        Some(text) => Ok(text.into()),
        None if matches!(role, "tool" | "ipython") => Ok(content),
        None => Err("its content is not text; images and other parts cannot be trained on".into()),
    }
}

/// A ShareGPT `function_call` holds one call, or a list of them, as JSON.
fn parse_calls(content: &Value, calls: &mut CallIds) -> Checked<Vec<Value>> {
    let not_json = |error| format!("its function call is not JSON: {error}");
    let parsed = content.as_str().map_or(Ok(content.clone()), serde_json::from_str);
    let parsed = parsed.map_err(not_json)?;
    let functions = match parsed.kind() {
        ValueKind::Seq => parse_list(&parsed, "its function calls")?,
        _ => vec![parsed],
    };
    calls.unanswered = calls.made;
    let wrap = |function: Value| {
        get(&function, "name").ok_or("its function call has no `name`")?;
        let id = call_id(calls.made);
        calls.made += 1;
        Ok(Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)]))
    };
    functions.into_iter().map(wrap).collect()
}
