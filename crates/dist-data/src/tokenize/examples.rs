//! From a record to its example's tokens.

use dist_core::Result;
use dist_hf::Tokenizer;
use minijinja::Value;

use crate::chat::NO_TEMPLATE;
use crate::conversation::Message;
use crate::errors::Checked;
use crate::records::{Example, Shape};
use crate::remarks::Remark;
use crate::{Chat, Conversation, Sample, TemplateChoice};

pub(crate) struct ExampleEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// `None` if there is no chat template.
    chat: Option<Chat>,
    /// What the tokenizer puts before a text.
    before: Vec<u32>,
}

impl<'a> ExampleEncoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, choice: &TemplateChoice) -> Result<Self> {
        let chat = choice.source(tokenizer, false).map(|_| Chat::new(tokenizer, choice));
        let (before, _) = tokenizer.tokens_around_a_text()?;
        Ok(Self { tokenizer, chat: chat.transpose()?, before })
    }

    /// The record's sample, or `None` once `remarks` says why it is dropped.
    pub(crate) fn encode(
        &self,
        shape: &Shape,
        record: &Value,
        remarks: &mut Vec<Remark>,
    ) -> Checked<Option<Sample>> {
        let Some(example) = shape.example(record)? else {
            remarks.push(Remark::NoCompletion);
            return Ok(None);
        };
        let is_blank = |message: &Message| message.text("content").is_some_and(|it| it.is_empty());
        let lacks_prompt = match &example {
            Example::Pair(prompt, _) => prompt.is_empty(),
            Example::Conversation(it) => {
                it.messages.iter().any(|it| it.has_role("user") && is_blank(it))
            }
        };
        remarks.extend(lacks_prompt.then_some(Remark::NoPrompt));
        let mut sample = match (example, &self.chat) {
            (Example::Pair(prompt, completion), None) => self.join(&prompt, &completion)?,
            (Example::Pair(prompt, completion), Some(chat)) => {
                let mut conversation = Conversation::default();
                conversation.push("user", &prompt);
                conversation.push("assistant", &completion);
                chat.encode_and_remark(&conversation, remarks)?
            }
            (Example::Conversation(_), None) => return Err(NO_TEMPLATE.into()),
            (Example::Conversation(conversation), Some(chat)) => {
                match conversation.messages.iter().any(|it| it.is_assistant() && it.is_learned) {
                    true => chat.encode_and_remark(&conversation, remarks)?,
                    false => Sample::default(),
                }
            }
        };
        sample.trim();
        if sample.tokens.is_empty() {
            *remarks = vec![Remark::NoLoss];
            return Ok(None);
        }
        Ok(Some(sample))
    }

    /// With no template, the user formats the text, so its special tokens are taken as such.
    fn join(&self, prompt: &str, completion: &str) -> Checked<Sample> {
        let text = [prompt, completion].concat();
        let learned = prompt.len()..text.len();
        let mut sample = Sample::of_text(self.tokenizer, &text, None, &[learned])?;
        if !sample.tokens.starts_with(&self.before) {
            sample.tokens.splice(..0, self.before.iter().copied());
            sample.has_loss.splice(..0, self.before.iter().map(|_| false));
        }
        let end = match self.tokenizer.is_learned() {
            true => self.tokenizer.end_of_text(),
            false => Some(b'\n'.into()),
        };
        if let Some(end) = end.filter(|end| sample.tokens.last() != Some(end)) {
            sample.tokens.push(end);
            sample.has_loss.push(true);
        }
        Ok(sample.without_first_loss())
    }
}
