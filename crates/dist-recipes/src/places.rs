//! Checks where the outputs lie, however their paths are spelled or linked.

use std::path::{Path, PathBuf};

use dist_core::{Error, Result};
use dist_log::streams::{FileId, is_stream};
use dist_log::{Log, TraceFile};

use crate::Config;
use crate::gpt2::is_model_file;
use crate::paths::{holds_step, is_step_name, resolve};

/// One of a run's paths.
struct Place<'a> {
    option: &'static str,
    typed: &'a Path,
    real: PathBuf,
}

impl<'a> Place<'a> {
    fn new(option: &'static str, typed: Option<&'a PathBuf>) -> Option<Self> {
        typed.map(|typed| Self { option, typed, real: resolve(typed) })
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> Result<()> {
        Err(Error::invalid(format_args!("{} {}", self.option, self.typed.display()), reason))
    }

    /// Hard links count too.
    fn is_same_as(&self, other: &Self) -> bool {
        let id = FileId::at(&self.real);
        self.real == other.real || (id.is_some() && id == FileId::at(&other.real))
    }

    /// The name of the entry of `folder` that this path is, or lies in.
    fn entry_of(&self, folder: Option<&Self>) -> Option<&str> {
        self.real.strip_prefix(&folder?.real).ok()?.iter().next()?.to_str()
    }
}

fn is_checkpoint_entry(name: &str) -> bool {
    is_step_name(name) || name.starts_with(".dkpt-") || name.ends_with(".dkpt")
}

/// The half of the rule for paths that needs no model: where the outputs lie, and what the log and
/// the trace hold.
pub(crate) fn check(config: &Config) -> Result<()> {
    let data = Place::new("data", Some(&config.data));
    let init = Place::new("init", config.init.as_ref());
    let ckpt = Place::new("ckpt", config.ckpt.as_ref());
    let export = Place::new("export", config.export.as_ref());
    // Any number of writers may share a terminal, a pipe or /dev/null.
    let log = Place::new("log", config.log.as_ref().filter(|path| !is_stream(path)));
    let trace = Place::new("trace", config.trace.as_ref().filter(|path| !is_stream(path)));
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
        if let Some(step) = folders.find(|it| holds_step(it)) {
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
    config.log.iter().try_for_each(Log::check)?;
    config.trace.iter().try_for_each(TraceFile::check)
}
