//! Conversations to tokens, through a chat template.

mod jinja;
mod marks;
mod template;
mod tojson;
mod tools;
mod turns;

use std::path::Path;

use aho_corasick::AhoCorasick;
use dist_core::{Error, Result};
use dist_hf::Tokenizer;

pub(crate) use self::jinja::TODAY;
use self::marks::{Marks, break_spellings};
use self::template::Template;
use crate::errors::{Checked, one_line};
use crate::remarks::Remark;
use crate::{Conversation, Sample};

pub(crate) const NO_TEMPLATE: &str =
    "a conversation needs a chat template, and there is none; give one with --chat-template FILE";

/// Which chat template to use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TemplateChoice {
    /// Uses the model's own chat template, if it has one. This is the default.
    #[default]
    Model,
    /// Uses no chat template, so that a prompt and its completion are simply joined.
    None,
    /// Uses the chat template with this Jinja source.
    Jinja(String),
}

impl TemplateChoice {
    /// Reads the value of `--chat-template`: the word `none`, or a file of Jinja.
    pub fn from_option(value: &Path) -> Result<Self> {
        if value == Path::new("none") {
            return Ok(Self::None);
        }
        let name =
            value.to_str().ok_or(Error::invalid(value.display(), "the name is not UTF-8"))?;
        let source = dist_hf::files::read_text(Path::new(""), name)?;
        source.map(Self::Jinja).ok_or_else(|| Error::invalid(name, "no such file"))
    }

    /// Returns the Jinja source of the chosen template for conversations with or without tools, or
    /// `None` if there is no template.
    pub fn source<'a>(&'a self, tokenizer: &'a Tokenizer, has_tools: bool) -> Option<&'a str> {
        match self {
            Self::Model => tokenizer.chat_template(has_tools),
            Self::None => None,
            Self::Jinja(source) => Some(source),
        }
    }
}

/// A tokenizer and a chat template, which together turn conversations into tokens.
///
/// The ids are those of `transformers`' `apply_chat_template`, with two exceptions. The spelling of
/// a special token inside a message stays text. And where the template has no form for tools, and
/// would leave them out, they are written as JSON.
///
/// ```
/// use dist_data::{Chat, Conversation, TemplateChoice};
///
/// let template = "{% for message in messages %}{{ message.role }}: \
///     {% if message.role == 'user' %}{{ message.content }} \
///     {% else %}{% generation %}{{ message.content }}.{% endgeneration %}{% endif %}{% endfor %}";
/// let tokenizer = dist_hf::Tokenizer::bytes();
/// let chat = Chat::new(&tokenizer, &TemplateChoice::Jinja(template.into()))?;
///
/// let mut conversation = Conversation::default();
/// conversation.push("user", "Ready?");
/// conversation.push("assistant", "Yes");
/// let spans = chat.encode(&conversation)?.spans(&tokenizer)?;
/// assert_eq!((spans[0].text.as_str(), spans[0].has_loss), ("user: Ready? assistant: ", false));
/// assert_eq!((spans[1].text.as_str(), spans[1].has_loss), ("Yes.", true));
/// # Ok::<(), dist_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat {
    tokenizer: Tokenizer,
    /// Finds the spelling of any special token.
    spellings: AhoCorasick,
    template: Template,
    /// The template for conversations with tools, if the model has a separate one.
    tool_template: Option<Checked<Template>>,
}

/// A conversation as it goes into its template, and the text that comes out.
struct Rendered<'a> {
    template: &'a Template,
    conversation: Conversation,
    text: String,
    marks: Marks,
    has_tools_as_text: bool,
}

fn to_error(reason: String) -> Error {
    Error::external(one_line(reason))
}

impl Chat {
    /// Compiles the chat template that `choice` selects for `tokenizer`. It fails if there is none,
    /// or if it does not compile.
    pub fn new(tokenizer: &Tokenizer, choice: &TemplateChoice) -> Result<Self> {
        let source = choice.source(tokenizer, false).ok_or_else(|| Error::external(NO_TEMPLATE))?;
        let spellings = AhoCorasick::new(tokenizer.special_tokens().values());
        let spellings = spellings.map_err(Error::external)?;
        let compile = |source, for_tools| Template::new(source, tokenizer, &spellings, for_tools);
        let template = compile(source, false).map_err(to_error)?;
        let tool_source = choice.source(tokenizer, true).filter(|other| *other != source);
        let tool_template = tool_source.map(|source| compile(source, true));
        Ok(Self { tokenizer: tokenizer.clone(), spellings, template, tool_template })
    }

    /// Returns the text that the template makes of a conversation, like `transformers`'
    /// `apply_chat_template(tokenize=False)`. With `add_generation_prompt`, it ends with the header
    /// of the assistant's next turn.
    pub fn render(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let template = self.template_for(conversation).map_err(to_error)?;
        template.jinja.render(conversation, add_generation_prompt).map_err(to_error)
    }

    /// Tokenizes a conversation for training, with a loss on the assistant's turns and their end
    /// tokens.
    ///
    /// It fails if it cannot tell for certain which tokens those are.
    pub fn encode(&self, conversation: &Conversation) -> Result<Sample> {
        self.encode_and_remark(conversation, &mut Vec::new()).map_err(to_error)
    }

    /// Tokenizes a conversation followed by the header of the assistant's next turn, as a prompt
    /// for generation.
    pub fn encode_prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let Rendered { text, marks, .. } = self.prepare(conversation, true).map_err(to_error)?;
        Ok(self.tokenizer.encode_with_offsets(&text, Some(marks.breaker))?.tokens)
    }

    /// Returns the tokens that end the assistant's turn: the template's own, and the end-of-text
    /// token.
    pub fn end_of_turn(&self) -> Vec<u32> {
        let ends = self.template.style.as_ref().map_or(&[][..], |style| &style.ends);
        let mut special = self.tokenizer.special_tokens();
        special.retain(|_, spelling| ends.contains(spelling));
        let end_of_text = self.tokenizer.end_of_text().filter(|it| !special.contains_key(it));
        special.into_keys().chain(end_of_text).collect()
    }

    pub(crate) fn encode_and_remark(
        &self,
        conversation: &Conversation,
        remarks: &mut Vec<Remark>,
    ) -> Checked<Sample> {
        let Rendered { template, conversation, text, marks, has_tools_as_text } =
            self.prepare(conversation, false)?;
        let learned = template.learned(&conversation, &text, marks.anchor)?;
        remarks.extend(has_tools_as_text.then_some(Remark::ToolsAsText));
        remarks.extend(learned.lacks_some.then_some(Remark::MessageLeftOut));
        let sample = Sample::of_text(&self.tokenizer, &text, Some(marks.breaker), &learned.ranges)?;
        Ok(sample.without_first_loss())
    }

    fn template_for(&self, conversation: &Conversation) -> Checked<&Template> {
        match &self.tool_template {
            Some(template) if !conversation.tools.is_empty() => Ok(template.as_ref()?),
            _ => Ok(&self.template),
        }
    }

    fn prepare(&self, given: &Conversation, adds_prompt: bool) -> Checked<Rendered<'_>> {
        let template = self.template_for(given)?;
        let with_text = template.tool_support.as_text(given)?;
        let has_tools_as_text = with_text.is_some();
        let mut conversation = with_text.unwrap_or_else(|| given.clone());
        let marks = Marks::unused_in(&conversation)?;
        let mut text = template.jinja.render(&conversation, adds_prompt)?;
        if let Some(broken) = break_spellings(&conversation, &self.spellings, marks.breaker)? {
            let with_breakers = template.jinja.render(&broken, adds_prompt)?;
            if with_breakers.replace(marks.breaker, "") != text {
                let reason =
                    "it spells a special token, and the chat template acts on that spelling";
                return Err(reason.into());
            }
            conversation = broken;
            text = with_breakers;
        }
        Ok(Rendered { template, conversation, text, marks, has_tools_as_text })
    }
}
