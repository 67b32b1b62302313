//! Gets a corpus's store from the cache, or makes it.

use std::fs::File;
use std::io;
use std::path::Path;

use dist_core::{Error, Result};
use dist_hf::Tokenizer;

use crate::Source;
use crate::files::resolve;
use crate::store::cache::{Slot, Turn};
use crate::store::{Store, Writer};
use crate::survey::Survey;
use crate::tokenize::{Destination, tokenize};

/// Raise it whenever the same files and options would give other tokens, or another layout on disk.
const FORMAT_VERSION: u32 = 1;

pub(super) struct Preparation<'a> {
    pub(super) source: &'a Source,
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) survey: &'a Survey,
}

/// Where a store came from.
pub(super) enum Origin {
    Cache,
    Files,
    /// It was made from the files, and could not be kept for this reason.
    FilesUncached(String),
}

impl Preparation<'_> {
    /// `progress` is told how many bytes are done.
    pub(super) fn store(&self, progress: &mut dyn FnMut(u64)) -> Result<(Store, Origin)> {
        let key = self.key();
        let Some(slot) = Slot::new(self.source.cache.as_deref(), self.slot_name()) else {
            return self.uncached(&key, "there is no home folder".into(), progress);
        };
        if let Some(store) = slot.find(&key) {
            return Ok((store, Origin::Cache));
        }
        let cannot_write = |error| format!("{} cannot be written: {error}", slot.folder.display());
        let draft = match slot.take_turn(&key, progress) {
            Ok(Turn::Done(store)) => return Ok((store, Origin::Cache)),
            Ok(Turn::Write(draft)) => draft,
            Err(error) => return self.uncached(&key, cannot_write(error), progress),
        };
        let store = self.write(draft.file.reopen(), &slot.folder, &key, &mut |done| {
            draft.report(done);
            progress(done);
        })?;
        let failure = slot.commit(draft).err().map(cannot_write);
        Ok((store, failure.map_or(Origin::Files, Origin::FilesUncached)))
    }

    fn uncached(
        &self,
        key: &str,
        reason: String,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Store, Origin)> {
        let store = self.write(tempfile::tempfile(), &std::env::temp_dir(), key, progress)?;
        Ok((store, Origin::FilesUncached(reason)))
    }

    /// Tokenizes the data into `file`, which lies in `folder`.
    fn write(
        &self,
        file: io::Result<File>,
        folder: &Path,
        key: &str,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Store> {
        let explain = |error| {
            let reason = format_args!("{error}; DISTKIT_CACHE can name another folder");
            Error::invalid(format_args!("writing the tokens to {}", folder.display()), reason)
        };
        let scratch = tempfile::tempfile_in(folder).map_err(explain)?;
        let has_byte_tokens = !self.tokenizer.is_learned() && !self.survey.has_examples;
        let mut writer = Writer::new(file.map_err(explain)?, scratch, key, has_byte_tokens);
        let to = Destination { writer: &mut writer, explain: &explain, progress };
        tokenize(self.survey, self.source, self.tokenizer, to)?;
        writer.finish().map_err(explain)
    }

    /// A hash of all that decides the tokens, apart from the files.
    fn options(&self) -> blake3::Hasher {
        let Self { source, tokenizer, survey } = self;
        let template = |has_tools| source.template.source(tokenizer, has_tools);
        let templates = survey.has_examples.then(|| [template(false), template(true)]);
        let options = (tokenizer.fingerprint(), templates, &source.fields);
        let mut hash = blake3::Hasher::new();
        hash.update(format!("{options:?}").as_bytes());
        hash
    }

    fn slot_name(&self) -> String {
        let mut hash = self.options();
        for path in &self.source.paths {
            hash.update(resolve(path).as_os_str().as_encoded_bytes()).update(&[0]);
        }
        format!("{:.32}", hash.finalize().to_hex())
    }

    fn key(&self) -> String {
        let mut hash = self.options();
        hash.update(format!("{FORMAT_VERSION} {}", env!("CARGO_PKG_VERSION")).as_bytes());
        for input in &self.survey.inputs {
            hash.update(input.hash.as_bytes()).update(format!("{:?}", input.layout).as_bytes());
        }
        hash.finalize().to_string()
    }
}
