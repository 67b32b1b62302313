//! LoRA adapters as PEFT keeps them: a folder of `adapter_config.json` and `adapter_model.safetensors`.

use std::collections::BTreeSet;
use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::state::{Placement, Source, TensorInfo};
use dist_core::{Error, Result, Tensor};
use serde_json::{Value, json};

use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_text};
use crate::keys::Keys;
use crate::tensors::{Tensors, exported_step, tensor_error};
use crate::write::{replace, write_tensors};

const PREFIX: &str = "base_model.model.";
const MATRICES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// The keys that are read, or that say only what the tensors show or how training began. Any other
/// must be off, since PEFT keeps gaining methods that change the result.
const KNOWN_KEYS: [&str; 23] = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
];

/// The model that an adapter belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Base {
    /// Its folder, or its name on the hub.
    pub name: String,
    /// For a model on the hub, its commit, branch or tag.
    pub revision: Option<String>,
}

/// What `adapter_config.json` says.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdapterConfig {
    /// The model that the adapter belongs to.
    pub base: Base,
    /// The width between each layer's two matrices.
    pub rank: usize,
    /// Divided by the rank, it is what an adapter's output is multiplied by. For a rank-stabilised
    /// adapter it is the value that has the same effect.
    pub alpha: f64,
    /// Dropout on each adapter's input while training.
    pub dropout: f64,
    /// Whether the model stores its weights as `[inputs, outputs]`, as GPT-2 does.
    pub is_transposed: bool,
}

impl AdapterConfig {
    /// An adapter with no dropout, for PyTorch's linear layers.
    pub fn new(base: Base, rank: usize, alpha: f64) -> Self {
        Self { base, rank, alpha, dropout: 0.0, is_transposed: false }
    }

    /// Reads that of `folder`, or gives `None` if it is no adapter's. A setting that would change
    /// the result and is not implemented, such as `use_dora`, is refused by its name.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let Some(text) = read_text(folder, ADAPTER_CONFIG)? else { return Ok(None) };
        let parsed = Keys::parse(&text).and_then(|keys| Self::from_keys(&keys));
        parsed
            .map(Some)
            .map_err(|error| Error::invalid(folder.join(ADAPTER_CONFIG).display(), error))
    }

    fn from_keys(keys: &Keys) -> Result<Self> {
        let is_off =
            |value: &Value| [json!(null), json!(false), json!({}), json!([])].contains(value);
        for (key, value) in &keys.0 {
            let is_supported = match key.as_str() {
                "peft_type" => value == "LORA",
                "task_type" => value == "CAUSAL_LM" || value.is_null(),
                "bias" => value == "none",
                // The other ways of starting, such as PiSSA, change the base model's weights.
                "init_lora_weights" => {
                    value.is_boolean()
                        || ["gaussian", "eva", "orthogonal"].iter().any(|it| value == it)
                }
                _ => KNOWN_KEYS.contains(&key.as_str()) || is_off(value),
            };
            if !is_supported {
                return Err(Error::invalid(key, format_args!("{value} is not supported")));
            }
        }
        let rank: usize = keys.get(&["r"], 8)?;
        let alpha: f64 = keys.get(&["lora_alpha"], 8.0)?;
        let name: Option<String> = keys.get(&["base_model_name_or_path"], None)?;
        Ok(Self {
            base: Base { name: name.unwrap_or_default(), revision: keys.get(&["revision"], None)? },
            rank,
            alpha: if keys.get(&["use_rslora"], false)? {
                alpha * (rank as f64).sqrt()
            } else {
                alpha
            },
            dropout: keys.get(&["lora_dropout"], 0.0)?,
            is_transposed: keys.get(&["fan_in_fan_out"], false)?,
        })
    }
}

/// A PEFT folder. As a [`Source`] it gives its matrices in f32, under names such as
/// `model.layers.0.self_attn.q_proj.lora_A.weight`.
#[derive(Debug)]
pub struct Adapter {
    config: AdapterConfig,
    pub(crate) tensors: Tensors,
}

/// The layer that one of an adapter's matrices belongs to.
fn layer_of(matrix: &str) -> Option<&str> {
    MATRICES.iter().find_map(|suffix| matrix.strip_suffix(suffix))
}

impl Adapter {
    /// Opens a folder that PEFT's `save_pretrained` or [`Adapter::write`] wrote.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let lacks = |name| Error::invalid(folder.display(), format_args!("it has no {name}"));
        let config = AdapterConfig::read(folder)?.ok_or_else(|| lacks(ADAPTER_CONFIG))?;
        let path = folder.join(ADAPTER_WEIGHTS);
        if !path.exists() {
            return Err(lacks(ADAPTER_WEIGHTS));
        }
        let rename = |name: &str, _: &[usize]| match name.strip_prefix(PREFIX) {
            Some(own) if layer_of(own).is_some() => Ok(Some(own.to_owned())),
            _ => {
                Err(tensor_error(name, "only the lora_A and lora_B of linear layers are supported"))
            }
        };
        let tensors = Tensors::new(Checkpoint::open(&path)?, rename);
        let tensors = tensors.map_err(|error| Error::invalid(path.display(), error))?;
        if tensors.by_name.is_empty() {
            return Err(Error::invalid(path.display(), "it has no tensors"));
        }
        Ok(Self { config, tensors })
    }

    /// Its settings.
    pub fn config(&self) -> &AdapterConfig {
        &self.config
    }

    /// The names of the layers that it adapts.
    pub fn layers(&self) -> BTreeSet<&str> {
        self.tensors.by_name.keys().filter_map(|name| layer_of(name)).collect()
    }

    /// The training step that it is from, if distkit exported it.
    pub fn step(&self) -> Option<u64> {
        exported_step(&self.tensors.file)
    }

    /// The name in PEFT's file of a matrix such as `model.layers.0.mlp.up_proj.lora_B.weight`.
    pub fn stored_name(matrix: &str) -> String {
        format!("{PREFIX}{matrix}")
    }

    /// Writes a folder that PEFT loads. `matrices` are named as [this type](Adapter) gives them,
    /// and `all_layers` are the names of the model's linear layers, adapted or not.
    pub fn write(
        folder: &Path,
        config: &AdapterConfig,
        matrices: &[(String, &Tensor)],
        all_layers: &[String],
        step: u64,
    ) -> Result<()> {
        let mut layers = BTreeSet::new();
        for (name, _) in matrices {
            layers.insert(
                layer_of(name).ok_or_else(|| tensor_error(name, "it is no lora_A or lora_B"))?,
            );
        }
        // Tools such as vLLM expect the short names, which do if they pick the same layers.
        let short = BTreeSet::from_iter(layers.iter().map(|layer| last_part(layer)));
        let mut picked = all_layers.iter().filter(|layer| short.contains(last_part(layer)));
        let is_exact = picked.all(|layer| layers.contains(layer.as_str()));
        let whole_alpha = Some(config.alpha).filter(|alpha| alpha.fract() == 0.0 && *alpha < 1e15);
        let json = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": config.base.name,
            "revision": config.base.revision,
            "r": config.rank,
            "lora_alpha": whole_alpha.map_or(json!(config.alpha), |alpha| json!(alpha as u64)),
            "lora_dropout": config.dropout,
            "target_modules": if is_exact { short } else { layers },
            "fan_in_fan_out": config.is_transposed,
            "bias": "none",
            "inference_mode": true,
        });
        let stored = matrices.iter().map(|(name, tensor)| (Self::stored_name(name), *tensor));
        write_tensors(&folder.join(ADAPTER_WEIGHTS), stored, step)?;
        replace(&folder.join(ADAPTER_CONFIG), Some(format!("{json:#}\n").as_bytes()))
    }
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl Source for Adapter {
    fn value(&self, name: &str) -> Result<Option<String>> {
        self.tensors.value(name)
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        self.tensors.describe(name)
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        self.tensors.read(name, placement, bytes)
    }
}
