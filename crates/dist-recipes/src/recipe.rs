use std::collections::BTreeMap;
use std::fmt;

use dist_comm::Group;
use dist_core::{Error, Layer, Result, Role};
use dist_nn::Gpt;
use dist_train::Dataset;

use crate::data::{DataSummary, Images, Text, fingerprint, first_release};
use crate::gpt2::{Description, Pretrained};
use crate::paths::newest_step;
use crate::shapes::shapes;
use crate::{Config, Model, memory, places};

pub(crate) enum Data {
    Text(Box<Language>),
    Images(Images),
}

/// A text, and the GPT that learns it.
pub(crate) struct Language {
    pub(crate) text: Text,
    pub(crate) description: Description,
    /// The described model, with the run's dropout.
    gpt: Gpt,
    /// The first weights, unless they are drawn.
    pub(crate) pretrained: Option<Pretrained>,
}

impl Language {
    fn read(config: &Config) -> Result<Self> {
        let description = match &config.init {
            Some(folder) => Description::read(folder)?,
            None => Description::over_bytes(&config.tiny_gpt())?,
        };
        let gpt = config.trained_as(description.architecture.gpt)?;
        let pretrained = config.init.as_ref().map(|it| Pretrained::open(it, &gpt)).transpose()?;
        if let Some((folder, weights)) = config.init.as_deref().zip(pretrained.as_ref()) {
            // A resume is held to the weights that its run began with.
            if config.ckpt.as_deref().map_or(Ok(None), newest_step)?.is_none() {
                weights.require_no_newer_step(folder)?;
            }
        }
        let context = config.context.unwrap_or(gpt.context);
        let text = Text::read(config, &description, context);
        let (text, description) =
            match first_release::resume(config, text.as_ref().ok(), &description, context) {
                Some(as_begun) => as_begun,
                None => (text?, description),
            };
        Ok(Self { text, description, gpt, pretrained })
    }
}

/// A configuration with its data loaded, ready to run on any group.
pub struct Recipe {
    pub(crate) config: Config,
    pub(crate) data: Data,
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recipe").field("config", &self.config).finish_non_exhaustive()
    }
}

impl Recipe {
    /// Checks that no output lies in the place of something else, reads the data, and checks it
    /// against the model.
    pub fn load(config: Config) -> Result<Self> {
        // First, since data that is also named as an output would be left out, with a vaguer error.
        places::check(&config)?;
        let data = match config.model {
            Model::GptTiny => Data::Text(Box::new(Language::read(&config)?)),
            Model::Mlp | Model::Cnn => Data::Images(Images::read(&config)?),
        };
        let recipe = Self { config, data };
        recipe.layers(None)?;
        Ok(recipe)
    }

    /// How much data was read, and which files and folders were left out.
    pub fn data_summary(&self) -> &DataSummary {
        match &self.data {
            Data::Text(language) => &language.text.summary,
            Data::Images(images) => &images.summary,
        }
    }

    /// Fails if `local_ranks` of a job's `ranks` could never fit in this host's memory. It is better
    /// to hear that now than from the kernel's out-of-memory killer.
    pub fn check_memory(&self, ranks: usize, local_ranks: usize) -> Result<()> {
        let train = self.config.resolved();
        let parameters = self.parameters()?;
        let trained = parameters - self.frozen_parameters()?;
        let whole = 1.0 / (train.stages * train.tensor) as f64;
        let copy =
            |sharded_from: u8| if train.zero >= sharded_from { 1.0 / ranks as f64 } else { whole };
        // Besides its weights, a trained parameter has a gradient and at least one moment.
        let of_trained = copy(2) + if train.servers > 0 { 0.0 } else { copy(1) };
        let values = copy(3) * parameters as f64 + of_trained * trained as f64;
        let needed = values * local_ranks as f64 * size_of::<f32>() as f64;
        match memory::installed().map(|bytes| bytes as f64) {
            Some(installed) if needed > installed => Err(Error::invalid(
                format_args!("a model of {parameters} parameters"),
                format_args!(
                    "this layout needs more than {:.1} GB on this host, where it may use {:.1} GB",
                    needed / 1e9,
                    installed / 1e9
                ),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn layers(&self, tensor_group: Option<&Group>) -> Result<Vec<Box<dyn Layer>>> {
        match (&self.data, self.config.model, tensor_group) {
            (Data::Text(language), _, Some(group)) => language.gpt.split_layers(group),
            (Data::Text(language), _, None) => language.gpt.layers(),
            (Data::Images(images), Model::Cnn, _) => dist_nn::cnn(images.shape, images.classes()),
            (Data::Images(images), ..) => {
                Ok(dist_nn::mlp(images.shape.iter().product(), images.classes()))
            }
        }
    }

    pub(crate) fn parameters(&self) -> Result<usize> {
        Ok(shapes(&self.layers(None)?).values().map(|shape| shape.iter().product::<usize>()).sum())
    }

    pub(crate) fn frozen_parameters(&self) -> Result<usize> {
        let train = self.config.resolved();
        let shapes = shapes(&self.layers(None)?).into_iter();
        let frozen = shapes.filter(|(name, _)| train.role_of(name, Role::Trained) == Role::Frozen);
        Ok(frozen.map(|(_, shape)| shape.iter().product::<usize>()).sum())
    }

    /// What a resumed run, and every rank of one, must have in common.
    pub(crate) fn identity(&self) -> Result<BTreeMap<String, String>> {
        let Config { model, batch, train, .. } = &self.config;
        let mut facts = vec![
            ("model", self.first_weights()?.unwrap_or(format!("{model:?}"))),
            ("seed", train.seed.to_string()),
            ("batch", batch.to_string()),
        ];
        let data = match &self.data {
            Data::Text(language) => {
                let Language { text, gpt, .. } = &**language;
                let sizes = [
                    ("layers", gpt.blocks),
                    ("width", gpt.width),
                    ("heads", gpt.heads),
                    ("context", text.context),
                ];
                facts.extend(sizes.map(|(name, size)| (name, size.to_string())));
                fingerprint(&[&text.bytes])
            }
            Data::Images(images) => fingerprint(&[&images.pixels, &images.labels]),
        };
        facts.push(("data", data));
        Ok(facts.into_iter().map(|(name, fact)| (name.to_owned(), fact)).collect())
    }

    /// Each rank reads its own copy of the `init` folder, and no later check would see them differ.
    fn first_weights(&self) -> Result<Option<String>> {
        let Some(Language { gpt, pretrained: Some(weights), .. }) = self.data.language() else {
            return Ok(None);
        };
        let (hash, Gpt { activation, epsilon, .. }) = (weights.hash()?.to_hex(), gpt);
        Ok(Some(format!(
            "GPT-2 ({activation:?}, epsilon {epsilon}) from weights with hash {hash:.16}"
        )))
    }
}

impl Data {
    pub(crate) fn language(&self) -> Option<&Language> {
        match self {
            Self::Text(language) => Some(language),
            Self::Images(_) => None,
        }
    }

    pub(crate) fn dataset(&self) -> &dyn Dataset {
        match self {
            Self::Text(language) => &language.text,
            Self::Images(images) => images,
        }
    }

    pub(crate) fn training_samples(&self) -> usize {
        match self {
            Self::Text(language) => language.text.training_samples(),
            Self::Images(images) => images.training_samples,
        }
    }

    pub(crate) fn validation_samples(&self) -> Vec<usize> {
        match self {
            Self::Text(language) => language.text.validation_samples(),
            Self::Images(images) => (images.training_samples..images.labels.len()).collect(),
        }
    }
}
