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

/// The base model that a LoRA adapter belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Base {
    /// The base model's folder, or its name on the hub (`base_model_name_or_path`).
    pub name: String,
    /// The base model's commit, branch or tag, if it is on the hub.
    pub revision: Option<String>,
}

/// The settings of a LoRA adapter, as PEFT's `adapter_config.json` has them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdapterConfig {
    /// The model that the adapter belongs to.
    pub base: Base,
    /// The adapter's rank, which is the width between each layer's two matrices (`r`).
    pub rank: usize,
    /// The scale of the adapter, whose output is multiplied by `alpha ÷ rank`. It is `lora_alpha`,
    /// or for a rank-stabilised adapter `lora_alpha` × √rank, which has the same effect.
    pub alpha: f64,
    /// The probability of dropout on each adapter's input while training (`lora_dropout`).
    pub dropout: f64,
    /// Whether the base model stores its weights as `[inputs, outputs]`, as GPT-2 does
    /// (`fan_in_fan_out`).
    pub is_transposed: bool,
}

impl AdapterConfig {
    /// Creates the settings of an adapter with no dropout, for weights in the layout of PyTorch's
    /// `nn.Linear`.
    pub fn new(base: Base, rank: usize, alpha: f64) -> Self {
        Self { base, rank, alpha, dropout: 0.0, is_transposed: false }
    }

    /// Reads the `adapter_config.json` in `folder`, or returns `None` if there is none. A setting
    /// that would change the result and is not implemented, such as `use_dora`, is an error that
    /// names it.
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

/// A LoRA adapter in a PEFT folder, open for reading. As a [`Source`] it gives its matrices in f32,
/// under names such as `model.layers.0.self_attn.q_proj.lora_A.weight`.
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
    /// Opens a folder that PEFT's `save_pretrained` or [`Adapter::write`] wrote. It fails if that
    /// has any tensor other than the `lora_A` and `lora_B` of linear layers.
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

    /// Returns the settings from the adapter's `adapter_config.json`.
    pub fn config(&self) -> &AdapterConfig {
        &self.config
    }

    /// Returns the whole names of the linear layers that are adapted.
    pub fn layers(&self) -> BTreeSet<&str> {
        self.tensors.by_name.keys().filter_map(|name| layer_of(name)).collect()
    }

    /// Returns the training step that the adapter is from, or `None` unless distkit exported it.
    pub fn step(&self) -> Option<u64> {
        exported_step(&self.tensors.file)
    }

    /// Returns the name that a matrix such as `model.layers.0.mlp.up_proj.lora_B.weight` has in
    /// PEFT's file, which puts `base_model.model.` before it.
    pub fn stored_name(matrix: &str) -> String {
        format!("{PREFIX}{matrix}")
    }

    /// Writes an adapter as a folder that PEFT loads, noting the training `step`. `matrices` have
    /// names such as `model.layers.0.self_attn.q_proj.lora_A.weight`; one that is no `lora_A` or
    /// `lora_B` is an error. `all_layers` are the names of the model's linear layers, adapted or
    /// not.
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
