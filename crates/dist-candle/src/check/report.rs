//! What the check says. candle does not record which operation made a constant, so the one to blame
//! is told from the names of the weights around the cut.

use std::collections::BTreeMap;

use super::Leaf;

/// The most kinds of name that a message lists.
const LISTED: usize = 6;

const REMEDY: &str = "Put `use dist_candle::nn as candle_nn;` at the top of each file of the model. \
    That gives a backward pass to RmsNorm, LayerNorm, softmax_last_dim, rope, rope_i, rope_thd and \
    sdpa, which have none in candle. Use that sdpa for flash attention, dequantize a QMatMul, and \
    train without a KvCache. If a `detach` is meant, write `dist_candle::stop_gradient` for it.";

pub(super) const RANDOM: &str = "two passes over one micro-batch differ. candle's own dropout \
    does that, and the one in dist_candle::nn does not";

pub(super) const MAX_POOL: &str = "candle's max_pool2d gives the layers before it too small a \
    gradient, a quarter for a window of 2, so they were not checked. \
    `dist_candle::nn::ops::max_pool2d` gives the right one.";

const RMS_NORM: &str = "candle_nn::RmsNorm or ops::rms_norm";
const LAYER_NORM: &str = "candle_nn::LayerNorm or ops::layer_norm";
const ANY_NORM: &str = "a fused RmsNorm or LayerNorm, or else a QMatMul or a `detach`";
const SCORES: &str = "ops::softmax_last_dim or a rotary_emb::rope";
const ATTENTION: &str = "ops::sdpa, flash attention or a KvCache, or else a fused norm after it";
const ANY_ATTENTION: &str =
    "ops::softmax_last_dim or a rotary_emb::rope, or else sdpa or a KvCache";

const QUERIES_AND_KEYS: [&str; 8] = ["q", "k", "q_proj", "k_proj", "wq", "wk", "query", "key"];
const VALUES: [&str; 4] = ["v", "v_proj", "wv", "value"];
const FUSED: [&str; 5] = ["qkv", "qkv_proj", "wqkv", "c_attn", "query_key_value"];

pub(super) fn not_checked(subject: &str, cause: &str) -> String {
    format!("the gradient of {subject} was not checked: {cause}. {REMEDY}")
}

pub(super) fn unreached(leaves: &[Leaf], unreached: &[usize]) -> String {
    let unreached = Vec::from_iter(unreached.iter().map(|&number| &leaves[number]));
    let mut kinds = BTreeMap::new();
    for leaf in &unreached {
        *kinds.entry(kind(&leaf.name)).or_insert(0) += 1;
    }
    let listed = kinds.iter().take(LISTED).map(|(kind, count)| match count {
        1 => format!("`{kind}`"),
        _ => format!("{count} × `{kind}`"),
    });
    let list =
        Vec::from_iter(listed).join(", ") + if kinds.len() > LISTED { " and more" } else { "" };
    format!(
        "{} of its {} trained tensors get no gradient, though they change the result: {list}. {} {REMEDY}",
        unreached.len(),
        leaves.len(),
        blame(&unreached),
    )
}

pub(super) fn wrong(share: f64, last: &Leaf, next: Option<&Leaf>) -> String {
    let until = next.map_or("the result".into(), |next| format!("`{}`", next.name));
    let (likely, other) = if is_before_attention(last) {
        (ANY_ATTENTION, ANY_NORM)
    } else {
        (ANY_NORM, ANY_ATTENTION)
    };
    format!(
        "it is {:.0}% off from how the result changes. The last cut lies between `{}` and {until}. \
         The likely cause is {likely}; if there is none, look for {other}. {REMEDY}",
        100.0 * share,
        last.name,
    )
}

/// Whether it belongs to a layer that makes queries, keys or values.
fn is_before_attention(leaf: &Leaf) -> bool {
    let mut names = QUERIES_AND_KEYS.iter().chain(&VALUES).chain(&FUSED);
    names.any(|name| leaf.name.split('.').any(|part| part == *name))
}

/// A name with `*` for each number in its path, if it has others beside it.
fn kind(name: &str) -> String {
    let is_number = |part: &str| name.contains('.') && part.parse::<usize>().is_ok();
    Vec::from_iter(name.split('.').map(|part| if is_number(part) { "*" } else { part })).join(".")
}

/// A sentence on where these leaves lose their gradient, and to what.
fn blame(unreached: &[&Leaf]) -> String {
    let is_norm = |leaf: &&&Leaf| {
        let is_named = |part: &str| part.to_lowercase().contains("norm") || part.starts_with("ln");
        leaf.var.rank() == 1 && leaf.name.split('.').any(is_named)
    };
    // Of several, the one with the shortest path is most likely the last before the loss.
    let norm = unreached.iter().filter(is_norm).min_by_key(|leaf| leaf.name.len());
    let module_with = |parts: &[&str]| {
        unreached.iter().find_map(|leaf| {
            let path = Vec::from_iter(leaf.name.split('.'));
            Some(path[..path.iter().position(|part| parts.contains(part))?].join("."))
        })
    };
    // With LoRA a norm's own weight is frozen, so it is the other layers that give a norm away.
    let is_only_attention = unreached.iter().all(|leaf| is_before_attention(leaf));
    let (place, cause) = if let Some(norm) = norm {
        let module = norm.name.rsplit_once('.').map_or(&*norm.name, |(module, _)| module);
        let biases = [format!("{module}.bias"), format!("{module}.beta")];
        let has_bias = unreached.iter().any(|leaf| biases.contains(&leaf.name));
        (module.to_owned(), if has_bias { LAYER_NORM } else { RMS_NORM })
    } else if let Some(module) = module_with(&VALUES).filter(|_| is_only_attention) {
        (module, ATTENTION)
    } else if let Some(module) = module_with(&QUERIES_AND_KEYS).filter(|_| is_only_attention) {
        (module, SCORES)
    } else {
        return format!("The cut comes after them, and its likely cause is {ANY_NORM}.");
    };
    let place =
        if place.is_empty() { "the attention".into() } else { format!("`{}`", kind(&place)) };
    format!("It is cut in {place}, most likely by {cause}.")
}
