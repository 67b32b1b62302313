//! Resumes a run that version 0.1.0 began, on the tokens that it began with.
//!
//! That version followed no links to folders, unpacked nothing, left out every file with a zero
//! byte, and encoded the joined files with `tokenizer.json` alone. A checkpoint has only a hash of
//! its tokens, so they are made again in that way, and taken if the hash is the same.

use std::collections::BTreeMap;
use std::path::Path;

use dist_ckpt::{Checkpoint, Directory};
use dist_core::state::Restore;
use walkdir::WalkDir;

use super::corpus::{Corpus, Document};
use super::exclusions::{Exclusions, is_cache, is_hidden};
use super::{Text, fingerprint};
use crate::Config;
use crate::encoding::decode;
use crate::gpt2::Description;

const NOTE: &str = "the checkpoint's run was begun by distkit 0.1.0, and goes on with the tokens \
                    that it began with; a run with a new ckpt folder reads the data anew";

/// The text of the run in `config.ckpt`, and the model as it was described for that run. `None`
/// unless that run read its data in the old way, and so got other tokens than `current`.
pub(crate) fn resume(
    config: &Config,
    current: Option<&Text>,
    description: &Description,
    context: usize,
) -> Option<(Text, Description)> {
    let saved = saved_fingerprint(config.ckpt.as_deref()?)?;
    let is_saved = |text: &Text| fingerprint(&[&text.bytes]) == saved;
    if current.is_some_and(is_saved) {
        return None;
    }
    let description = description.without_tokenizer_settings().ok()?;
    // The run's outputs were empty when it began, unless an earlier run had written them.
    let mut text = [Exclusions::of_outputs(config), Exclusions::default()]
        .iter()
        .filter_map(|exclusions| read(&config.data, exclusions, &description, context))
        .find(is_saved)?;
    text.summary.notes.push(NOTE.into());
    Some((text, description))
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

fn read(root: &Path, exclusions: &Exclusions, model: &Description, context: usize) -> Option<Text> {
    let mut corpus = Corpus::default();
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
            Some(text) => corpus.documents.push(Document { path: path.into(), text }),
            None => corpus.summary.leave_out(path, "the run began without it"),
        }
    }
    let mut tokens = None;
    if model.tokenizer.is_learned() {
        let joined = corpus.documents.iter().flat_map(|it| &it.text).copied().collect();
        tokens = model.tokenizer.encode_texts(&[&String::from_utf8(joined).ok()?]).ok()?.pop();
    }
    Text::new(root, corpus, tokens, model, context).ok()
}

/// That version dropped the half of a UTF-16 unit that a file ended with.
fn without_odd_byte(mut bytes: Vec<u8>) -> Vec<u8> {
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        bytes.truncate(bytes.len() / 2 * 2);
    }
    bytes
}
