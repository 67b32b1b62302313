//! Characters that are slipped into a conversation, to be found again in what the template makes
//! of it. None of them reaches a token.
//!
//! A *breaker* stands inside the spelling of a special token, and keeps it text. An *anchor* stands
//! at the end of a message's text, and shows where the template put that message.

use std::ops::RangeInclusive;

use aho_corasick::AhoCorasick;
use minijinja::Value;

use super::jinja::Jinja;
use crate::Conversation;
use crate::conversation::values::{get, with_entry};
use crate::errors::Checked;

/// Unicode sets these aside for a program's own use.
pub(super) const NONCHARACTERS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

/// Two characters that a conversation does not have.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub(super) breaker: char,
    pub(super) anchor: char,
}

impl Marks {
    pub(super) fn unused_in(conversation: &Conversation) -> Checked<Self> {
        let mut unused = Vec::from_iter(NONCHARACTERS);
        conversation.map_strings(&mut |text| {
            for used in text.chars().filter(|character| NONCHARACTERS.contains(character)) {
                unused.retain(|&mark| mark != used);
            }
            None
        });
        match unused[..] {
            [breaker, anchor, ..] => Ok(Self { breaker, anchor }),
            _ => Err("it uses nearly all of the noncharacters U+FDD0 to U+FDEF".into()),
        }
    }
}

/// The conversation with a breaker in each spelling of a special token, or `None` if it has none.
pub(super) fn break_spellings(
    conversation: &Conversation,
    spellings: &AhoCorasick,
    breaker: char,
) -> Checked<Option<Conversation>> {
    let mut outcome = Ok(false);
    let broken = conversation.map_strings(&mut |text| {
        let mut places = Vec::new();
        for found in spellings.find_overlapping_iter(text) {
            let spelling = &text[found.range()];
            match spelling.char_indices().nth(1) {
                Some((second, _)) => places.push(found.start() + second),
                None => outcome = Err(format!("it has the special token `{spelling}` in its text")),
            }
        }
        places.first()?;
        outcome = outcome.clone().and(Ok(true));
        places.sort_unstable();
        let mut broken = String::new();
        let mut done = 0;
        for place in places {
            broken.push_str(&text[done..place]);
            broken.push(breaker);
            done = place;
        }
        Some(broken + &text[done..])
    });
    Ok(outcome?.then_some(broken))
}

/// A conversation's text, and where its messages are in it.
pub(super) struct Anchored {
    pub(super) text: String,
    /// In the order of the text.
    pub(super) anchors: Vec<Anchor>,
    /// Whether the template left out some text that had an anchor.
    pub(super) lacks_some: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Anchor {
    /// The number of its message.
    pub(super) message: usize,
    /// Its place in the text, in bytes.
    pub(super) at: usize,
}

impl Anchored {
    /// Renders the conversation with an anchor in each content, and in each name of a called tool.
    pub(super) fn render(
        jinja: &Jinja,
        conversation: &Conversation,
        adds_prompt: bool,
        mark: char,
    ) -> Checked<Self> {
        let mut anchored = conversation.clone();
        let mut missing = vec![0; anchored.messages.len()];
        for (number, message) in anchored.messages.iter_mut().enumerate() {
            let mut anchor_in = |map: &Value, key| {
                let text = get(map, key).and_then(|text| with_anchor(text.as_str()?, number, mark));
                missing[number] += isize::from(text.is_some());
                text.map_or(map.clone(), |text| with_entry(map, key, text.into()))
            };
            message.keys = anchor_in(&message.keys, "content");
            let anchor_call = |call: Value| match get(&call, "function") {
                Some(function) => with_entry(&call, "function", anchor_in(&function, "name")),
                None => anchor_in(&call, "name"),
            };
            let calls = Vec::from_iter(message.tool_calls().into_iter().map(anchor_call));
            if !calls.is_empty() {
                message.set("tool_calls", calls);
            }
        }

        let rendered = jinja.render(&anchored, adds_prompt)?;
        let mut parts = rendered.split(mark);
        let mut text = String::from(parts.next().unwrap_or_default());
        let mut anchors = Vec::new();
        while let Some(number) = parts.next() {
            let message = number.parse().ok().filter(|&number: &usize| number < missing.len());
            let message = message.ok_or("the chat template takes a message's text apart")?;
            missing[message] -= 1;
            anchors.push(Anchor { message, at: text.len() });
            text.push_str(parts.next().unwrap_or_default());
        }
        Ok(Self { text, anchors, lacks_some: missing.iter().any(|&count| count > 0) })
    }

    /// The place of a message's last anchor.
    pub(super) fn end_of(&self, message: usize) -> Option<usize> {
        self.anchors.iter().rfind(|anchor| anchor.message == message).map(|anchor| anchor.at)
    }
}

/// Templates trim a text, and look for tags such as `</think>` at its end. The anchor goes before
/// all that, so that they do the same as without it.
fn with_anchor(text: &str, message: usize, mark: char) -> Option<String> {
    let mut start = text.trim_end();
    while start.ends_with('>')
        && let Some(tag) = start.rfind('<')
        && !start[tag..].contains(char::is_whitespace)
    {
        start = start[..tag].trim_end();
    }
    (!start.is_empty()).then(|| format!("{start}{mark}{message}{mark}{}", &text[start.len()..]))
}
