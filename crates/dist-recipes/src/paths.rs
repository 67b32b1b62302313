//! Where models and checkpoints lie.

use std::path::{Path, PathBuf};

use dist_ckpt::{Directory, files};
use dist_core::Result;
use dist_core::paths::url_scheme;
use dist_hf::hub::{self, Files, Hub};

/// The subfolder of a run's checkpoints that has the one with the best validation loss.
pub(crate) const BEST: &str = "best";

/// Whether `path` is a URL such as `s3://bucket/run`, which only `dist_ckpt` can follow.
pub(crate) fn is_on_store(path: &Path) -> bool {
    url_scheme(path).is_some()
}

/// The newest committed step, if `folder` is a folder and has one.
pub(crate) fn newest_step(folder: &Path) -> Result<Option<u64>> {
    Ok(if files::is_folder(folder)? { Directory::new(folder).steps()?.pop() } else { None })
}

/// The folder of a model that may be on the hub, with its weights.
pub(crate) fn fetch(name: &Path) -> Result<PathBuf> {
    hub::locate(name, Files::WithWeights)
}

/// The same without the weights.
pub(crate) fn fetch_description(name: &Path) -> Result<PathBuf> {
    hub::locate(name, Files::Description)
}

/// The same if it is on this host already.
pub(crate) fn find_description(name: &Path) -> Result<PathBuf> {
    if name.exists() {
        return Ok(name.into());
    }
    let mut hub = Hub::from_env()?;
    hub.offline = true;
    hub.quiet = true;
    hub.locate(name, Files::Description)
}
