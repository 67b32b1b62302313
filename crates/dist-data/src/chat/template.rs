//! One chat template, and which bytes of its text have a loss.

use std::ops::Range;

use aho_corasick::AhoCorasick;
use dist_hf::Tokenizer;

use super::jinja::Jinja;
use super::marks::{Anchored, NONCHARACTERS};
use super::tools::{self, ToolSupport};
use super::turns::TurnStyle;
use crate::Conversation;
use crate::errors::Checked;

const ADVICE: &str = "give --chat-template one that puts the assistant's text and its end in \
                      {% generation %} … {% endgeneration %}";

#[derive(Debug)]
pub(super) struct Template {
    pub(super) jinja: Jinja,
    pub(super) tool_support: ToolSupport,
    /// A template whose turns cannot be found can still make prompts.
    pub(super) style: Checked<TurnStyle>,
    /// Whether a turn that calls a tool ends as the assistant's other turns do.
    calls_end_alike: bool,
}

/// The bytes of a conversation's text that have a loss.
pub(super) struct Learned {
    pub(super) ranges: Vec<Range<usize>>,
    /// Whether the template left out the text of some message.
    pub(super) lacks_some: bool,
}

impl Template {
    /// A template that is only `for_tools` may fail without any.
    pub(super) fn new(
        source: &str,
        tokenizer: &Tokenizer,
        spellings: &AhoCorasick,
        for_tools: bool,
    ) -> Checked<Self> {
        let jinja = Jinja::compile(source, tokenizer.named_tokens())?;
        let with_tools = tools::probe()?;
        let mut probe = Conversation::default();
        for (role, text) in [("user", "Question"), ("assistant", "Reply")].repeat(2) {
            probe.push(role, text);
        }
        if for_tools {
            probe.tools = with_tools.tools.clone();
        }
        let end_of_text = tokenizer.named_tokens().get("eos_token").map_or("", String::as_str);
        let style = TurnStyle::learn(&jinja, &probe, spellings, end_of_text);

        let mark = *NONCHARACTERS.start();
        let calls_end_alike = style.as_ref().is_ok_and(|style| {
            Anchored::render(&jinja, &with_tools, false, mark)
                .and_then(|whole| style.find_turns(&jinja, &with_tools, &whole, mark))
                .is_ok()
        });
        Ok(Self { tool_support: ToolSupport::of(&jinja)?, jinja, style, calls_end_alike })
    }

    /// `text` is what the template makes of `conversation`, and has no `mark` in it.
    pub(super) fn learned(
        &self,
        conversation: &Conversation,
        text: &str,
        mark: char,
    ) -> Checked<Learned> {
        let anchored = Anchored::render(&self.jinja, conversation, false, mark);
        let anchored = anchored.ok().filter(|anchored| anchored.text == text);
        // The templates of models for images look only at lists of parts, and skip a string.
        if anchored.as_ref().is_some_and(|it| it.lacks_some && it.anchors.is_empty()) {
            return Err("the chat template leaves out messages".into());
        }
        let mut ranges = match self.jinja.has_generation_blocks {
            true => self.generation_blocks(conversation, text, mark)?,
            false => self
                .turns(conversation, anchored.as_ref(), mark)
                .map_err(|reason| format!("{reason}; {ADVICE}"))?,
        };
        let turns = Vec::from_iter(conversation.messages.iter().filter(|it| it.is_assistant()));
        if turns.iter().any(|turn| !turn.is_learned) {
            if ranges.len() != turns.len() {
                return Err(
                    "only some of the assistant's turns have a loss, and the chat template \
                            does not have one generation block for each turn"
                        .into(),
                );
            }
            let kept = ranges.into_iter().zip(turns).filter(|(_, turn)| turn.is_learned);
            ranges = kept.map(|(range, _)| range).collect();
        }
        Ok(Learned { ranges, lacks_some: anchored.is_some_and(|anchored| anchored.lacks_some) })
    }

    fn turns(
        &self,
        conversation: &Conversation,
        anchored: Option<&Anchored>,
        mark: char,
    ) -> Checked<Vec<Range<usize>>> {
        let style = self.style.as_ref()?;
        let has_calls = conversation.messages.iter().any(|it| !it.tool_calls().is_empty());
        if has_calls && !self.calls_end_alike {
            return Err("it is unclear where the chat template ends a call of a tool".into());
        }
        let anchored = anchored.ok_or("the chat template rewrites the text of its messages")?;
        style.find_turns(&self.jinja, conversation, anchored, mark)
    }

    fn generation_blocks(
        &self,
        conversation: &Conversation,
        text: &str,
        mark: char,
    ) -> Checked<Vec<Range<usize>>> {
        let marked = self.jinja.render_marked(conversation, false, Some(mark))?;
        let places = marked.match_indices(mark).enumerate();
        let places = Vec::from_iter(places.map(|(count, (at, _))| at - count * mark.len_utf8()));
        match places.as_chunks() {
            (blocks, []) if marked.replace(mark, "") == text => {
                Ok(blocks.iter().map(|&[start, end]| start..end).collect())
            }
            _ => Err("the chat template changes the text of its generation blocks".into()),
        }
    }
}
