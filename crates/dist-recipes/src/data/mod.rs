//! IDX images, and what a run must not take for its data.

mod idx;
mod images;

use std::path::PathBuf;

use dist_data::Exclusions;
use dist_data::files::{is_step_name, resolve};
use dist_hf::files::is_model_file;
use dist_log::TensorBoard;

pub(crate) use self::images::Images;
use crate::config::Config;
use crate::paths::BEST;

/// What the run writes.
pub(crate) fn outputs(config: &Config, data: &[PathBuf]) -> Exclusions {
    let mut all = Exclusions::for_data(data);
    if let Some(folder) = &config.ckpt {
        let is_own = |name: &str| is_step_name(name) || name == BEST;
        all.add_folder(folder, is_own, "it holds this run's checkpoints");
    }
    if let Some(folder) = &config.export {
        all.add_folder(folder, is_model_file, "it is this run's export");
    }
    if let Some(folder) = &config.tensorboard {
        let is_own = |name: &str| TensorBoard::is_event_file(name);
        all.add_folder(folder, is_own, "it holds this run's curves");
    }
    config.log.iter().for_each(|log| all.add(log, "it is this run's log"));
    config.trace.iter().for_each(|trace| all.add(trace, "it is this run's trace"));
    all
}

/// What the run writes, and what it reads for another purpose than these `data` paths have.
pub(crate) fn exclusions(config: &Config, data: &[PathBuf]) -> Exclusions {
    let mut all = outputs(config, data);
    if let Some(folder) = &config.init {
        all.add_folder(folder, is_model_file, "it belongs to the model that this run starts from");
    }
    if let Some(file) = &config.chat_template {
        all.add(file, "it is this run's chat template");
    }
    let named = Vec::from_iter(data.iter().map(|path| resolve(path)));
    for path in config.val_data.iter().filter(|path| !named.contains(&resolve(path))) {
        all.add(path, "it is the validation data");
    }
    all
}
