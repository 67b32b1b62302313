use std::ops::Range;
use std::path::Path;

use dist_core::{BufferPool, Error, Result, Tensor};
use dist_train::Dataset;

use super::DataSummary;
use super::corpus::{Corpus, Document};
use crate::Config;
use crate::gpt2::Description;

/// Held-out sequences that a validation reads, at most.
const MAX_VALIDATION: usize = 2048;
/// The same in tokens, for long sequences.
const MAX_VALIDATION_TOKENS: usize = 1 << 17;

/// A text whose sample `i` is the `context` tokens from `i` on, each with the next as its target.
pub(crate) struct Text {
    /// The tokens, each as `token_bytes` little-endian bytes.
    pub(crate) bytes: Vec<u8>,
    token_bytes: usize,
    pub(crate) context: usize,
    pub(crate) summary: DataSummary,
}

/// The tokens of all the documents, each of which ends with the model's end-of-text token.
fn encode(documents: &[Document], model: &Description) -> Result<Vec<u32>> {
    let mut texts = Vec::new();
    for Document { path, text } in documents.iter().filter(|it| !it.text.is_empty()) {
        texts.push(str::from_utf8(text).map_err(|error| {
            let reason = format_args!("the model's tokenizer needs UTF-8: {error}");
            Error::invalid(path.display(), reason)
        })?);
    }
    model.tokenizer.encode_documents(&texts, model.end_of_text)
}

impl Text {
    /// Reads the run's data: a file, or the text files under a folder in the order of their paths.
    pub(crate) fn read(config: &Config, model: &Description, context: usize) -> Result<Self> {
        let mut corpus = Corpus::read(config)?;
        let tokens = model.tokenizer.is_learned().then(|| encode(&corpus.documents, model));
        if tokens.is_some() && model.end_of_text.is_none() && corpus.documents.len() > 1 {
            let note = "the model has no end-of-text token, so nothing marks where a file ends";
            corpus.summary.notes.push(note.into());
        }
        Self::new(&config.data, corpus, tokens.transpose()?, model, context)
    }

    /// The text of `corpus`, which was read from `path`. Without `tokens`, its bytes are the tokens.
    pub(super) fn new(
        path: &Path,
        corpus: Corpus,
        tokens: Option<Vec<u32>>,
        model: &Description,
        context: usize,
    ) -> Result<Self> {
        let Corpus { documents, mut summary } = corpus;
        summary.files = documents.len();
        summary.bytes = documents.iter().map(|document| document.text.len()).sum();
        let (bytes, token_bytes, unit) = match tokens {
            Some(tokens) => {
                drop(documents);
                model.check_tokens(&tokens)?;
                let bytes = tokens.into_iter().flat_map(u32::to_le_bytes).collect();
                (bytes, size_of::<u32>(), "tokens")
            }
            None => {
                let mut texts = documents.into_iter().map(|document| document.text);
                let mut bytes = texts.next().unwrap_or_default();
                bytes.reserve_exact(summary.bytes - bytes.len());
                texts.for_each(|text| bytes.extend(text));
                (bytes, 1, "bytes")
            }
        };
        let len = bytes.len() / token_bytes;
        let needed = 10 * (context + 1);
        summary.tokens = Some(len);
        let reason = match len {
            _ if summary.files == 0 => {
                "no text was found there (IDX images need the model mlp or cnn)".into()
            }
            0 => "the text is empty".into(),
            _ if len < needed => format!(
                "the text has {len} {unit}, and a context of {context} needs {needed} to hold a tenth out"
            ),
            _ => return Ok(Self { bytes, token_bytes, context, summary }),
        };
        Err(Error::invalid(path.display(), reason + &summary.omissions()))
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.token_bytes
    }

    /// The `context` tokens from `start` on.
    pub(crate) fn sequence(&self, start: usize) -> impl Iterator<Item = u32> {
        let tokens = self.bytes[start * self.token_bytes..].chunks(self.token_bytes);
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | u32::from(low));
        tokens.take(self.context).map(value)
    }

    /// The last tenth.
    pub(crate) fn held_out(&self) -> Range<usize> {
        self.len() - self.len().div_ceil(10)..self.len()
    }

    /// The samples from 0 up that lie, targets and all, before the held-out part.
    pub(crate) fn training_samples(&self) -> usize {
        self.held_out().start - self.context
    }

    /// Sequences that do not overlap, spread evenly over the held-out part.
    pub(crate) fn validation_samples(&self) -> Vec<usize> {
        let Range { start, end } = self.held_out();
        let most = (MAX_VALIDATION_TOKENS / self.context).clamp(1, MAX_VALIDATION);
        (start..end - self.context)
            .step_by(self.context.max((end - start).div_ceil(most)))
            .collect()
    }

    fn sequences(&self, samples: &[usize], shift: usize, pool: &BufferPool) -> Result<Vec<Tensor>> {
        let mut tokens = Tensor::scratch::<u32>(pool, &[samples.len(), self.context])?;
        for (row, sample) in
            tokens.as_slice_mut::<u32>()?.chunks_exact_mut(self.context).zip(samples)
        {
            row.iter_mut()
                .zip(self.sequence(sample + shift))
                .for_each(|(slot, token)| *slot = token);
        }
        Ok(vec![tokens])
    }
}

impl Dataset for Text {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        self.sequences(samples, 0, pool)
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        self.sequences(samples, 1, pool)
    }

    fn nominal_weight(&self) -> f64 {
        self.context as f64
    }
}
