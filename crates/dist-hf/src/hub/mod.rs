//! Turns a model's name into a folder, by way of the Hugging Face hub and its standard cache.
//!
//! ```no_run
//! use dist_hf::hub::{self, Files};
//!
//! let name = std::path::Path::new("HuggingFaceTB/SmolLM2-135M-Instruct");
//! let folder = hub::locate(name, Files::WithWeights)?;
//! assert!(folder.join("model.safetensors").is_file());
//! # Ok::<(), dist_core::Error>(())
//! ```
//!
//! | name | gives |
//! |---|---|
//! | a path that exists | that path |
//! | `owner/model` | the commit of `main` that the cache has, or else the newest |
//! | `owner/model@main` | the newest commit, which `owner/model` means from then on |
//! | `owner/model@revision` | that commit, or the commit that the cache has for that tag or branch, or else its newest |
//!
//! Only `@main` asks the hub when the cache has all that is needed. So the ranks of a host and a
//! resumed run get the same files, unless somebody fetches a newer commit in between, as Python's
//! `from_pretrained` does. A commit's 40 digits mean the same files on every host, for ever.
//!
//! An index may have 64 MiB and list 10,000 shards, and a file of the description may have 256 MiB.

// This is built on `ureq` and not on `hf-hub`. Version 1.0 of that crate brings tokio. Version 0.5
// builds its own HTTP agents, so it cannot be given deadlines or certificates, and it waits only
// five seconds for another process's download.

mod cache;
mod client;
mod download;
mod failure;
mod fetch;
mod files;
mod lock;
mod name;
mod progress;
mod settings;

use std::path::{Path, PathBuf};

use dist_core::{Error, Result};

pub use files::Files;
use name::Name;
pub use settings::Hub;

/// Returns `name` if it is a path that exists. Otherwise it fetches the `files` of the model with
/// that name, as [`Hub::from_env`] says, and returns their folder in the cache.
pub fn locate(name: &Path, files: Files) -> Result<PathBuf> {
    match Name::unless_local(name)? {
        // The environment is read last, so that a mistake in it does not stop a local run.
        Some(model) => Hub::from_env()?.fetch(name, &model, files),
        None => Ok(name.to_owned()),
    }
}

impl Hub {
    /// Does what [`locate`] does, with these settings in place of the environment's.
    pub fn locate(&self, name: &Path, files: Files) -> Result<PathBuf> {
        match Name::unless_local(name)? {
            Some(model) => self.fetch(name, &model, files),
            None => Ok(name.to_owned()),
        }
    }

    fn fetch(&self, name: &Path, model: &Name, files: Files) -> Result<PathBuf> {
        fetch::fetch(self, model, files).map_err(|failure| Error::invalid(name.display(), failure))
    }
}
