//! Whole language models, as the layers of `dist-nn`.

mod architecture;
mod description;
mod generation;
mod gpt2;
mod llama;
mod network;
mod pretrained;
mod whole;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_core::state::{Placement, Source, TensorInfo};
use dist_core::{DType, Error, Result};
use dist_nn::Lora;

pub use self::architecture::Architecture;
pub use self::description::Description;
pub use self::generation::Generation;
pub use self::network::Network;
pub use self::whole::WholeWeights;
use crate::adapter::{Adapter, AdapterConfig, Base};
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::tensors::{Tensors, exported_step};

/// A pretrained model in a Hugging Face folder, or a PEFT adapter together with its base model. Its
/// weights are known to fit its architecture, and are read when they are asked for.
///
/// As a [`Source`] it gives each parameter in f32, under the name that the [`Network`]'s layers
/// declare.
#[derive(Debug)]
pub struct Model {
    description: Description,
    base: Base,
    weights: Tensors,
    adapter: Option<(Lora, Tensors)>,
}

/// Turns a folder's path, or a name such as `owner/model@revision`, into a folder.
type Locate<'a> = &'a dyn Fn(&Path) -> Result<PathBuf>;

/// The folders that a name leads to.
struct Folders {
    base: Base,
    of_base: PathBuf,
    of_adapter: Option<PathBuf>,
}

impl Folders {
    fn of(name: &Path, locate: Locate<'_>) -> Result<Self> {
        let folder = locate(name)?;
        let adapter = if folder.is_dir() { AdapterConfig::read(&folder)? } else { None };
        let Some(AdapterConfig { base, .. }) = adapter else {
            return Ok(Self { base: base_of(name, &folder)?, of_base: folder, of_adapter: None });
        };
        let in_config = |reason: &dyn std::fmt::Display| {
            Error::invalid(
                folder.join(ADAPTER_CONFIG).display(),
                format_args!(
                    "base_model_name_or_path: {reason}; if the base model is elsewhere, give this key its folder or its name"
                ),
            )
        };
        let name = match base.revision.filter(|_| !Path::new(&base.name).exists()) {
            _ if base.name.is_empty() => return Err(in_config(&"it is missing")),
            Some(revision) => PathBuf::from(format!("{}@{revision}", base.name)),
            None => PathBuf::from(base.name),
        };
        let of_base = locate(&name).map_err(|error| in_config(&error))?;
        Ok(Self { base: base_of(&name, &of_base)?, of_base, of_adapter: Some(folder) })
    }
}

/// How an adapter names the model that `name` led to, so that it finds it from any directory.
fn base_of(name: &Path, folder: &Path) -> Result<Base> {
    if name == folder {
        let path =
            std::path::absolute(folder).map_err(|error| Error::invalid(name.display(), error))?;
        return Ok(Base { name: path.display().to_string(), revision: None });
    }
    // In the hub's cache, a folder has the name of its commit.
    let revision = folder.file_name().map(|commit| commit.display().to_string());
    let name = name.display().to_string();
    Ok(Base { name: name.split('@').next().unwrap_or_default().into(), revision })
}

impl Model {
    /// Opens the model or the adapter that `locate` finds under `name`. `locate` is also given an
    /// adapter's base model. It may be `hub::locate`, or for folders alone, return its argument.
    pub fn open(name: &Path, locate: Locate<'_>) -> Result<Self> {
        let Folders { base, of_base, of_adapter } = Folders::of(name, locate)?;
        let description = Description::read(&of_base, of_adapter.as_deref())?;
        let weights = pretrained::open(&of_base, description.network())?;
        let fit = |folder: PathBuf| {
            pretrained::fit(Adapter::open(&folder)?, description.network())
                .map_err(|error| Error::invalid(folder.join(ADAPTER_WEIGHTS).display(), error))
        };
        Ok(Self { adapter: of_adapter.map(fit).transpose()?, description, base, weights })
    }

    /// Reads the description that [`Model::open`] would give, without needing the weights.
    pub fn read_description(name: &Path, locate: Locate<'_>) -> Result<Description> {
        let Folders { of_base, of_adapter, .. } = Folders::of(name, locate)?;
        Description::read(&of_base, of_adapter.as_deref())
    }

    /// Reads the architecture that [`Model::open`] would give, and the adapter's settings if there
    /// is one. It needs neither the weights nor the tokenizer.
    pub fn peek(name: &Path, locate: Locate<'_>) -> Result<(Architecture, Option<AdapterConfig>)> {
        let Folders { of_base, of_adapter, .. } = Folders::of(name, locate)?;
        let adapter = of_adapter.as_deref().map(AdapterConfig::read).transpose()?;
        Ok((Architecture::read(&of_base)?, adapter.flatten()))
    }

    /// Returns the model's architecture, tokenizer and settings for generation.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Returns the name and the revision by which an adapter refers to this base model.
    pub fn base(&self) -> &Base {
        &self.base
    }

    /// Returns the LoRA settings if an adapter was opened, and otherwise `None`. The targets are
    /// the whole names of the adapted layers.
    pub fn lora(&self) -> Option<&Lora> {
        self.adapter.as_ref().map(|(lora, _)| lora)
    }

    /// Returns the type in which each of the base model's parameters is stored, by the parameter's
    /// name.
    pub fn storage(&self) -> BTreeMap<String, DType> {
        self.weights.by_name.iter().map(|(name, stored)| (name.clone(), stored.dtype)).collect()
    }

    /// Returns the training step that the adapter, or else the model, is from. It is `None` unless
    /// distkit exported that.
    pub fn step(&self) -> Option<u64> {
        exported_step(&self.adapter.as_ref().map_or(&self.weights, |(_, matrices)| matrices).file)
    }

    /// Reads all the weights, the adapter's included, and returns a hash of their values as 64
    /// hexadecimal digits. It does not depend on how they are stored.
    pub fn hash(&self) -> Result<String> {
        let mut hash = blake3::Hasher::new();
        for tensors in std::iter::once(&self.weights).chain(self.adapter.iter().map(|it| &it.1)) {
            tensors.by_name.values().try_for_each(|stored| tensors.hash(stored, &mut hash))?;
        }
        Ok(hash.finalize().to_string())
    }

    fn file_of(&self, name: &str) -> &Tensors {
        match &self.adapter {
            Some((_, matrices)) if Lora::has(name) => matrices,
            _ => &self.weights,
        }
    }
}

impl Source for Model {
    fn value(&self, _: &str) -> Result<Option<String>> {
        Ok(None)
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        self.file_of(name).describe(name)
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        self.file_of(name).read(name, placement, bytes)
    }
}
