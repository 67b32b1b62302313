//! Finds the assistant's turns in the text of a template that does not mark them.
//!
//! A turn starts after its header, and ends with the first end token after its message's anchors.
//! Both are learned once, from a made-up conversation. Everything is then looked for in the text of
//! the whole conversation, because many templates write a turn differently once it is not the last.

use std::ops::Range;

use aho_corasick::AhoCorasick;

use super::jinja::Jinja;
use super::marks::{Anchored, NONCHARACTERS};
use crate::Conversation;
use crate::errors::Checked;

const NO_END: &str =
    "the chat template ends the assistant's turn with no special token of this model";

/// How a template opens and closes the assistant's turns.
#[derive(Debug)]
pub(super) struct TurnStyle {
    /// What the template adds to ask for a turn, such as `<|im_start|>assistant\n<think>\n`.
    prompt: String,
    /// The start of `prompt` that earlier turns have too. It is empty for a template such as
    /// Mistral's, in which the assistant simply goes on after `[/INST]`.
    header: String,
    /// The spellings of the special tokens that end a turn.
    pub(super) ends: Vec<String>,
    /// The spelling of the `eos_token`, which belongs to a turn if it comes right after its end.
    end_of_text: String,
}

fn common_start<'a>(text: &'a str, other: &str) -> &'a str {
    let same = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    &text[..text.floor_char_boundary(same)]
}

impl TurnStyle {
    /// `probe` is a conversation of a user's turn, the assistant's, and then both again.
    pub(super) fn learn(
        jinja: &Jinja,
        probe: &Conversation,
        spellings: &AhoCorasick,
        end_of_text: &str,
    ) -> Checked<Self> {
        let render = |messages: usize, adds_prompt| {
            let mut start = probe.clone();
            start.messages.truncate(messages);
            Anchored::render(jinja, &start, adds_prompt, *NONCHARACTERS.start())
        };
        let after = |rendered: &Anchored, message| -> Checked<String> {
            let at = rendered.end_of(message).ok_or("the chat template leaves out messages")?;
            Ok(rendered.text[at..].into())
        };
        let whole = render(4, false)?;
        let asked = after(&render(1, true)?, 0)?;
        let closing = common_start(&asked, &after(&render(1, false)?, 0)?).len();
        let prompt = &asked[closing..];
        let shared = common_start(&asked, &after(&whole, 0)?).get(closing..).unwrap_or_default();
        let header = match shared == prompt {
            true => shared,
            // What they share may stop in the middle of a tag.
            false => shared.rfind(['\n', '>']).map_or("", |last| &shared[..=last]),
        };

        let first_special = |message| -> Checked<Option<String>> {
            let text = after(&whole, message)?;
            Ok(spellings.find(&text).map(|found| text[found.range()].into()))
        };
        let mut ends = vec![first_special(3)?.ok_or(NO_END)?];
        // A turn that is not the last may end as the user's do. Any other token is the next header.
        let earlier = first_special(1)?.filter(|token| !ends.contains(token));
        if earlier == first_special(0)? {
            ends.extend(earlier);
        }
        Ok(Self {
            prompt: prompt.into(),
            header: header.into(),
            ends,
            end_of_text: end_of_text.into(),
        })
    }

    /// The bytes of `whole`, the text of `conversation`, that each of the assistant's turns has.
    pub(super) fn find_turns(
        &self,
        jinja: &Jinja,
        conversation: &Conversation,
        whole: &Anchored,
        mark: char,
    ) -> Checked<Vec<Range<usize>>> {
        let mut turns: Vec<Range<usize>> = Vec::new();
        // Where the nearest message before this one ends.
        let mut previous = 0;
        for (number, message) in conversation.messages.iter().enumerate() {
            let done = turns.last().map_or(0, |turn| turn.end);
            if !message.is_assistant() {
                previous = whole.end_of(number).unwrap_or(previous);
                continue;
            }
            let from = previous.max(done);
            let start = match self.header.is_empty() {
                true => start_after_prompt(jinja, conversation, number, whole, mark)?,
                false => self.start_after_header(&whole.text, from),
            };
            let turn = start.filter(|&start| start >= from).and_then(|start| {
                let last = whole.end_of(number).unwrap_or(start).max(start);
                Some(start..self.end_after(&whole.text, last)?)
            });
            // The turn must hold all of this message, and nothing of another may come in between.
            let is_sound = |turn: &Range<usize>| {
                whole.anchors.iter().all(|anchor| match anchor.message == number {
                    true => turn.start < anchor.at && anchor.at < turn.end,
                    false => anchor.at <= from || anchor.at >= turn.end,
                })
            };
            let unclear =
                || format!("it is unclear where the chat template puts message {}", number + 1);
            turns.push(turn.filter(is_sound).ok_or_else(unclear)?);
            previous = 0;
        }
        Ok(turns)
    }

    fn start_after_header(&self, text: &str, from: usize) -> Option<usize> {
        let at = from + text[from..].find(&self.header)?;
        let opening =
            if text[at..].starts_with(&self.prompt) { &self.prompt } else { &self.header };
        Some(at + opening.len())
    }

    fn end_after(&self, text: &str, from: usize) -> Option<usize> {
        let ends = self.ends.iter().filter_map(|end| Some(text[from..].find(end)? + end.len()));
        let end = from + ends.min()?;
        let has_more = text[end..].starts_with(&self.end_of_text);
        Some(if has_more { end + self.end_of_text.len() } else { end })
    }
}

/// With no header to look for, a turn starts where the prompt that asks for it would end.
fn start_after_prompt(
    jinja: &Jinja,
    conversation: &Conversation,
    message: usize,
    whole: &Anchored,
    mark: char,
) -> Checked<Option<usize>> {
    let mut earlier = conversation.clone();
    earlier.messages.truncate(message);
    let prompt = Anchored::render(jinja, &earlier, true, mark)?;
    if whole.text.starts_with(&prompt.text) {
        return Ok(Some(prompt.text.len()));
    }
    Ok(prompt.anchors.last().and_then(|last| {
        let closing = &prompt.text[last.at..];
        let at = whole.end_of(last.message)?;
        whole.text[at..].starts_with(closing).then_some(at + closing.len())
    }))
}
