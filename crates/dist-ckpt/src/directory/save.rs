//! The collective save. Shards get names that no save has had, and are synced; only then does
//! rank 0 put the manifest in place; only then is anything older removed.

use super::Setup;
use super::constants::Stored;
use super::share::{self, Share};
use super::source::Source;
use crate::format::draft::{self, Draft};
use crate::format::header::{FIRST_VERSION, HEADER_BYTES, Header, LINKING_VERSION};
use crate::format::index::{Index, Record, Shard};
use crate::format::writer::{self, Written, no_index};
use crate::layout::shard_name;
use crate::sink::{Contents, Sink};
use crate::storage::{Replacement, new_save_id};
use crate::{Error, Result};

/// A replicated tensor is shared out in runs of this many chunks.
const GRAIN_CHUNKS: usize = 4;

/// What the manifest needs to know of one shard.
#[derive(Clone)]
pub(super) struct Section {
    /// The finished [`Draft`]s of its lines in the index.
    pub(super) index: Vec<u8>,
    pub(super) bytes: u64,
    /// The save that wrote it.
    pub(super) save_id: u64,
}

impl Section {
    pub(super) fn into_message(mut self) -> Vec<u8> {
        self.index.extend([self.bytes, self.save_id].map(u64::to_le_bytes).as_flattened());
        self.index
    }

    pub(super) fn from_message(mut index: Vec<u8>) -> Self {
        let [save_id, bytes] = [(); 2].map(|()| {
            let number =
                u64::from_le_bytes(*index.last_chunk().expect("two numbers end each message"));
            index.truncate(index.len() - 8);
            number
        });
        Self { index, bytes, save_id }
    }
}

/// A save whose folder is ready, with the constants in it.
pub(super) struct Begun {
    step: u64,
    save_id: u64,
    /// If any rank has constants: this rank's shard of them, and every rank's section.
    constants: Option<(Stored, Vec<Section>)>,
}

impl Setup {
    /// A rank that could not even gather its `source` still takes part, to tell the others.
    pub(super) fn save(&self, step: u64, source: Result<Source<'_>>) -> Result<()> {
        match source {
            Ok(source) => self.finish(self.begin(step, Ok(&source))?, source),
            Err(error) => self.begin(step, Err(error)).map(drop),
        }
    }

    /// The first half of a save, which is all that needs the constants.
    pub(super) fn begin(&self, step: u64, source: Result<&Source<'_>>) -> Result<Begun> {
        let mut is_owner = false;
        let mut kept = None;
        let ready = source.and_then(|source| {
            kept = Some(source);
            if self.team.rank() > 0 {
                return Ok((step, 0, source.has_constants()));
            }
            self.claim()?;
            is_owner = true;
            Ok((step, self.prepare(step)?, source.has_constants()))
        });
        let begun = self.team.agree_on(ready).and_then(|ranks| {
            let (first, save_id, _) = ranks[0];
            if let Some(rank) = ranks.iter().position(|other| other.0 != first) {
                let other = ranks[rank].0;
                let reason = format_args!("rank 0 is at step {first}, rank {rank} at step {other}");
                return Err(Error::invalid("saving a checkpoint", reason));
            }
            let source = kept.expect("no rank failed");
            let store = || self.store_constants(step, save_id, &|sink| source.emit_constants(sink));
            let constants =
                ranks.iter().any(|&(.., has_constants)| has_constants).then(store).transpose()?;
            Ok(Begun { step, save_id, constants })
        });
        begun.inspect_err(|_| {
            if is_owner {
                self.abandon();
            }
        })
    }

    /// The second half: writes all but the constants, and commits.
    pub(super) fn finish(
        &self,
        Begun { step, save_id, constants }: Begun,
        source: Source<'_>,
    ) -> Result<()> {
        let rank = self.team.rank();
        let written = self.write_shards(step, save_id, rank, &|sink| source.emit_rest(sink));
        // This makes room for rank 0 to check the index.
        drop(source);
        let mut sections = written.inspect_err(|_| {
            if rank == 0 {
                self.abandon();
            }
        })?;
        let (stored, of_constants) = constants.unzip();
        sections.extend(of_constants.into_iter().flatten());
        self.team.all_succeed(if rank == 0 {
            self.commit(step, save_id, sections)
        } else {
            Ok(())
        })?;
        *self.last_constants.lock() = stored;
        Ok(())
    }

    fn prepare(&self, step: u64) -> Result<u64> {
        let layout = self.layout();
        self.remove_disowned()?;
        layout.tidy(&|| self.require_claim())?;
        self.options.storage.create_folders(&layout.folder(step))?;
        new_save_id()
    }

    /// Gives back the room of a save that will not commit. The next save does it if this cannot.
    fn abandon(&self) {
        if self.claim().is_ok() {
            self.layout().tidy(&|| self.require_claim()).ok();
        }
    }

    /// Collective: this rank writes its share of `contents` as shard `number`. Returns every
    /// rank's section.
    pub(super) fn write_shards(
        &self,
        step: u64,
        save_id: u64,
        number: usize,
        contents: Contents<'_>,
    ) -> Result<Vec<Section>> {
        let written = if self.team.size() == 1 {
            self.write_shard(step, save_id, number, contents)
        } else {
            let grain = GRAIN_CHUNKS * self.options.chunk_bytes;
            let duties =
                share::divide(&self.team.agree(share::list(contents))?, self.team.rank(), grain);
            let share = |sink: &mut dyn Sink| contents(&mut Share::new(sink, &duties));
            self.write_shard(step, save_id, number, &share)
        };
        let messages = self.team.agree(written.map(Section::into_message))?;
        Ok(messages.into_iter().map(Section::from_message).collect())
    }

    fn write_shard(
        &self,
        step: u64,
        save_id: u64,
        number: usize,
        contents: Contents<'_>,
    ) -> Result<Section> {
        let rank = self.team.rank();
        let file = self
            .options
            .storage
            .create(&self.layout().folder(step).join(shard_name(number, save_id)));
        let file = file.map_err(|error| match error {
            Error::Io { cause, .. } if rank > 0 && cause.kind() == std::io::ErrorKind::NotFound => {
                self.not_shared(format_args!("rank {rank} cannot see the folder that rank 0 made"))
            }
            other => other,
        })?;
        let Written { chunks_end, index } =
            writer::write_chunks(&file, Some(number as u32), contents, &self.options)?;
        let header = Header {
            version: FIRST_VERSION,
            is_shard: true,
            save_id,
            index_offset: chunks_end,
            index_bytes: 0,
            index_checksum: 0,
        };
        header.write(&file)?;
        file.sync()?;
        Ok(Section { index, bytes: chunks_end, save_id })
    }

    fn not_shared(&self, symptom: std::fmt::Arguments<'_>) -> Error {
        let what = format_args!("saving in {}", self.root.display());
        Error::invalid(what, format_args!("{symptom}; the ranks must share a file system"))
    }

    fn commit(&self, step: u64, save_id: u64, sections: Vec<Section>) -> Result<()> {
        let manifest = self.write_manifest(step, save_id, sections);
        // A job that was stopped for long in the middle of this save may have lost the directory.
        let manifest = manifest.and_then(|manifest| self.claim().map(|()| manifest));
        manifest.inspect_err(|_| self.abandon())?.commit()?;
        let layout = self.layout();
        self.ownership.saw(layout.committed_steps()?);
        layout.tidy_step(step, true, &|| self.require_claim())?;
        self.keep.map_or(Ok(()), |keep| layout.prune(step, keep, &self.damaged))
    }

    fn write_manifest(
        &self,
        step: u64,
        save_id: u64,
        sections: Vec<Section>,
    ) -> Result<Replacement> {
        let storage = &self.options.storage;
        let folder = self.layout().folder(step);
        let path = self.layout().manifest(step);
        let mut shards = Draft::new().map_err(no_index)?;
        for (number, section) in sections.iter().enumerate() {
            let rank = number % self.team.size();
            let file = shard_name(number, save_id);
            match storage.open_member(&folder.join(&file)).and_then(|shard| Header::read(&shard)) {
                Err(Error::Damaged { reason, .. }) => {
                    let symptom = format_args!("rank 0 cannot read rank {rank}'s shard ({reason})");
                    return Err(self.not_shared(symptom));
                }
                other => other?,
            };
            let earlier = Some(section.save_id).filter(|&it| it != save_id);
            shards
                .add(&Record::Shard(Shard { file, bytes: section.bytes, save_id: earlier }))
                .map_err(no_index)?;
        }
        let has_links = sections.iter().any(|section| section.save_id != save_id);
        let mut written =
            Written { chunks_end: HEADER_BYTES, index: shards.finish().map_err(no_index)? };
        written.index.extend(sections.into_iter().flat_map(|section| section.index));
        let index =
            Index::parse(draft::text(&written.index).map_err(no_index)?, &path, HEADER_BYTES);
        index.and_then(|index| index.check_coverage(&path)).map_err(|error| match error {
            Error::Damaged { tensor: Some(name), reason, .. } => {
                Error::invalid(format_args!("saving tensor `{name}`"), reason)
            }
            other => other,
        })?;
        // The shards' names, and their folder's, must be durable before the manifest's can be.
        storage.sync_folder(&self.root)?;
        storage.sync_folder(&folder)?;
        let replacement = Replacement::begin_revocable(storage, &path)?;
        let version = if has_links { LINKING_VERSION } else { FIRST_VERSION };
        writer::write_index(replacement.file(), version, save_id, &written)?;
        // It must be there before the claim is checked, for a later holder to find and remove it.
        replacement.file().sync()?;
        Ok(replacement)
    }
}
