//! Resumes a run that version 0.1.0 began, on the tokens that it began with.
//!
//! That version followed no links to folders, unpacked nothing, left out every file with a zero
//! byte, and encoded the joined files with `tokenizer.json` alone. A checkpoint has only a hash of
//! its tokens, so they are made again in that way, and taken if the hash is the same.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::{Checkpoint, Directory};
use dist_core::state::Restore;
use dist_data::files::{decode, is_cache, is_hidden};
use dist_data::{Corpus, DataSummary, Exclusions, Source};
use dist_hf::Description;
use walkdir::WalkDir;

use crate::config::Config;
use crate::data::outputs;

const NOTE: &str = "the checkpoint's run was begun by distkit 0.1.0, and goes on with the tokens \
                    that it began with; a run with a new ckpt folder reads the data anew";

/// The text of the run in `config.ckpt`, and the model as it was described for that run. `None`
/// unless that run read its data in the old way, and so got other tokens than `current`.
pub(super) fn resume(
    config: &Config,
    current: Option<&Corpus>,
    description: &Description,
) -> Option<(Corpus, Description)> {
    let saved = saved_fingerprint(config.ckpt.as_deref()?)?;
    let is_saved = |corpus: &Corpus| corpus.fingerprint() == saved;
    if current.is_some_and(is_saved) {
        return None;
    }
    let description = description.without_tokenizer_settings().ok()?;
    // The run's outputs were empty when it began, unless an earlier run had written them.
    let corpus = [outputs(config, &config.data_paths()), Exclusions::default()]
        .iter()
        .filter_map(|exclusions| read(&config.data, exclusions, &description))
        .find(is_saved)?;
    Some((corpus, description))
}

/// That of the data in the newest checkpoint that opens, unless its run reads data in today's way.
fn saved_fingerprint(folder: &Path) -> Option<String> {
    let directory = Directory::new(folder);
    let steps = directory.steps().unwrap_or_default();
    let paths = steps.iter().rev().map(|&step| directory.step_path(step));
    let checkpoint = paths.chain([folder.into()]).find_map(|path| Checkpoint::open(path).ok())?;
    let saved = Restore::new(&checkpoint);
    if Description::has_tokenizer_settings(&saved) {
        return None;
    }
    saved.value::<BTreeMap<String, String>>("run").ok()?.remove("data")
}

fn read(root: &Path, exclusions: &Exclusions, model: &Description) -> Option<Corpus> {
    let mut summary = DataSummary::default();
    let mut joined = Vec::new();
    let mut entries = WalkDir::new(root).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry.ok()?;
        let path = entry.path();
        let is_folder = entry.file_type().is_dir() || (entry.depth() == 0 && path.is_dir());
        let is_own = path.metadata().is_ok_and(|it| exclusions.reason(path, &it).is_some());
        let is_skipped = entry.depth() > 0 && (is_own || is_hidden(path) || is_cache(path));
        if !is_skipped && is_folder {
            continue;
        }
        if is_folder {
            entries.skip_current_dir();
        }
        let text = match !is_skipped && path.is_file() {
            true => decode(without_odd_byte(std::fs::read(path).ok()?)),
            false => None,
        };
        match text {
            Some(text) => {
                summary.files += 1;
                joined.extend(text);
            }
            None => summary.leave_out(path, "the run began without it"),
        }
    }
    summary.bytes = joined.len();
    summary.notes.push(NOTE.into());
    let tokenizer = model.tokenizer();
    let tokens = match tokenizer.is_learned() {
        true => tokenizer.encode_texts(&[str::from_utf8(&joined).ok()?]).ok()?.pop()?,
        false => joined.into_iter().map(u32::from).collect(),
    };
    Corpus::from_tokens(&Source::new([root]), tokenizer, &tokens, summary).ok()
}

/// That version dropped the half of a UTF-16 unit that a file ended with.
fn without_odd_byte(mut bytes: Vec<u8>) -> Vec<u8> {
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        bytes.truncate(bytes.len() / 2 * 2);
    }
    bytes
}
