//! Runs a Jinja template as `transformers` sets Jinja up.

use std::collections::BTreeMap;
use std::fmt::Write;

use chrono::NaiveDate;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::tojson;
use crate::Conversation;
use crate::errors::Checked;

const NAME: &str = "template";
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// A unit is one instruction, or 64 bytes that the template makes. Real ones use a few thousand.
const FUEL: u64 = 4_000_000;
/// How deep macros may call each other, which must fit a thread's stack.
const MAX_RECURSION: usize = 200;
const MAX_GENERATION_TAGS: usize = 128;
/// The variable that holds the character to put around each `{% generation %}` block, if any.
const GENERATION_MARK: &str = "__generation_mark";
/// What `strftime_now` takes for today. The real date would change the tokens from one day to the
/// next, and so between ranks and resumes. This is the one that Llama 3's templates default to.
pub(crate) const TODAY: NaiveDate = NaiveDate::from_ymd_opt(2024, 7, 26).expect("it is a date");

#[derive(Debug)]
pub(super) struct Jinja {
    environment: Environment<'static>,
    /// Whether the template says which of its text is the assistant's, in `{% generation %}` blocks.
    pub(super) has_generation_blocks: bool,
}

impl Jinja {
    /// `tokens` become variables such as `eos_token`.
    pub(super) fn compile(source: &str, tokens: &BTreeMap<String, String>) -> Checked<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err("the chat template is longer than 1 MiB".into());
        }
        let mut environment = environment().map_err(explain)?;
        for (name, text) in tokens {
            environment.add_global(name.clone(), text);
        }
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        // minijinja takes no new tags. Its error says where one is, so that a word in a string or a
        // comment is never mistaken for it. `with` gives the block its own scope.
        for tags in 0..=MAX_GENERATION_TAGS {
            let Err(error) = environment.add_template_owned(NAME, source.clone()) else {
                return Ok(Self { environment, has_generation_blocks: tags > 0 });
            };
            let is_unknown = error.detail().is_some_and(|it| it.starts_with("unknown statement"));
            let place = error.range().filter(|_| is_unknown).unwrap_or_default();
            match source.get(place.clone()) {
                Some("generation") => source.replace_range(place, "with %}{% filter __generation"),
                Some("endgeneration") => source.replace_range(place, "endfilter %}{% endwith"),
                _ => return Err(explain(error)),
            }
        }
        Err("the chat template has more than 64 generation blocks".into())
    }

    /// With `adds_prompt`, the text ends with the header of the assistant's next turn.
    pub(super) fn render(&self, conversation: &Conversation, adds_prompt: bool) -> Checked<String> {
        self.render_marked(conversation, adds_prompt, None)
    }

    /// [`Jinja::render`] with `mark` before and after the text of each `{% generation %}` block.
    pub(super) fn render_marked(
        &self,
        conversation: &Conversation,
        adds_prompt: bool,
        mark: Option<char>,
    ) -> Checked<String> {
        let Conversation { messages, tools } = conversation;
        let variables = Value::from_pairs([
            ("messages", Value::from_iter(messages.iter().map(|message| &message.keys))),
            ("tools", (!tools.is_empty()).then_some(&tools[..]).into()),
            ("documents", ().into()),
            ("add_generation_prompt", adds_prompt.into()),
            (GENERATION_MARK, String::from_iter(mark).into()),
        ]);
        self.environment.get_template(NAME).and_then(|it| it.render(variables)).map_err(explain)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(MAX_RECURSION);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson::filter);
    environment.add_filter("__generation", generation_block);
    environment.add_filter("string", |value: &Value| as_python(value).to_string());
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &as_python(value))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    // To Python, strings and maps are sequences, and None cannot be iterated.
    let is_iterable = |value: &Value| !value.is_none() && value.try_iter().is_ok();
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | String | Map | Undefined)
            || (value.kind() == Iterable && value.len().is_some())
    });
    Ok(environment)
}

fn generation_block(state: &State<'_, '_>, text: &str) -> String {
    let mark = state.lookup(GENERATION_MARK).unwrap_or_default().to_string();
    // A block inside this one adds nothing to it.
    format!("{mark}{}{mark}", text.replace(&mark, ""))
}

/// `value`, or for a float the text that Python prints.
fn as_python(value: &Value) -> Value {
    let is_float = value.is_number() && !value.is_integer();
    let number = f64::try_from(value.clone()).ok().filter(|it| is_float && it.is_finite());
    number.map_or_else(|| value.clone(), |number| tojson::python_float(number).into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", TODAY.and_time(Default::default()).format(format))?;
    Ok(text)
}

fn explain(mut error: Error) -> String {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    if error.kind() == ErrorKind::OutOfFuel {
        error = Error::new(error.kind(), "it takes too many steps, or makes too much text");
    }
    let cause = error.detail().map_or(error.kind().to_string(), String::from);
    format!("the chat template fails{line}: {cause}")
}
