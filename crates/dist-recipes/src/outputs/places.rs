//! Checks where the outputs lie, however their paths are spelled or linked.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use dist_core::{Error, Result};

use super::side_file::is_stream;
use crate::Config;
use crate::gpt2::export::side_files;

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// One of a run's paths.
struct Place<'a> {
    option: &'static str,
    typed: &'a Path,
    real: PathBuf,
}

impl<'a> Place<'a> {
    fn new(option: &'static str, typed: Option<&'a PathBuf>) -> Result<Option<Self>> {
        let Some(typed) = typed else { return Ok(None) };
        let absolute = std::path::absolute(typed).map_err(|error| Error::invalid(option, error))?;
        Ok(Some(Self { option, typed, real: resolved(&absolute, MAX_LINKS) }))
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> Result<()> {
        Err(Error::invalid(format_args!("{} {}", self.option, self.typed.display()), reason))
    }

    /// Hard links count too.
    fn is_same_as(&self, other: &Self) -> bool {
        let identity = |place: &Self| place.real.metadata().ok().map(|it| (it.dev(), it.ino()));
        self.real == other.real || identity(self).is_some_and(|own| Some(own) == identity(other))
    }

    /// The name of the entry of `folder` that this path is, or lies in.
    fn entry_of(&self, folder: Option<&Self>) -> Option<&str> {
        self.real.strip_prefix(&folder?.real).ok()?.iter().next()?.to_str()
    }
}

/// `path` without links, `.` or `..`. Unlike `canonicalize`, it need not exist, and neither need
/// what a link points to: writing through that link would create it.
fn resolved(path: &Path, links: usize) -> PathBuf {
    let mut real = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            real.pop();
            continue;
        }
        let next = real.join(component);
        real = match (next.canonicalize(), next.read_link()) {
            (Ok(existing), _) => existing,
            (_, Ok(target)) if links > 0 => resolved(&real.join(target), links - 1),
            _ => next,
        };
    }
    real
}

fn is_model_file(name: &str) -> bool {
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    is_weights || side_files().any(|it| it == name)
}

fn is_checkpoint_entry(name: &str) -> bool {
    let is_step = name.strip_prefix("step-").is_some_and(|digits| digits.parse::<u64>().is_ok());
    is_step || name.starts_with(".dkpt-") || name.ends_with(".dkpt")
}

pub(super) fn check(config: &Config) -> Result<()> {
    let data = Place::new("data", Some(&config.data))?;
    let init = Place::new("init", config.init.as_ref())?;
    let ckpt = Place::new("ckpt", config.ckpt.as_ref())?;
    let export = Place::new("export", config.export.as_ref())?;
    // Any number of writers may share a terminal, a pipe or /dev/null.
    let log = Place::new("log", config.log.as_ref().filter(|path| !is_stream(path)))?;
    let trace = Place::new("trace", config.trace.as_ref().filter(|path| !is_stream(path)))?;
    let all = || [&data, &init, &ckpt, &export, &log, &trace].into_iter().flatten();

    for file in log.iter().chain(&trace) {
        let mut others = all().filter(|other| other.option != file.option);
        if let Some(other) =
            others.find(|it| file.is_same_as(it) || it.real.starts_with(&file.real))
        {
            return file.refuse(format_args!("the run needs that path for its {}", other.option));
        }
    }
    for output in [&ckpt, &export, &log, &trace].into_iter().flatten() {
        let mut folders = output.real.ancestors();
        if let Some(step) = folders.find(|it| it.join("manifest.dkpt").exists()) {
            let step = step.display();
            return output.refuse(format_args!(
                "{step} is one step of a run, and nothing may be written into it; to resume, give \
                 ckpt the folder that holds the steps"
            ));
        }
        if output.entry_of(init.as_ref()).is_some_and(is_model_file) {
            return output.refuse("that name belongs to the model in the init folder");
        }
    }
    for place in all() {
        if place.entry_of(export.as_ref()).is_some_and(is_model_file) {
            return place.refuse("that name belongs to the model in the export folder");
        }
        if place.entry_of(ckpt.as_ref()).is_some_and(is_checkpoint_entry) {
            return place.refuse("that name belongs to the checkpoints in the ckpt folder");
        }
    }
    match (&export, &init) {
        (Some(export), Some(init)) if export.is_same_as(init) => {
            export.refuse("it would overwrite the init folder, so name another")
        }
        _ => Ok(()),
    }
}
