//! Data that has been tokenized, and the samples that it gives.

mod examples;
mod prepare;
mod samples;
mod selection;
mod text;

use std::io;
use std::sync::Arc;

use dist_core::{Error, Result};
use dist_hf::Tokenizer;

use self::examples::Examples;
use self::prepare::{Origin, Preparation};
pub use self::samples::Samples;
pub use self::text::Text;
use crate::chat::TODAY;
use crate::store::{Store, Writer};
use crate::survey::Survey;
use crate::{DataSummary, Source, TemplateChoice};

/// The tokens of some data, which is either text or examples. They stay on disk, so a corpus takes
/// little memory whatever its size. Clones share it.
#[derive(Clone, Debug)]
pub struct Corpus(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    /// What errors call the data.
    name: String,
    store: Store,
    summary: DataSummary,
}

impl Corpus {
    /// Reads and tokenizes all the data, or takes its tokens from the cache if nothing has changed.
    ///
    /// A bad record is an error that names its file and line. Processes that start together
    /// tokenize once: one does it while the others wait.
    pub fn prepare(source: &Source, tokenizer: &Tokenizer) -> Result<Self> {
        Self::prepare_with_progress(source, tokenizer, &mut |_, _| {})
    }

    /// Prepares a corpus as [`Corpus::prepare`] does, and tells `progress` how many bytes are
    /// tokenized and how many there are. `progress` is not called when the tokens are in the cache.
    pub fn prepare_with_progress(
        source: &Source,
        tokenizer: &Tokenizer,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let survey = Survey::of(source)?;
        let total = survey.summary.bytes as u64;
        let preparation = Preparation { source, tokenizer, survey: &survey };
        let (store, origin) = preparation.store(&mut |done| progress(done.min(total), total))?;

        let mut summary = survey.summary.clone();
        let has_records = survey.inputs.iter().any(|input| input.layout.is_some());
        summary.records = has_records.then_some(store.footer.records);
        store.footer.remarks.report(&mut summary, |place| survey.describe(place));
        add_notes(&mut summary, source, tokenizer, survey.has_examples);
        match origin {
            Origin::Cache => summary.from_cache = true,
            Origin::Files => {}
            Origin::FilesUncached(reason) => summary.notes.push(format!(
                "the tokens are not kept for the next run, since {reason}; DISTKIT_CACHE can name a \
                 folder for them"
            )),
        }
        if survey.has_examples && store.footer.examples == 0 {
            let dropped = summary.dropped.iter().map(|dropped| format!("; dropped {dropped}"));
            let reason = format!("it has no example to train on{}", String::from_iter(dropped));
            return Err(Error::invalid(source.name(), reason));
        }
        Self::new(source, store, summary)
    }

    /// Creates a text corpus from `tokens` that the caller has made with `tokenizer`. Of `source`,
    /// only the paths and the vocabulary are used, and `summary` is given the number of tokens. It
    /// fails if there are none, or if one is outside that vocabulary.
    pub fn from_tokens(
        source: &Source,
        tokenizer: &Tokenizer,
        tokens: &[u32],
        summary: DataSummary,
    ) -> Result<Self> {
        let has_byte_tokens = !tokenizer.is_learned();
        let write = || {
            let mut writer =
                Writer::new(tempfile::tempfile()?, tempfile::tempfile()?, "", has_byte_tokens);
            for part in tokens.chunks(1 << 16) {
                if has_byte_tokens {
                    let bytes: Result<Vec<u8>, _> = part.iter().map(|&it| it.try_into()).collect();
                    writer.add_bytes(&bytes.map_err(io::Error::other)?)?;
                } else {
                    writer.add_tokens(part)?;
                }
            }
            writer.finish()
        };
        let store = write().map_err(|error| Error::invalid("storing the tokens", error))?;
        Self::new(source, store, summary)
    }

    fn new(source: &Source, store: Store, mut summary: DataSummary) -> Result<Self> {
        let token = store.footer.largest_token;
        if let Some(vocabulary) = source.vocabulary.filter(|&size| token as usize >= size) {
            let reason = format_args!("it gave token {token}, and vocab_size is {vocabulary}");
            return Err(Error::invalid("the tokenizer does not fit the model", reason));
        }
        summary.tokens = Some(store.footer.tokens);
        let corpus = Self(Arc::new(Parts { name: source.name(), store, summary }));
        match corpus.0.store.footer.tokens {
            0 => Err(corpus.too_little("the text is empty")),
            _ => Ok(corpus),
        }
    }

    /// Returns a summary of the data that was read, and of what was left out.
    pub fn summary(&self) -> &DataSummary {
        &self.0.summary
    }

    /// Returns a text with the size and a hash of the tokens, and for examples of their loss masks
    /// too. Data with the same fingerprint gives the same samples.
    pub fn fingerprint(&self) -> &str {
        &self.0.store.fingerprint
    }

    /// Returns the whole stream of tokens, or `None` if the corpus has examples and not text.
    pub fn text(&self) -> Option<Text> {
        let footer = &self.0.store.footer;
        (footer.examples == 0).then(|| Text::new(self.clone(), 0..footer.tokens))
    }

    /// Returns all of the corpus once, in samples of which a model reads at most `context` tokens:
    /// each example, or the [windows of the text that do not overlap](Text::windows).
    ///
    /// An example that is too long loses its end, and is dropped if that leaves no token with a
    /// loss. [`Samples::counts`] has both. With `usize::MAX` nothing is cut.
    pub fn samples(&self, context: usize) -> Result<Samples> {
        match self.text() {
            Some(text) => text.windows(context),
            None => Examples::select(self, context, |_| true),
        }
    }

    /// An error about too little data, which says what was left out.
    fn too_little(&self, reason: &str) -> Error {
        Error::invalid(&self.0.name, reason.to_string() + &self.0.summary.omissions())
    }

    fn read_error(&self) -> impl Fn(io::Error) -> Error {
        |error| Error::invalid(format_args!("reading the tokens of {}", self.0.name), error)
    }
}

/// Says which options do not apply to this data, and what the model lacks for it.
fn add_notes(
    summary: &mut DataSummary,
    source: &Source,
    tokenizer: &Tokenizer,
    has_examples: bool,
) {
    let template = source.template.source(tokenizer, false).filter(|_| has_examples);
    let has_several = summary.files > 1 || summary.records.is_some();
    let notes = &mut summary.notes;
    if tokenizer.is_learned()
        && tokenizer.end_of_text().is_none()
        && has_several
        && template.is_none()
    {
        let what = if summary.records.is_some() { "record" } else { "file" };
        notes.push(format!(
            "the model has no end-of-text token, so nothing marks where a {what} ends"
        ));
    }
    if source.fields.is_some() && summary.records.is_none() {
        notes.push("the fields that were named are not used, since the data is plain text".into());
    }
    if matches!(source.template, TemplateChoice::Jinja(_)) && !has_examples {
        notes.push("the chat template is not used, since the data is text".into());
    }
    if has_examples && template.is_none() && source.template == TemplateChoice::Model {
        notes.push(
            "the model has no chat template, so each completion directly follows its prompt".into(),
        );
    }
    if template.is_some_and(|template| template.contains("strftime_now")) {
        notes.push(format!(
            "the chat template is told that today is {TODAY}, so that the tokens never change"
        ));
    }
}
