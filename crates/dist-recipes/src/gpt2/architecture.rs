//! A GPT-2's `config.json`, to and from [`Gpt`].

use dist_core::{Error, Result};
use dist_nn::{Activation, Gpt};
use serde_json::{Value, json};

use super::keys::Keys;

const CLASSES: [&str; 2] = ["GPT2LMHeadModel", "GPT2Model"];
const END_OF_TEXT: u32 = 50256;
const ACTIVATIONS: [(&str, Activation); 8] = [
    ("gelu_new", Activation::Gelu),
    ("gelu_pytorch_tanh", Activation::Gelu),
    ("gelu_python_tanh", Activation::Gelu),
    ("gelu_fast", Activation::Gelu),
    ("gelu_accurate", Activation::Gelu),
    ("gelu", Activation::ErfGelu),
    ("gelu_python", Activation::ErfGelu),
    ("relu", Activation::Relu),
];

/// What a `config.json` says.
#[derive(Clone)]
pub(crate) struct Architecture {
    pub(crate) gpt: Gpt,
    pub(super) keys: Keys,
}

impl Keys {
    fn refuse_other_models(&self) -> Result<()> {
        let unsupported = |key: &str, value: &dyn std::fmt::Display, instead: &str| {
            Err(Error::invalid(key, format_args!("{value} is not supported{instead}")))
        };
        let kind: Option<String> = self.get(&["model_type"], None)?;
        if let Some(kind) = kind.as_ref().filter(|kind| *kind != "gpt2") {
            return unsupported("model_type", &format_args!("`{kind}`"), ", only `gpt2`");
        }
        let classes: Vec<String> =
            self.get::<Option<_>>(&["architectures"], None)?.unwrap_or_default();
        if let Some(class) = classes.iter().find(|class| !CLASSES.contains(&class.as_str())) {
            let instead = ", only `GPT2LMHeadModel`";
            return unsupported("architectures", &format_args!("`{class}`"), instead);
        }
        if kind.is_none() && classes.is_empty() {
            return Err(Error::invalid("model_type", "it is missing, and must be `gpt2`"));
        }
        for (key, plain) in [
            ("add_cross_attention", json!(false)),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("pruned_heads", json!({})),
            ("auto_map", json!(null)),
            ("quantization_config", json!(null)),
        ] {
            if let Some(value) = self.0.get(key).filter(|&value| *value != plain) {
                return unsupported(key, value, "");
            }
        }
        Ok(())
    }

    fn activation(&self) -> Result<Activation> {
        let name: String = self.get(&["activation_function"], "gelu_new".into())?;
        let known = ACTIVATIONS.iter().find(|(known, _)| *known == name);
        known.map(|&(_, activation)| activation).ok_or_else(|| {
            let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
            let reason = format_args!("`{name}` is not supported, only {names}");
            Error::invalid("activation_function", reason)
        })
    }
}

impl Architecture {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let keys = Keys::parse(text)?;
        keys.refuse_other_models()?;
        let mut gpt = Gpt::tiny();
        gpt.vocabulary = keys.get(&["vocab_size"], 50257)?;
        gpt.blocks = keys.get(&["num_hidden_layers", "n_layer"], 12)?;
        gpt.heads = keys.get(&["num_attention_heads", "n_head"], 12)?;
        gpt.width = keys.get(&["hidden_size", "n_embd"], 768)?;
        gpt.context = keys.get(&["max_position_embeddings", "n_positions"], 1024)?;
        gpt.hidden = keys.get(&["n_inner"], None)?;
        gpt.activation = keys.activation()?;
        gpt.epsilon = keys.get(&["layer_norm_epsilon"], 1e-5)?;
        gpt.tied = keys.get(&["tie_word_embeddings"], true)?;
        gpt.dropout = keys.get(&["resid_pdrop"], 0.1)?;
        gpt.embedding_dropout = Some(keys.get(&["embd_pdrop"], 0.1)?);
        gpt.attention_dropout = keys.get(&["attn_pdrop"], 0.1)?;
        gpt.validate(1)?;
        Ok(Self { gpt, keys })
    }

    /// The keys, with GPT-2's own first and last token where the file leaves them out.
    pub(super) fn keys_with_default_tokens(&self) -> Keys {
        let mut keys = self.keys.clone();
        for name in ["bos_token_id", "eos_token_id"] {
            keys.0.entry(name).or_insert(END_OF_TEXT.into());
        }
        keys
    }

    /// That of `gpt-tiny` at any size.
    pub(crate) fn over_bytes(gpt: &Gpt) -> Result<Self> {
        gpt.validate(1)?;
        let keys = json!({
            "model_type": "gpt2",
            "vocab_size": gpt.vocabulary,
            "n_layer": gpt.blocks,
            "n_head": gpt.heads,
            "n_embd": gpt.width,
            "n_positions": gpt.context,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": gpt.epsilon,
            "resid_pdrop": gpt.dropout,
            "embd_pdrop": gpt.dropout,
            "attn_pdrop": 0.0,
            "bos_token_id": null,
            "eos_token_id": null,
        });
        Self::parse(&keys.to_string())
    }

    /// The `config.json` of an export: every key that was read, but for how the weights are stored.
    pub(crate) fn to_json(&self) -> String {
        let mut keys = self.keys.0.clone();
        keys.retain(|key, _| !["torch_dtype", "transformers_weights"].contains(&key.as_str()));
        keys.insert("dtype".into(), "float32".into());
        keys.insert("model_type".into(), "gpt2".into());
        keys.insert("architectures".into(), json!([CLASSES[0]]));
        format!("{:#}\n", Value::Object(keys))
    }
}
