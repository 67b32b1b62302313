//! Either kind of language model, behind one set of calls.

use std::collections::BTreeMap;

use dist_core::{Layer, Result, Weights};
use dist_nn::{Decoder, Gpt, Llama, ModelOptions};

const GPT2_PREFIX: &str = "transformer.";
pub(super) const HEAD: &str = "lm_head.weight";

/// A language model's sizes, from which its layers are built.
#[derive(Clone, Debug, PartialEq)]
pub enum Network {
    /// A model with GPT-2's architecture.
    Gpt2(Gpt),
    /// A model with Llama's architecture: Llama, Mistral, Qwen2 or Qwen3.
    Llama(Llama),
}

impl Network {
    /// Returns the number of different tokens (`vocab_size`).
    pub fn vocabulary(&self) -> usize {
        match self {
            Self::Gpt2(gpt) => gpt.vocabulary,
            Self::Llama(llama) => llama.vocabulary,
        }
    }

    /// Returns the length of the longest sequence that the model takes, in tokens.
    pub fn context(&self) -> usize {
        match self {
            Self::Gpt2(gpt) => gpt.context,
            Self::Llama(llama) => llama.context,
        }
    }

    /// Fails if a setting is out of range, or if the blocks cannot be split among `ranks`
    /// tensor-parallel ranks.
    pub fn validate(&self, ranks: usize) -> Result<()> {
        match self {
            Self::Gpt2(gpt) => gpt.validate(ranks),
            Self::Llama(llama) => llama.validate(ranks),
        }
    }

    /// Builds the model's layers, which hold no weights, with the LoRA adapters or the tensor
    /// parallelism that `options` asks for.
    pub fn layers(&self, options: &ModelOptions) -> Result<Vec<Box<dyn Layer>>> {
        match self {
            Self::Gpt2(gpt) => gpt.layers_with(options),
            Self::Llama(llama) => llama.layers_with(options),
        }
    }

    /// Returns the whole shape of each parameter of the model that `options` builds, by the
    /// parameter's name.
    pub fn shapes(&self, options: &ModelOptions) -> Result<BTreeMap<String, Vec<usize>>> {
        let layers = self.layers(options)?;
        Ok(layers
            .iter()
            .flat_map(|layer| layer.parameters())
            .map(|it| (it.name, it.shape))
            .collect())
    }

    /// Creates a decoder for generating text, at the start of a sequence. `find` gives a
    /// parameter's weights by its name; one that is missing or of the wrong size is an error.
    pub fn decoder<'a>(
        &self,
        options: &ModelOptions,
        find: impl Fn(&str) -> Option<Weights<'a>>,
    ) -> Result<Decoder<'a>> {
        match self {
            Self::Gpt2(gpt) => Decoder::of_gpt(gpt, options, find),
            Self::Llama(llama) => Decoder::of_llama(llama, options, find),
        }
    }

    /// Returns the name that the parameter `name` has in `transformers`' model with a head. Only
    /// GPT-2's differ: all but `lm_head.weight` gain the prefix `transformer.`.
    pub fn exported_name(&self, name: &str) -> String {
        match self {
            Self::Gpt2(_) if name != HEAD => format!("{GPT2_PREFIX}{name}"),
            _ => name.to_owned(),
        }
    }

    /// The reverse of [`Network::exported_name`], for a model that was saved without its head too.
    pub(super) fn own_name(&self, name: &str) -> String {
        match self {
            Self::Gpt2(_) => name.strip_prefix(GPT2_PREFIX).unwrap_or(name).to_owned(),
            Self::Llama(_) if name.starts_with("model.") || name.starts_with("lm_head.") => {
                name.to_owned()
            }
            Self::Llama(_) => format!("model.{name}"),
        }
    }

    /// The name of the embedding's weight, and whether that is the head's too.
    pub(super) fn embedding(&self) -> (&'static str, bool) {
        match self {
            Self::Gpt2(gpt) => ("wte.weight", gpt.tied),
            Self::Llama(llama) => ("model.embed_tokens.weight", llama.tied),
        }
    }
}
