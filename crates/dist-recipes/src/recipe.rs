use std::collections::BTreeMap;
use std::fmt;

use dist_comm::Group;
use dist_core::{DType, Error, Layer, Loss, ParameterSpec, Result, Role, Sampler};
use dist_data::{DataSummary, fingerprint};
use dist_nn::CrossEntropy;
use dist_train::Dataset;

use crate::config::{Config, Model, Unset};
use crate::data::Images;
use crate::language::Language;
use crate::places;

/// How often a run validates if it must and is not told.
const VALIDATIONS_PER_EPOCH: u64 = 4;

pub(crate) enum Data {
    Text(Box<Language>),
    Images(Box<Images>),
}

/// A training run that is ready to start on any process group: a [`Config`] with its model found
/// and its data loaded.
pub struct Recipe {
    pub(crate) config: Config,
    pub(crate) data: Data,
    pub(crate) sampler: Sampler,
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recipe").field("config", &self.config).finish_non_exhaustive()
    }
}

impl Recipe {
    /// Prepares the run that `config` describes: it fetches the model if that is on the hub, and
    /// reads the data. It fails if the data does not suit the model, or if an output lies in the
    /// place of an input or of another output.
    pub fn load(config: Config) -> Result<Self> {
        Self::load_with_progress(config, &mut |_, _| {})
    }

    /// Prepares a run as [`Recipe::load`] does, and tells `progress` how many bytes of the data are
    /// tokenized and how many there are. `progress` is not called for data whose tokens are in the
    /// cache.
    pub fn load_with_progress(
        mut config: Config,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        // First, since data that is also named as an output would be left out, with a vaguer error.
        places::check(&config)?;
        let data = match config.model {
            Model::GptTiny => Data::Text(Box::new(Language::read(&mut config, progress)?)),
            Model::Mlp | Model::Cnn => Data::Images(Box::new(Images::read(&config)?)),
        };
        config.unset = Unset::default();
        let sampler = Sampler::new(data.training_samples(), config.batch, config.train.seed)?;
        let needs_validations = config.keep_best || config.patience.is_some();
        if let Some(epochs) = config.epochs {
            config.steps = (epochs * sampler.steps_per_epoch() as f64).ceil() as u64;
            let usual = sampler.steps_per_epoch().div_ceil(VALIDATIONS_PER_EPOCH);
            config.eval_every = config.eval_every.or(needs_validations.then_some(usual));
        }
        if (needs_validations || config.eval_every.is_some()) && data.validation().is_none() {
            let reason = "nothing is held out to validate on; give val-data or val-share";
            return Err(Error::invalid("eval-every, keep-best and patience", reason));
        }
        let recipe = Self { config, data, sampler };
        recipe.layers(None)?;
        Ok(recipe)
    }

    /// Returns the run's configuration, with what depends on the model and the data filled in, such
    /// as the steps that its epochs take.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Returns how much training data was read, and which files and folders were left out.
    pub fn data_summary(&self) -> &DataSummary {
        match &self.data {
            Data::Text(language) => &language.summary,
            Data::Images(images) => &images.summary,
        }
    }

    /// Returns a summary of [`Config::val_data`], or of the examples that [`Config::val_share`]
    /// holds out. It is `None` if the run has neither.
    pub fn validation_summary(&self) -> Option<&DataSummary> {
        self.data.language()?.validation_summary.as_ref()
    }

    pub(crate) fn layers(&self, tensor_group: Option<&Group>) -> Result<Vec<Box<dyn Layer>>> {
        match (&self.data, self.config.model) {
            (Data::Text(language), _) => {
                let options = language.model.options();
                let options =
                    tensor_group.into_iter().fold(options, |it, group| it.with_tensor_group(group));
                language.model.network.layers(&options)
            }
            (Data::Images(images), Model::Cnn) => dist_nn::cnn(images.shape, images.classes()),
            (Data::Images(images), _) => {
                Ok(dist_nn::mlp(images.shape.iter().product(), images.classes()))
            }
        }
    }

    /// Each parameter once, by its name.
    pub(crate) fn parameters(&self) -> Result<BTreeMap<String, ParameterSpec>> {
        let layers = self.layers(None)?;
        Ok(layers
            .iter()
            .flat_map(|layer| layer.parameters())
            .map(|it| (it.name.clone(), it))
            .collect())
    }

    pub(crate) fn sizes(&self) -> Result<Sizes> {
        let train = self.config.resolved();
        let mut sizes = Sizes::default();
        for (name, spec) in self.parameters()? {
            let len = spec.shape.iter().product::<usize>();
            if train.role_of(&name, spec.role) == Role::Frozen {
                sizes.frozen += len;
                sizes.frozen_bytes += len * spec.frozen_storage.unwrap_or(DType::F32).size();
            } else {
                sizes.trained += len;
            }
        }
        Ok(sizes)
    }

    /// What a resumed run, and every rank of one, must have in common.
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let Config { model, batch, train, .. } = &self.config;
        let mut facts = vec![
            ("model", format!("{model:?}")),
            ("seed", train.seed.to_string()),
            ("batch", batch.to_string()),
        ];
        match &self.data {
            Data::Text(language) => facts.extend(language.identity(&self.config)?),
            Data::Images(images) => {
                facts.push(("data", fingerprint(&[&images.pixels, &images.labels])))
            }
        }
        // A later fact replaces an earlier one of its name.
        Ok(facts.into_iter().map(|(name, fact)| (name.to_owned(), fact)).collect())
    }

    /// The samples of a step, and the number of their tokens or images.
    pub(crate) fn batch(&self, step: u64) -> Result<(Vec<usize>, usize)> {
        let mut batch = self.sampler.batch(step);
        let size = match &self.data {
            Data::Text(language) => language.arrange(&mut batch, self.config.train.micro_batch)?,
            Data::Images(_) => batch.len(),
        };
        Ok((batch, size))
    }
}

/// The numbers of a model's weights.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub(crate) trained: usize,
    pub(crate) frozen: usize,
    pub(crate) frozen_bytes: usize,
}

impl Data {
    pub(crate) fn language(&self) -> Option<&Language> {
        match self {
            Self::Text(language) => Some(language),
            Self::Images(_) => None,
        }
    }

    pub(crate) fn training(&self) -> &dyn Dataset {
        match self {
            Self::Text(language) => &language.training,
            Self::Images(images) => &**images,
        }
    }

    fn training_samples(&self) -> usize {
        match self {
            Self::Text(language) => language.training.samples.len(),
            Self::Images(images) => images.training_samples,
        }
    }

    /// The data to validate on and its samples, if there is any.
    pub(crate) fn validation(&self) -> Option<(&dyn Dataset, Vec<usize>)> {
        match self {
            Self::Text(language) => {
                let feed = language.validation.as_ref()?;
                Some((feed, (0..feed.samples.len()).collect()))
            }
            Self::Images(images) => {
                Some((&**images, (images.training_samples..images.labels.len()).collect()))
            }
        }
    }

    pub(crate) fn loss(&self) -> &'static dyn Loss {
        self.language().map_or(&CrossEntropy, |language| language.training.loss())
    }

    /// How many answers the model chooses among.
    pub(crate) fn classes(&self) -> usize {
        match self {
            Self::Text(language) => language.model.network.vocabulary(),
            Self::Images(images) => images.classes(),
        }
    }
}
