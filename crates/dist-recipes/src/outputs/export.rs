//! The export: the trained weights as safetensors, and what else loading them takes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dist_ckpt::{Checkpoint, SaveOptions};
use dist_core::state::{Placement, Restore, Snapshot};
use dist_core::{Error, Result};
use dist_log::streams::FileId;

use crate::Recipe;
use crate::gpt2::export::side_files;
use crate::gpt2::{WEIGHTS_FILE, exported_name};
use crate::paths::newest_step;
use crate::sample::Weights;
use crate::shapes::shapes;

/// The value that says which step the weights are from, and so also that a run exported them.
const STEP: &str = "step";

/// Writes `weights` to `folder`, and for a GPT all else that `transformers` needs to load them.
pub(crate) fn write(recipe: &Recipe, weights: &Weights, step: u64, folder: &Path) -> Result<()> {
    // The run may have taken days, in which the folder was removed or given to another model.
    check(recipe, folder)?;
    std::fs::create_dir_all(folder).map_err(crate::at_path(folder))?;
    let shapes = shapes(&recipe.layers(None)?);
    let mut snapshot = Snapshot::default();
    for (name, values) in weights {
        snapshot.tensor(
            &name_in_export(recipe, name),
            &shapes[name],
            Placement::Replicated,
            values,
        )?;
    }
    // Hugging Face's loaders ask for this.
    snapshot.value("format", "pt")?;
    snapshot.value(STEP, &step)?;
    SaveOptions::new().save_snapshot(folder.join(WEIGHTS_FILE), &snapshot)?;
    recipe.data.language().map_or(Ok(()), |language| language.description.write(folder))
}

fn name_in_export(recipe: &Recipe, name: &str) -> String {
    recipe.data.language().map_or(name.to_owned(), |_| exported_name(name))
}

/// Fails unless `folder` holds no model, or an earlier export of this one.
pub(super) fn check(recipe: &Recipe, folder: &Path) -> Result<()> {
    let refuse = |reason: std::fmt::Arguments<'_>| {
        let what = format_args!("export {}", folder.display());
        Err(Error::invalid(what, format_args!("{reason}, so name another folder")))
    };
    if !folder.is_dir() {
        return Ok(());
    }
    let ckpt = recipe.config.ckpt.as_deref().filter(|ckpt| ckpt.is_dir());
    let is_ckpt = ckpt.is_some_and(|ckpt| FileId::at(ckpt) == FileId::at(folder));
    if !is_ckpt && newest_step(folder)?.is_some() {
        return refuse(format_args!("it holds the checkpoints of another run"));
    }
    if let Some(name) = side_files().chain([WEIGHTS_FILE]).find(|it| folder.join(it).is_dir()) {
        return refuse(format_args!("its {name} is a folder"));
    }
    if let Some(pickle) = present(folder, ["pytorch_model.bin", "pytorch_model.bin.index.json"]) {
        return refuse(format_args!("{} is another model", pickle.display()));
    }
    let Some(path) = present(folder, [WEIGHTS_FILE, "model.safetensors.index.json"]) else {
        let other = present(folder, side_files()).filter(|_| recipe.data.language().is_some());
        return other.map_or(Ok(()), |path| {
            let reason =
                format_args!("the export would overwrite it, and no {WEIGHTS_FILE} lies beside it");
            Err(Error::invalid(path.display(), reason))
        });
    };
    let there = match Checkpoint::open(&path) {
        Ok(there) => there,
        Err(error) => return refuse(format_args!("it may hold another model ({error})")),
    };
    let theirs = there.tensors().map(|it| (it.name.to_owned(), it.shape.to_vec()));
    let ours = shapes(&recipe.layers(None)?).into_iter();
    let ours = ours.map(|(name, shape)| (name_in_export(recipe, &name), shape));
    if BTreeMap::from_iter(theirs) != BTreeMap::from_iter(ours) {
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

fn present<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Option<PathBuf> {
    names.into_iter().map(|name| folder.join(name)).find(|path| path.exists())
}

/// Whether the first release began the run in `ckpt`. Its exports name no step, and its command
/// must still resume.
fn was_begun_unmarked(ckpt: &Path) -> bool {
    Checkpoint::open(ckpt).is_ok_and(|newest| {
        crate::state::marks_exports(&Restore::new(&newest)).is_ok_and(|marks| !marks)
    })
}

fn exported_step(weights: &Checkpoint) -> Option<u64> {
    Restore::new(weights).value(STEP).ok()
}
