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
    // A file that both lead to is for validation, unless that would leave nothing to train on.
    let training = config.data_paths();
    if data == training && !validates_on_all(config) {
        config.val_data.iter().for_each(|path| all.add(path, "it is the validation data"));
    } else if data != training {
        let validated = Vec::from_iter(data.iter().map(|path| resolve(path)));
        for path in training.iter().filter(|path| !validated.contains(&resolve(path))) {
            all.add(path, "it is the training data");
        }
    }
    all
}

/// Whether every path of the training data is named as validation data too.
pub(crate) fn validates_on_all(config: &Config) -> bool {
    let validated = Vec::from_iter(config.val_data.iter().map(|path| resolve(path)));
    config.data_paths().iter().all(|path| validated.contains(&resolve(path)))
}
