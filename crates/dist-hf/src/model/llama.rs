//! The `config.json` of each family of Llama's kind, as `transformers` 4 and 5 write it.

use dist_core::{Error, Result};
use dist_nn::{Llama, Rope, RopeScaling};
use serde_json::{Map, Value, json};

use crate::keys::Keys;

/// When a family's linear layers of one kind have biases.
#[derive(Clone, Copy)]
enum Bias {
    Never,
    Always,
    If(&'static str),
}

/// Which of a family's blocks have a sliding window, unless `layer_types` says.
#[derive(Clone, Copy, PartialEq)]
enum Windows {
    Never,
    All,
    /// Those from `max_window_layers` on, if `use_sliding_window` is set.
    Later,
}

/// How one family differs from the others. The sizes are its class's defaults.
pub(super) struct Family {
    vocabulary: usize,
    hidden: usize,
    context: usize,
    key_value_heads: Option<usize>,
    head_width: Option<usize>,
    query_key_value_bias: Bias,
    output_bias: Bias,
    feed_forward_bias: Bias,
    query_key_norms: bool,
    windows: Windows,
}

pub(super) const LLAMA: Family = Family {
    vocabulary: 32_000,
    hidden: 11_008,
    context: 2048,
    key_value_heads: None,
    head_width: None,
    query_key_value_bias: Bias::If("attention_bias"),
    output_bias: Bias::If("attention_bias"),
    feed_forward_bias: Bias::If("mlp_bias"),
    query_key_norms: false,
    windows: Windows::Never,
};

pub(super) const MISTRAL: Family = Family {
    hidden: 14_336,
    context: 131_072,
    key_value_heads: Some(8),
    query_key_value_bias: Bias::Never,
    output_bias: Bias::Never,
    feed_forward_bias: Bias::Never,
    windows: Windows::All,
    ..LLAMA
};

pub(super) const QWEN2: Family = Family {
    vocabulary: 151_936,
    hidden: 22_016,
    context: 32_768,
    key_value_heads: Some(32),
    query_key_value_bias: Bias::Always,
    windows: Windows::Later,
    ..MISTRAL
};

pub(super) const QWEN3: Family = Family {
    head_width: Some(128),
    query_key_value_bias: Bias::If("attention_bias"),
    output_bias: Bias::If("attention_bias"),
    query_key_norms: true,
    ..QWEN2
};

pub(super) fn parse(keys: &Keys, family: &Family) -> Result<Llama> {
    keys.require_plain([
        ("rope_interleaved", json!(false)),
        ("is_causal", json!(true)),
        ("per_layer_config", json!({})),
    ])?;
    let activation: String = keys.get(&["hidden_act"], "silu".into())?;
    if !["silu", "swish"].contains(&activation.as_str()) {
        let reason = format_args!("`{activation}` is not supported, only `silu`");
        return Err(Error::invalid("hidden_act", reason));
    }
    let has = |bias| match bias {
        Bias::Never => Ok(false),
        Bias::Always => Ok(true),
        Bias::If(key) => keys.get(&[key], false),
    };
    let mut llama = Llama::tiny();
    llama.vocabulary = keys.get(&["vocab_size"], family.vocabulary)?;
    llama.blocks = keys.get(&["num_hidden_layers"], 32)?;
    llama.width = keys.get(&["hidden_size"], 4096)?;
    llama.hidden = keys.get(&["intermediate_size"], family.hidden)?;
    llama.heads = keys.get(&["num_attention_heads"], 32)?;
    llama.key_value_heads =
        keys.get(&["num_key_value_heads"], family.key_value_heads)?.unwrap_or(llama.heads);
    llama.head_width =
        keys.get(&["head_dim"], family.head_width)?.unwrap_or(llama.width / llama.heads.max(1));
    llama.context = keys.get(&["max_position_embeddings"], family.context)?;
    llama.rope = rope(keys, llama.context)?;
    llama.query_key_value_bias = has(family.query_key_value_bias)?;
    llama.output_bias = has(family.output_bias)?;
    llama.feed_forward_bias = has(family.feed_forward_bias)?;
    llama.query_key_norms = family.query_key_norms;
    llama.epsilon = keys.get(&["rms_norm_eps"], 1e-6)?;
    llama.tied = keys.get(&["tie_word_embeddings"], false)?;
    llama.attention_dropout = keys.get(&["attention_dropout"], None)?.unwrap_or(0.0);
    // Before anything is made per block, since their number may be absurd.
    llama.validate(1)?;
    llama.windows = windows(keys, family.windows, llama.blocks)?;
    // PyTorch counts a negative index from the end, and the first Llama's file has −1.
    let padding: Option<i64> = keys.get(&["pad_token_id"], None)?;
    let padding =
        padding.map(|token| if token < 0 { token + llama.vocabulary as i64 } else { token });
    llama.padding = padding.and_then(|token| u32::try_from(token).ok());
    llama.validate(1)?;
    Ok(llama)
}

fn windows(keys: &Keys, rule: Windows, blocks: usize) -> Result<Vec<Option<usize>>> {
    const KEY: &str = "layer_types";
    let first = match rule {
        Windows::Never => return Ok(Vec::new()),
        Windows::All => Some(0),
        Windows::Later if keys.get(&["use_sliding_window"], false)? => {
            Some(keys.get(&["max_window_layers"], 28)?)
        }
        Windows::Later => None,
    };
    let window: Option<usize> =
        keys.get(&["sliding_window"], Some(4096))?.filter(|_| first.is_some());
    let Some(types) = keys.get::<Option<Vec<String>>>(&[KEY], None)? else {
        return Ok((0..blocks).map(|block| window.filter(|_| Some(block) >= first)).collect());
    };
    Error::expect_equal("length of layer_types", blocks, types.len())?;
    let of_type = |kind: &String| match (kind.as_str(), window) {
        ("full_attention", _) => Ok(None),
        ("sliding_attention", Some(_)) => Ok(window),
        ("sliding_attention", None) => {
            Err(Error::invalid(KEY, "it has `sliding_attention`, and no sliding_window is in use"))
        }
        _ => Err(Error::invalid(KEY, format_args!("`{kind}` is not supported"))),
    };
    types.iter().map(of_type).collect()
}

/// `transformers` 4 writes `rope_theta` and `rope_scaling`, and version 5 `rope_parameters`.
fn rope(keys: &Keys, context: usize) -> Result<Rope> {
    let has_scaling =
        keys.0.get("rope_scaling").is_some_and(|it| ![json!(null), json!({})].contains(it));
    let name = if has_scaling { "rope_scaling" } else { "rope_parameters" };
    let mut own = keys.get::<Option<Map<String, Value>>>(&[name], None)?.unwrap_or_default();
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = keys.0.get(key) {
            own.entry(key).or_insert(value.clone());
        }
    }
    own.extend(
        keys.0
            .get_key_value("original_max_position_embeddings")
            .map(|(key, value)| (key.clone(), value.clone())),
    );
    own.retain(|_, value| !value.is_null());
    rope_of(&Keys(own), context as f64).map_err(|error| Error::invalid(name, error))
}

fn rope_of(keys: &Keys, context: f64) -> Result<Rope> {
    const KNOWN: [&str; 15] = [
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "factor",
        "finetuned",
        "high_freq_factor",
        "low_freq_factor",
        "mscale",
        "mscale_all_dim",
        "original_max_position_embeddings",
        "partial_rotary_factor",
        "rope_theta",
        "rope_type",
        "truncate",
        "type",
    ];
    let number = |key: &str| keys.get::<Option<f64>>(&[key], None);
    let needed = |key: &str| number(key)?.ok_or_else(|| Error::invalid(key, "it is missing"));
    let original_context = number("original_max_position_embeddings")?.unwrap_or(context);
    let kind: String = keys.get(&["rope_type", "type"], "default".into())?;
    let scaling = match kind.as_str() {
        // A dynamic scaling begins only past the model's longest sequence, which is never run.
        "default" | "dynamic" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: needed("factor")? },
        "llama3" => RopeScaling::Llama3 {
            factor: needed("factor")?,
            original_context,
            low_turns: needed("low_freq_factor")?,
            high_turns: needed("high_freq_factor")?,
        },
        "yarn" => {
            let factor = number("factor")?.unwrap_or(context / original_context);
            let given = |key| number(key).map(|value| value.filter(|&value| value != 0.0));
            let sharpening = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
            let derived = match given("mscale")?.zip(given("mscale_all_dim")?) {
                Some((own, all)) => sharpening(own) / sharpening(all),
                None => sharpening(1.0),
            };
            RopeScaling::Yarn {
                factor,
                original_context,
                low_turns: given("beta_slow")?.unwrap_or(1.0),
                high_turns: given("beta_fast")?.unwrap_or(32.0),
                truncate: keys.get(&["truncate"], true)?,
                attention_factor: number("attention_factor")?.unwrap_or(derived),
            }
        }
        _ => {
            let reason = format_args!(
                "`{kind}` is not supported, only default, dynamic, linear, llama3 and yarn"
            );
            return Err(Error::invalid("rope_type", reason));
        }
    };
    if let Some(key) = keys.0.keys().find(|key| !KNOWN.contains(&key.as_str())) {
        return Err(Error::invalid(key, "it is not supported"));
    }
    if let Some(share) = number("partial_rotary_factor")?.filter(|&share| share != 1.0) {
        return Err(Error::invalid(
            "partial_rotary_factor",
            format_args!("{share} is not supported"),
        ));
    }
    Ok(Rope { theta: number("rope_theta")?.unwrap_or(10_000.0), scaling })
}
