//! Checks a folder's safetensors against its architecture: none missing and none to spare.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::Checkpoint;
use dist_core::{Error, Result};
use dist_nn::{Lora, ModelOptions};

use super::network::{HEAD, Network};
use crate::adapter::Adapter;
use crate::files::{WEIGHTS, WEIGHTS_INDEX};
use crate::tensors::{Stored, Tensors, tensor_error};

/// The endings of tensors that old versions of `transformers` saved, and that follow from the sizes.
const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

/// The weights in `folder`, under the names of the network's parameters.
pub(super) fn open(folder: &Path, network: &Network) -> Result<Tensors> {
    let file = open_file(folder)?;
    let path = file.path().to_owned();
    matching(file, network).map_err(|error| Error::invalid(path.display(), error))
}

fn matching(file: Checkpoint, network: &Network) -> Result<Tensors> {
    let mut expected = network.shapes(&ModelOptions::default())?;
    let (embedding, is_tied) = network.embedding();
    // A tied head may be stored beside the embedding, or instead of it.
    expected.insert(HEAD.into(), expected[embedding].clone());
    let mut tensors = Tensors::new(file, |name, shape| {
        if DERIVED.iter().any(|ending| name.ends_with(ending)) {
            return Ok(None);
        }
        let own = network.own_name(name);
        let wanted = expected
            .get(&own)
            .ok_or_else(|| tensor_error(name, "config.json has no place for it"))?;
        Error::expect_equal(
            format_args!("shape of tensor `{name}`, by config.json"),
            &wanted[..],
            shape,
        )?;
        Ok(Some(own))
    })?;
    if is_tied {
        expected.remove(HEAD);
        tie_head(&mut tensors, embedding)?;
    }
    require_all(&tensors, &expected).map(|()| tensors)
}

fn require_all(tensors: &Tensors, expected: &BTreeMap<String, Vec<usize>>) -> Result<()> {
    match expected.keys().find(|name| !tensors.by_name.contains_key(*name)) {
        Some(name) => Err(tensor_error(name, "it is missing")),
        None => Ok(()),
    }
}

fn tie_head(tensors: &mut Tensors, embedding: &str) -> Result<()> {
    let Some(head) = tensors.by_name.remove(HEAD) else { return Ok(()) };
    let hash = |stored: &Stored| {
        let mut hash = blake3::Hasher::new();
        tensors.hash(stored, &mut hash).map(|()| hash.finalize())
    };
    match tensors.by_name.get(embedding) {
        None => _ = tensors.by_name.insert(embedding.into(), head),
        Some(embedding) if hash(embedding)? == hash(&head)? => {}
        Some(_) => {
            let reason = "it differs from the embedding; if that is intended, set \
                          tie_word_embeddings to false in config.json";
            return Err(tensor_error(HEAD, reason));
        }
    }
    Ok(())
}

fn open_file(folder: &Path) -> Result<Checkpoint> {
    // In the order in which transformers looks for them.
    let present = |names: [&'static str; 2]| names.into_iter().find(|it| folder.join(it).exists());
    if let Some(name) = present([WEIGHTS, WEIGHTS_INDEX]) {
        return Ok(Checkpoint::open(folder.join(name))?);
    }
    let reason = match present(["pytorch_model.bin", "pytorch_model.bin.index.json"]) {
        Some(pickle) => format!(
            "it has only {pickle}, and pickles are not read; transformers' save_pretrained writes {WEIGHTS}"
        ),
        None => format!("it has no {WEIGHTS}"),
    };
    Err(Error::invalid(folder.display(), reason))
}

/// An adapter's settings for `network`, and its matrices under the names of the network's parameters.
pub(super) fn fit(adapter: Adapter, network: &Network) -> Result<(Lora, Tensors)> {
    let config = adapter.config();
    let mut lora = Lora::new(config.rank);
    lora.alpha = config.alpha;
    lora.dropout = config.dropout;
    lora.targets = adapter.layers().into_iter().map(|layer| network.own_name(layer)).collect();
    let mut expected = network.shapes(&ModelOptions::default().with_lora(lora.clone()))?;
    expected.retain(|name, _| Lora::has(name));

    let mut tensors = adapter.tensors;
    let renamed =
        tensors.by_name.into_iter().map(|(name, stored)| (network.own_name(&name), stored));
    tensors.by_name = renamed.collect();
    for (name, stored) in &tensors.by_name {
        let what =
            format_args!("shape of tensor `{}`, by the rank and the base model", stored.name);
        let wanted = expected.get(name).map_or(&[][..], Vec::as_slice);
        Error::expect_equal(what, wanted, &stored.shape)?;
    }
    require_all(&tensors, &expected).map(|()| (lora, tensors))
}
