//! The first pass over the data: which files are read, as what, and a hash of each.

mod scan;
mod walk;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use dist_core::{Error, Result};

use self::walk::{Found, walk};
use crate::errors::{one_line, refuse};
use crate::records::{Format, Layout, Unusable, extension};
use crate::remarks::Place;
use crate::{DataSummary, Source};

/// The names, up to the first dot, of the files that describe a data set.
const DESCRIPTIONS: [&str; 8] = [
    "readme",
    "license",
    "licence",
    "copying",
    "notice",
    "citation",
    "dataset_info",
    "dataset_card",
];
/// How many notes on fields that are not read a summary has, at most.
const MAX_FIELD_NOTES: usize = 3;

/// A file that is read.
pub(crate) struct Input {
    pub(crate) path: PathBuf,
    /// `None` for plain text.
    pub(crate) layout: Option<Arc<Layout>>,
    pub(crate) bytes: u64,
    pub(crate) hash: blake3::Hash,
    pub(crate) modified: Option<SystemTime>,
    is_named: bool,
}

pub(crate) struct Survey {
    /// Either all of them have examples, or all have text.
    pub(crate) inputs: Vec<Input>,
    pub(crate) has_examples: bool,
    pub(crate) summary: DataSummary,
}

impl Input {
    fn has_examples(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| !layout.shape.is_text())
    }

    fn is_description(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let stem = name.split(['.', '-']).next().unwrap_or_default();
        self.layout.is_none() && !self.is_named && DESCRIPTIONS.contains(&stem)
    }
}

impl Survey {
    pub(crate) fn of(source: &Source) -> Result<Self> {
        source.paths.iter().try_for_each(|path| dist_core::paths::require_local("data", path))?;
        let mut summary = DataSummary::default();
        let mut inputs: Vec<Input> = Vec::new();
        let mut first_unusable = None;
        for found in walk(source, &mut summary)? {
            let layout = match layout_of(&found, source) {
                Ok(layout) => layout,
                Err(Unusable::NoData(reason)) if !found.is_named => {
                    first_unusable.get_or_insert_with(|| refuse(found.path.display(), &reason));
                    summary.leave_out(&found.path, one_line(reason));
                    continue;
                }
                Err(Unusable::NoData(reason) | Unusable::Damaged(reason)) => {
                    return Err(refuse(found.path.display(), reason));
                }
            };
            // The shards of a data set share one layout, however many there are.
            let last = inputs.last().and_then(|last| last.layout.clone());
            let layout = layout.map(|own| last.filter(|it| **it == own).unwrap_or(Arc::new(own)));
            let Found { path, is_named, modified, scan } = found;
            inputs.push(Input {
                path,
                layout,
                bytes: scan.bytes,
                hash: scan.hash,
                modified,
                is_named,
            });
        }

        let has_examples = inputs.iter().any(Input::has_examples);
        let has_records = inputs.iter().any(|input| input.layout.is_some());
        let has_documents = inputs.iter().any(|it| it.layout.is_none() && !it.is_description());
        // Among other texts, as in source code, a README is one more text.
        if has_examples || (!has_documents && (has_records || first_unusable.is_some())) {
            for input in inputs.extract_if(.., |input| input.is_description()) {
                summary.leave_out(&input.path, "it describes the data");
            }
        }
        summary.left_out.sort_by(|a, b| a.path.cmp(&b.path));
        if inputs.is_empty() {
            let reason = "no text was found there (IDX images need the model mlp or cnn)";
            let none = || Error::invalid(source.name(), reason.to_string() + &summary.omissions());
            return Err(first_unusable.unwrap_or_else(none));
        }
        let first_with = |examples| {
            inputs.iter().find(|input| input.has_examples() == examples && input.bytes > 0)
        };
        if let (Some(examples), Some(text)) = (first_with(true), first_with(false)) {
            return Err(mixed(source, &examples.path, &text.path));
        }

        summary.files = inputs.len();
        summary.bytes = inputs.iter().map(|input| input.bytes as usize).sum();
        for note in inputs.iter().filter_map(|input| input.layout.as_ref()?.shape.note()) {
            let note = one_line(note);
            if !summary.notes.contains(&note) && summary.notes.len() < MAX_FIELD_NOTES {
                summary.notes.push(note);
            }
        }
        Ok(Self { inputs, has_examples, summary })
    }

    /// A record's file and line, as errors and notes name them.
    pub(crate) fn describe(&self, place: Place) -> String {
        let Some(input) = self.inputs.get(place.file) else { return "an unknown place".into() };
        let unit = input.layout.as_ref().map_or("line", |layout| layout.format.unit());
        one_line(format_args!("{}: {unit} {}", input.path.display(), place.line))
    }
}

/// How a file's records are read, or `None` if it is plain text.
fn layout_of(found: &Found, source: &Source) -> Result<Option<Layout>, Unusable> {
    let fields = source.fields.as_ref();
    if let Some(format) = found.scan.format {
        return Layout::of(&found.path, format, fields).map(Some);
    }
    // A download may have lost its extension, and a user who names fields expects records.
    if found.scan.starts_like_json && (fields.is_some() || extension(&found.path).is_none()) {
        return Ok(Layout::of(&found.path, Format::Json, fields).ok());
    }
    Ok(None)
}

fn mixed(source: &Source, examples: &Path, text: &Path) -> Error {
    let reason = format!(
        "{} has examples and {} is text, and a run trains on one or the other; name only the files to read",
        examples.display(),
        text.display()
    );
    Error::invalid(source.name(), reason.replace(char::is_control, " "))
}
