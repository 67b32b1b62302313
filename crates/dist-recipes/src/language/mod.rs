//! A language model with its data.

mod balance;
pub(crate) mod defaults;
mod feed;
mod first_release;
mod model;

use std::path::PathBuf;

use dist_core::{Error, Result};
use dist_data::{Chat, Corpus, DataSummary, Samples, Source, TemplateChoice};
use dist_hf::Network;

pub(crate) use self::feed::Feed;
pub(crate) use self::model::{LanguageModel, saved_lora};
use crate::config::Config;
use crate::data::exclusions;

/// What is told how many bytes of the data have been tokenized, and how many there are.
pub(crate) type Tokenized<'a> = &'a mut dyn FnMut(u64, u64);

pub(crate) struct Language {
    pub(crate) model: LanguageModel,
    pub(crate) training: Feed,
    pub(crate) validation: Option<Feed>,
    pub(crate) summary: DataSummary,
    /// That of the validation data or the held-out examples. A text's last tenth has none.
    pub(crate) validation_summary: Option<DataSummary>,
    /// Tells the data that the validation loss is of from any other.
    pub(crate) validation_identity: String,
    corpus: Corpus,
    context: usize,
}

impl Language {
    /// Reads the model and the data, and fills in the options of `config` that depend on them.
    pub(crate) fn read(config: &mut Config, progress: Tokenized<'_>) -> Result<Self> {
        let mut model = LanguageModel::open(config)?;
        let template = config.chat_template.as_deref().map(TemplateChoice::from_option);
        let template = template.transpose()?.unwrap_or_default();
        let mut prepare = |paths: &[PathBuf], model: &LanguageModel| {
            let mut source = Source::new(paths);
            source.fields = config.fields.clone();
            source.template = template.clone();
            source.exclusions = exclusions(config, paths);
            source.vocabulary = Some(model.network.vocabulary());
            Corpus::prepare_with_progress(&source, model.description.tokenizer(), progress)
        };
        let corpus = prepare(&config.data_paths(), &model);
        let corpus = match first_release::resume(config, corpus.as_ref().ok(), &model.description) {
            Some((as_begun, description)) => {
                model.description = description;
                as_begun
            }
            None => corpus?,
        };
        let apart = (!config.val_data.is_empty()).then(|| prepare(&config.val_data, &model));
        let apart = apart.transpose()?;
        learn_template(&mut model, &template, &corpus)?;

        let network = &model.network;
        let context = config.context.unwrap_or(defaults::context(network, &corpus));
        defaults::choose_schedule(config, network, model.lora.is_some(), &corpus);
        // A GPT-2 that counts steps keeps the windows with which released checkpoints were written.
        let overlaps = corpus.text().is_some()
            && config.epochs.is_none()
            && matches!(network, Network::Gpt2(_));
        let (training, held_out) = split(config, &corpus, context, overlaps)?;
        let validation = match (&apart, apart.as_ref().and_then(Corpus::text)) {
            (_, Some(text)) => Some(text.validation_windows(context)?),
            (Some(examples), None) => Some(examples.samples(context)?),
            (None, None) => held_out,
        };
        defaults::choose_sizes(config, network, training.counts());

        let is_last_tenth = corpus.text().is_some() && apart.is_none();
        Ok(Self {
            // The counts of windows that overlap would only confuse.
            summary: if overlaps { corpus.summary().clone() } else { training.summary() },
            validation_summary: validation
                .as_ref()
                .filter(|_| !is_last_tenth)
                .map(Samples::summary),
            validation_identity: apart.map(|it| it.fingerprint().to_owned()).unwrap_or_default(),
            training: Feed::new(training, network),
            validation: validation.map(|samples| Feed::new(samples, network)),
            model,
            corpus,
            context,
        })
    }

    /// What decides the model and the samples, and so must be the same in a resumed run.
    pub(crate) fn identity(&self, config: &Config) -> Result<Vec<(&'static str, String)>> {
        let mut facts = self.model.identity()?;
        facts.push(("context", self.context.to_string()));
        facts.push(("data", self.corpus.fingerprint().into()));
        facts.extend(config.val_share.map(|share| ("val-share", share.to_string())));
        if self.corpus.text().is_some() {
            let is_gpt2 = matches!(self.model.network, Network::Gpt2(_));
            facts.extend(config.epochs.filter(|_| is_gpt2).map(|_| ("epochs", "given".into())));
            facts.extend(config.val_data.first().map(|_| ("val-data", "given".into())));
        }
        Ok(facts)
    }

    /// Puts a step's samples in the order in which they are trained on, and counts their tokens.
    pub(crate) fn arrange(&self, batch: &mut [usize], micro_batch: usize) -> Result<usize> {
        let measured =
            batch.iter().map(|&number| Ok((self.training.samples.length(number)?, number)));
        let mut measured = measured.collect::<Result<Vec<_>>>()?;
        if self.corpus.text().is_none() {
            balance::balance(&mut measured, micro_batch);
        }
        batch.iter_mut().zip(&measured).for_each(|(slot, (_, number))| *slot = *number);
        Ok(measured.iter().map(|(length, _)| length).sum())
    }

    /// How many values a sample of the usual length keeps for its backward pass, where that is known.
    pub(crate) fn usual_activations(&self) -> usize {
        let Network::Llama(llama) = &self.model.network else { return 0 };
        self.training.samples.counts().median.saturating_mul(defaults::values_per_token(llama))
    }

    /// What the model is to go on from at the end of a run: a held-out window, or an example's prompt.
    pub(crate) fn prompt(&self) -> Result<Vec<u32>> {
        let mut sample = self.validation.as_ref().unwrap_or(&self.training).samples.get(0)?;
        let first_loss = sample.has_loss.iter().position(|&has_loss| has_loss).filter(|&at| at > 1);
        sample.tokens.truncate(first_loss.unwrap_or(sample.tokens.len() - 1));
        Ok(sample.tokens)
    }
}

/// Gives the model the template that it is trained with, and has it stop where that ends a turn,
/// so that its export chats as it was taught to.
fn learn_template(
    model: &mut LanguageModel,
    template: &TemplateChoice,
    corpus: &Corpus,
) -> Result<()> {
    if corpus.text().is_some() {
        return Ok(());
    }
    if let TemplateChoice::Jinja(source) = template {
        model.description = model.description.with_chat_template(source)?;
    }
    let tokenizer = model.description.tokenizer();
    if template.source(tokenizer, false).is_some() {
        let ends = Chat::new(tokenizer, template)?.end_of_turn();
        model.description.add_stop_tokens(&ends)?;
    }
    Ok(())
}

/// The samples to train on, and those that are held out.
fn split(
    config: &Config,
    corpus: &Corpus,
    context: usize,
    overlaps: bool,
) -> Result<(Samples, Option<Samples>)> {
    let Some(mut text) = corpus.text() else {
        let all = corpus.samples(context)?;
        return match config.val_share {
            Some(share) => all.split(share).map(|(training, held_out)| (training, Some(held_out))),
            None => Ok((all, None)),
        };
    };
    if config.val_share.is_some() {
        let reason =
            "it is for examples; a text holds out its last tenth, unless there is val-data";
        return Err(Error::invalid("val-share", reason));
    }
    let mut held_out = None;
    if config.val_data.is_empty() {
        let last_tenth;
        (text, last_tenth) = text.split_last_tenth(context)?;
        held_out = Some(last_tenth.validation_windows(context)?);
    }
    let training = match overlaps {
        false => text.windows(context)?,
        true => text.windows_at_every_offset(context)?,
    };
    Ok((training, held_out))
}
