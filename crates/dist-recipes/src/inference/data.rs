//! Data as a model would get it, outside a run.

use std::path::{Path, PathBuf};

use dist_core::Result;
use dist_core::paths::require_local;
use dist_data::{Corpus, DataSummary, Fields, Source, Span, TemplateChoice};
use dist_hf::{Description, Model};
use dist_nn::Gpt;
use serde::Serialize;

use crate::config::require_context;
use crate::language::defaults;
use crate::paths::fetch_description;

/// Where some data is and how to read it, as the fields of these names in a
/// [`Config`](crate::Config).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DataOptions {
    /// The files and folders to read, in this order.
    pub data: Vec<PathBuf>,
    /// Which fields of the data's records to read. By default the usual names are looked for.
    pub fields: Option<Fields>,
    /// A Jinja file that replaces the model's chat template, or `none` to use no template. By
    /// default the model's own is used.
    pub chat_template: Option<PathBuf>,
    /// The most tokens of a sample that the model reads. The default depends on the model and the
    /// data, and more than the model has positions for is an error.
    pub context: Option<usize>,
}

impl DataOptions {
    /// `progress` is told how many bytes are tokenized, and how many there are.
    pub(super) fn prepare(
        &self,
        model: &Description,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Corpus> {
        self.chat_template.iter().try_for_each(|path| require_local("chat-template", path))?;
        self.context.map_or(Ok(()), |context| require_context(context, model.network()))?;
        let template = self.chat_template.as_deref().map(TemplateChoice::from_option);
        let mut source = Source::new(&self.data);
        source.fields = self.fields.clone();
        source.template = template.transpose()?.unwrap_or_default();
        source.vocabulary = Some(model.network().vocabulary());
        Corpus::prepare_with_progress(&source, model.tokenizer(), progress)
    }
}

/// What a run would train on. It serialises as the object that `distkit data --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Preview {
    /// The counts and the lengths of all the data's samples, with nothing held out.
    #[serde(flatten)]
    pub summary: DataSummary,
    /// The most tokens of a sample that the model reads.
    pub context: usize,
    /// The data's first samples, up to as many as [`Preview::of`] was asked to show.
    pub shown: Vec<ShownSample>,
}

/// One sample of a [`Preview`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ShownSample {
    /// The sample's token ids.
    pub tokens: Vec<u32>,
    /// For each token, whether the prediction of it counts in the loss.
    pub has_loss: Vec<bool>,
    /// The sample's text, cut wherever the loss starts or stops.
    pub spans: Vec<Span>,
}

impl Preview {
    /// Reads the data for the model `init`, or with none for `gpt-tiny`, and keeps its first
    /// `shown` samples. It needs no weights. `progress` is told how many bytes are tokenized, and
    /// of how many.
    pub fn of(
        init: Option<&Path>,
        options: &DataOptions,
        shown: usize,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let mut tiny = Gpt::tiny();
        tiny.context = options.context.unwrap_or(tiny.context);
        let model = match init {
            Some(name) => Model::read_description(name, &fetch_description)?,
            None => Description::over_bytes(&tiny)?,
        };
        let corpus = options.prepare(&model, progress)?;
        let context = options.context.unwrap_or(defaults::context(model.network(), &corpus));
        let samples = corpus.samples(context)?;
        let show = |number| {
            let sample = samples.get(number)?;
            let spans = sample.spans(model.tokenizer())?;
            Ok(ShownSample { tokens: sample.tokens, has_loss: sample.has_loss, spans })
        };
        let shown = (0..shown.min(samples.len())).map(show).collect::<Result<_>>()?;
        Ok(Self { summary: samples.summary(), context, shown })
    }
}
