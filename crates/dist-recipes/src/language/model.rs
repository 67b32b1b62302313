//! The language model of a run.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{DType, Error, Result};
use dist_data::files::resolve;
use dist_hf::{Description, Model, Network};
use dist_nn::{Gpt, Lora, ModelOptions};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::paths::{fetch, newest_step};

const LORA: &str = "lora";

pub(crate) struct LanguageModel {
    pub(crate) description: Description,
    /// The described network, with the run's dropout.
    pub(crate) network: Network,
    pub(crate) lora: Option<Lora>,
    /// The first weights, unless they are drawn.
    pub(crate) pretrained: Option<Model>,
}

/// What a checkpoint says of its adapters.
#[derive(Serialize, Deserialize)]
struct SavedLora {
    rank: usize,
    alpha: f64,
    targets: Vec<String>,
}

impl LanguageModel {
    pub(super) fn open(config: &Config) -> Result<Self> {
        let pretrained =
            config.init.as_deref().map(|name| Model::open(name, &fetch)).transpose()?;
        let description = match &pretrained {
            Some(model) => model.description().clone(),
            None => Description::over_bytes(&config.tiny_gpt())?,
        };
        if let Some((folder, model)) = config.init.as_deref().zip(pretrained.as_ref()) {
            // A resume is held to the weights that its run began with.
            if config.ckpt.as_deref().map_or(Ok(None), newest_step)?.is_none() {
                require_no_newer_step(model, folder)?;
            }
        }
        Ok(Self {
            network: config.trained_as(description.network())?,
            lora: config.adapters(pretrained.as_ref().and_then(Model::lora))?,
            description,
            pretrained,
        })
    }

    /// The types in which frozen weights are held, if not f32. Only under LoRA can they never have
    /// been trained, and so be sure to fit the file's type.
    pub(crate) fn frozen_storage(&self) -> BTreeMap<String, DType> {
        let pretrained = self.pretrained.as_ref().filter(|_| self.lora.is_some());
        pretrained.map(Model::storage).unwrap_or_default()
    }

    /// Whether the base weights come from `folder`, as an adapter's may without its being named.
    pub(crate) fn is_built_on(&self, folder: &Path) -> bool {
        self.pretrained
            .as_ref()
            .is_some_and(|it| resolve(Path::new(&it.base().name)) == resolve(folder))
    }

    pub(crate) fn options(&self) -> ModelOptions {
        let options = ModelOptions::default().with_frozen_storage(self.frozen_storage());
        self.lora.clone().into_iter().fold(options, ModelOptions::with_lora)
    }

    /// What a resumed run, and every rank of one, must have in common. Each rank reads its own copy
    /// of the `init` folder, and no later check would see them differ.
    pub(crate) fn identity(&self) -> Result<Vec<(&'static str, String)>> {
        let mut facts = Vec::new();
        let name = match &self.network {
            Network::Gpt2(Gpt { blocks, width, heads, activation, epsilon, .. }) => {
                let sizes = [("layers", blocks), ("width", width), ("heads", heads)];
                facts.extend(sizes.map(|(name, size)| (name, size.to_string())));
                format!("GPT-2 ({activation:?}, epsilon {epsilon})")
            }
            Network::Llama(_) => {
                let architecture = self.description.architecture();
                let json = architecture.to_json(DType::F32);
                facts.push(("config.json", dist_data::fingerprint(&[json.as_bytes()])));
                architecture.model_type().to_owned()
            }
        };
        if let Some(pretrained) = &self.pretrained {
            facts.push((
                "model",
                format!("{name} from weights with hash {:.16}", pretrained.hash()?),
            ));
        }
        if let Some(Lora { rank, alpha, .. }) = &self.lora {
            facts.push((LORA, format!("rank {rank} with alpha {alpha}")));
        }
        Ok(facts)
    }

    /// Adds what a checkpoint needs to write text by itself.
    pub(crate) fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        if let Some(Lora { rank, alpha, targets, .. }) = self.lora.clone() {
            to.value(LORA, &SavedLora { rank, alpha, targets })?;
        }
        self.description.save(to)
    }
}

/// The adapters of the model that [`LanguageModel::save`] saved.
pub(crate) fn saved_lora(from: &Restore<'_>) -> Result<Option<Lora>> {
    Ok(from.optional_value(LORA)?.map(|SavedLora { rank, alpha, targets }| {
        let mut lora = Lora::new(rank);
        lora.alpha = alpha;
        lora.targets = targets;
        lora
    }))
}

/// Fails if `folder` also holds checkpoints, and training has gone on since `model` was exported.
fn require_no_newer_step(model: &Model, folder: &Path) -> Result<()> {
    let Some(step) = newest_step(folder)? else { return Ok(()) };
    let is_current = match model.step() {
        Some(exported) => exported == step,
        // The first release's exports name no step, but every update moves the last norm's bias.
        None => {
            let read = |from: &Restore<'_>| {
                let shape = from.describe("ln_f.bias").ok()??.shape;
                let mut values = vec![0.0f32; shape.iter().product()];
                from.tensor("ln_f.bias", &shape, &Placement::Replicated, &mut values).ok()?;
                Some(values)
            };
            let saved = read(&Restore::new(&Checkpoint::open(folder)?).nest("model"));
            saved.is_some() && saved == read(&Restore::new(model))
        }
    };
    if is_current {
        return Ok(());
    }
    let reason = format_args!(
        "its exported weights are older than step {step} beside them; repeat that run's command \
         with --steps {step} and --export to export that step"
    );
    Err(Error::invalid(folder.display(), reason))
}
