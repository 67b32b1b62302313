//! The export: the trained weights as safetensors, and what else loading them takes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_ckpt::Checkpoint;
use dist_ckpt::files::{exists, is_folder};
use dist_core::state::Restore;
use dist_core::{Error, Result};
use dist_hf::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, WEIGHTS_INDEX};
use dist_hf::{Adapter, Description, WholeWeights, exported_step, write_tensors};
use dist_log::streams::FileId;
use dist_nn::Lora;

use crate::Recipe;
use crate::paths::{is_on_store, newest_step};

/// Whether the export is the adapters alone.
fn is_adapter(recipe: &Recipe) -> bool {
    !recipe.config.merge && recipe.data.language().is_some_and(|it| it.model.lora.is_some())
}

/// Whether the export needs the parameter of this name.
pub(crate) fn needs(recipe: &Recipe, name: &str) -> bool {
    !is_adapter(recipe) || Lora::has(name)
}

/// Writes `weights` to `folder`, and for a language model all else that loading them takes.
pub(crate) fn write(
    recipe: &Recipe,
    weights: &mut WholeWeights,
    step: u64,
    folder: &Path,
) -> Result<()> {
    // The run may have taken days, in which the folder was removed or given to another model.
    check(recipe, folder)?;
    let dtype = recipe.config.export_precision.dtype();
    let Some(model) = recipe.data.language().map(|language| &language.model) else {
        let mut rounded = WholeWeights::default();
        for (name, tensor) in weights.iter() {
            rounded.insert(name, tensor.shape(), tensor.as_slice()?, dtype)?;
        }
        let tensors = rounded.iter().map(|(name, tensor)| (name.clone(), tensor));
        return write_tensors(&folder.join(WEIGHTS), tensors, step);
    };
    let adapter = model.lora.as_ref().zip(model.pretrained.as_ref().map(|it| it.base()));
    match adapter.filter(|_| is_adapter(recipe)) {
        Some(adapter) => weights.export_adapter(folder, &model.description, adapter, dtype, step),
        None => weights.export(folder, &model.description, model.lora.as_ref(), dtype, step),
    }
}

/// The shape of each tensor of the export, by its name there.
fn shapes(recipe: &Recipe) -> Result<BTreeMap<String, Vec<usize>>> {
    let is_adapter = is_adapter(recipe);
    let rename = |name: String| match recipe.data.language() {
        Some(language) if is_adapter => {
            Adapter::stored_name(&language.model.network.exported_name(&name))
        }
        Some(language) => language.model.network.exported_name(&name),
        None => name,
    };
    let own = recipe.parameters()?.into_iter().filter(|(name, _)| Lora::has(name) == is_adapter);
    Ok(own.map(|(name, spec)| (rename(name), spec.shape)).collect())
}

/// The size of the exported weights.
pub(crate) fn bytes(recipe: &Recipe) -> Result<u64> {
    let weights: usize =
        shapes(recipe)?.values().map(|shape| shape.iter().product::<usize>()).sum();
    Ok((weights * recipe.config.export_precision.dtype().size()) as u64)
}

/// Fails unless `folder` holds no model, or an earlier export of this one.
pub(super) fn check(recipe: &Recipe, folder: &Path) -> Result<()> {
    let refuse = |reason: std::fmt::Arguments<'_>| {
        let what = format_args!("export {}", folder.display());
        Err(Error::invalid(what, format_args!("{reason}, so name another folder")))
    };
    if !is_folder(folder)? {
        return Ok(());
    }
    let ckpt = recipe.config.ckpt.as_deref();
    let is_ckpt = ckpt.is_some_and(|ckpt| match is_on_store(folder) {
        true => ckpt == folder,
        false => FileId::at(ckpt) == FileId::at(folder),
    });
    if !is_ckpt && newest_step(folder)?.is_some() {
        return refuse(format_args!("it holds the checkpoints of another run"));
    }
    if recipe.data.language().is_some_and(|it| it.model.is_built_on(folder)) {
        return refuse(format_args!("it has the model that this run starts from"));
    }
    let (own, others) = match is_adapter(recipe) {
        true => ([ADAPTER_WEIGHTS; 2], [WEIGHTS, WEIGHTS_INDEX, CONFIG]),
        false => ([WEIGHTS, WEIGHTS_INDEX], [ADAPTER_WEIGHTS, ADAPTER_CONFIG, "adapter_model.bin"]),
    };
    let side_files = || Description::file_names().chain([ADAPTER_CONFIG]);
    for name in side_files().chain(own) {
        if is_folder(&folder.join(name))? {
            return refuse(format_args!("its {name} is a folder"));
        }
    }
    let pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
    if let Some(other) = present(folder, others.into_iter().chain(pickles))? {
        return refuse(format_args!("{} is another model", other.display()));
    }
    let Some(path) = present(folder, own)? else {
        let other = present(folder, side_files())?.filter(|_| recipe.data.language().is_some());
        return other.map_or(Ok(()), |path| {
            let reason =
                format_args!("the export would overwrite it, and no {} lies beside it", own[0]);
            Err(Error::invalid(path.display(), reason))
        });
    };
    let there = match Checkpoint::open(&path) {
        Ok(there) => there,
        Err(error) => return refuse(format_args!("it may hold another model ({error})")),
    };
    let theirs = there.tensors().map(|it| (it.name.to_owned(), it.shape.to_vec()));
    if BTreeMap::from_iter(theirs) != shapes(recipe)? {
        return refuse(format_args!("{} is another model", path.display()));
    }
    // A model that is fine-tuned has the shapes of every copy and relative of it from a hub.
    let is_an_export = exported_step(&there).is_some()
        || recipe.config.init.is_none()
        || ckpt.is_some_and(was_begun_unmarked);
    if !is_an_export {
        return refuse(format_args!("{} is another model of the same size", path.display()));
    }
    Ok(())
}

/// The first of these files that `folder` has.
fn present<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<Option<PathBuf>> {
    for path in names.into_iter().map(|name| folder.join(name)) {
        if exists(&path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// Whether the first release began the run in `ckpt`. Its exports name no step, and its command
/// must still resume.
fn was_begun_unmarked(ckpt: &Path) -> bool {
    Checkpoint::open(ckpt).is_ok_and(|newest| {
        crate::state::marks_exports(&Restore::new(&newest)).is_ok_and(|marks| !marks)
    })
}
