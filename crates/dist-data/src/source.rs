//! Where the data is, and how to read it.

use std::path::PathBuf;

use crate::{Exclusions, Fields, TemplateChoice};

/// The files to read, and how. Start from [`Source::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// The files and folders of data, which are read in this order.
    pub paths: Vec<PathBuf>,
    /// The fields of the records to read. By default the usual names are looked for.
    pub fields: Option<Fields>,
    /// The chat template that examples go through. The default is the model's own.
    pub template: TemplateChoice,
    /// The caller's own files and folders, which are not read as data. By default they are the
    /// files that standard output and standard error go to.
    pub exclusions: Exclusions,
    /// The model's `vocab_size`. If it is set, data with a token that the model lacks is refused.
    /// By default nothing is checked.
    pub vocabulary: Option<usize>,
    /// How many threads tokenize. The default is one per core, and the tokens do not depend on it.
    pub threads: Option<usize>,
    /// The folder that keeps the tokens. The default is `$DISTKIT_CACHE`, or else `distkit` in the
    /// user's cache folder.
    pub cache: Option<PathBuf>,
}

impl Source {
    /// Creates a source that reads the files and folders at `paths`, with every other setting at
    /// its default.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let paths = Vec::from_iter(paths.into_iter().map(Into::into));
        Self {
            exclusions: Exclusions::for_data(&paths),
            paths,
            fields: None,
            template: TemplateChoice::Model,
            vocabulary: None,
            threads: None,
            cache: None,
        }
    }

    /// What errors about the data as a whole call it.
    pub(crate) fn name(&self) -> String {
        match &self.paths[..] {
            [] => "the data".into(),
            [only] => only.display().to_string(),
            [first, rest @ ..] => format!("{} and {} more", first.display(), rest.len()),
        }
    }
}
