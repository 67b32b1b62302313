//! Checks where the outputs lie, however their paths are spelled or linked.

use std::path::{Path, PathBuf};

use dist_ckpt::files;
use dist_core::paths::require_local;
use dist_core::{Error, Result};
use dist_data::files::{holds_step, is_step_name, resolve};
use dist_hf::files::is_model_file;
use dist_log::streams::{FileId, is_stream};
use dist_log::{Log, TraceFile};

use crate::Config;
use crate::paths::{BEST, is_on_store};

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

    /// The folder of one step that this path is, or lies in.
    fn enclosing_step(&self) -> Result<Option<&Path>> {
        if !is_on_store(self.typed) {
            return Ok(self.real.ancestors().find(|it| holds_step(it)));
        }
        // The credentials may reach only this prefix, so the store is asked about no other. It is
        // the run's first request, and shows at once whether the store can be used at all.
        if files::is_folder(self.typed)? && files::exists(&self.typed.join("manifest.dkpt"))? {
            return Ok(Some(self.typed));
        }
        let is_named_as_one = |folder: &&Path| {
            folder.file_name().and_then(|it| it.to_str()).is_some_and(is_step_name)
        };
        Ok(self.typed.ancestors().find(is_named_as_one))
    }

    /// The name of the entry of `folder` that this path is, or lies in.
    fn entry_of(&self, folder: Option<&Self>) -> Option<&str> {
        self.real.strip_prefix(&folder?.real).ok()?.iter().next()?.to_str()
    }
}

fn is_checkpoint_entry(name: &str) -> bool {
    is_step_name(name) || name.starts_with(".dkpt-") || name.ends_with(".dkpt")
}

/// Only checkpoints and exports can be on an object store. This comes before any error that shows
/// a path, since a URL that is refused may hold a password.
fn check_urls(config: &Config) -> Result<()> {
    config.data_paths().iter().try_for_each(|path| require_local("data", path))?;
    config.val_data.iter().try_for_each(|path| require_local("val-data", path))?;
    let local = [
        ("chat-template", &config.chat_template),
        ("init, unless it is a name such as owner/model", &config.init),
        ("log", &config.log),
        ("trace", &config.trace),
        ("tensorboard", &config.tensorboard),
    ];
    for (option, path) in local {
        path.iter().try_for_each(|path| require_local(option, path))?;
    }
    for (option, path) in [("ckpt", &config.ckpt), ("export", &config.export)] {
        let checked = path.as_deref().map_or(Ok(()), files::check_url);
        checked.map_err(|error| Error::invalid(option, error))?;
    }
    Ok(())
}

/// The half of the rule for paths that needs no model: where the outputs lie, and what the log and
/// the trace hold.
pub(crate) fn check(config: &Config) -> Result<()> {
    check_urls(config)?;
    let data = std::iter::once(&config.data).chain(&config.more_data).map(|path| ("data", path));
    let read = data.chain(config.val_data.iter().map(|path| ("val-data", path)));
    let read = read.chain(
        config.chat_template.iter().filter(|it| it.exists()).map(|path| ("chat-template", path)),
    );
    let read = Vec::from_iter(read.map(|(option, path)| Place::new(option, Some(path))));
    let curves = Place::new("tensorboard", config.tensorboard.as_ref());
    let init = Place::new("init", config.init.as_ref());
    let ckpt = Place::new("ckpt", config.ckpt.as_ref());
    let export = Place::new("export", config.export.as_ref());
    // Any number of writers may share a terminal, a pipe or /dev/null.
    let log = Place::new("log", config.log.as_ref().filter(|path| !is_stream(path)));
    let trace = Place::new("trace", config.trace.as_ref().filter(|path| !is_stream(path)));
    let all = || read.iter().chain([&init, &ckpt, &export, &log, &trace, &curves]).flatten();

    for file in log.iter().chain(&trace) {
        let mut others = all().filter(|other| other.option != file.option);
        if let Some(other) =
            others.find(|it| file.is_same_as(it) || it.real.starts_with(&file.real))
        {
            return file.refuse(format_args!("the run needs that path for its {}", other.option));
        }
    }
    for output in [&ckpt, &export, &log, &trace, &curves].into_iter().flatten() {
        if let Some(step) = output.enclosing_step()? {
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
        let is_taken = |name| is_checkpoint_entry(name) || (config.keep_best && name == BEST);
        if place.entry_of(ckpt.as_ref()).is_some_and(is_taken) {
            return place.refuse("that name belongs to the checkpoints in the ckpt folder");
        }
    }
    config.log.iter().try_for_each(Log::check)?;
    config.trace.iter().try_for_each(TraceFile::check)
}
