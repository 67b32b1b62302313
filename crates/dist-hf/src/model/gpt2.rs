//! A GPT-2's `config.json`, to and from [`Gpt`].

use dist_core::{Error, Result};
use dist_nn::{Activation, Gpt};
use serde_json::{Value, json};

use crate::keys::Keys;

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

pub(super) fn parse(keys: &Keys) -> Result<Gpt> {
    keys.require_plain([
        ("scale_attn_weights", json!(true)),
        ("scale_attn_by_inverse_layer_idx", json!(false)),
    ])?;
    let mut gpt = Gpt::tiny();
    gpt.vocabulary = keys.get(&["vocab_size"], 50257)?;
    gpt.blocks = keys.get(&["num_hidden_layers", "n_layer"], 12)?;
    gpt.heads = keys.get(&["num_attention_heads", "n_head"], 12)?;
    gpt.width = keys.get(&["hidden_size", "n_embd"], 768)?;
    gpt.context = keys.get(&["max_position_embeddings", "n_positions"], 1024)?;
    gpt.hidden = keys.get(&["n_inner"], None)?;
    gpt.activation = activation(keys)?;
    gpt.epsilon = keys.get(&["layer_norm_epsilon"], 1e-5)?;
    gpt.tied = keys.get(&["tie_word_embeddings"], true)?;
    gpt.dropout = keys.get(&["resid_pdrop"], 0.1)?;
    gpt.embedding_dropout = Some(keys.get(&["embd_pdrop"], 0.1)?);
    gpt.attention_dropout = keys.get(&["attn_pdrop"], 0.1)?;
    gpt.validate(1)?;
    Ok(gpt)
}

fn activation(keys: &Keys) -> Result<Activation> {
    let name: String = keys.get(&["activation_function"], "gelu_new".into())?;
    let known = ACTIVATIONS.iter().find(|(known, _)| *known == name);
    known.map(|&(_, activation)| activation).ok_or_else(|| {
        let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
        let reason = format_args!("`{name}` is not supported, only {names}");
        Error::invalid("activation_function", reason)
    })
}

/// The `config.json` of `gpt-tiny` at any size.
pub(super) fn over_bytes(gpt: &Gpt) -> Value {
    json!({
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
    })
}
