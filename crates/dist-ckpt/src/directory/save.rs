//! The collective save. Shards get names that no save has had, and are synced; only then does
//! rank 0 put the manifest in place; only then is anything older removed.

use super::Setup;
use super::layout::shard_name;
use super::share::{self, Share};
use crate::format::draft::{self, Draft};
use crate::format::header::{HEADER_BYTES, Header};
use crate::format::index::{Index, Record, Shard};
use crate::format::writer::{self, Written, no_index};
use crate::sink::{Contents, Sink};
use crate::storage::{Replacement, new_save_id};
use crate::{Error, Result};

/// A replicated tensor is shared out in runs of this many chunks.
const GRAIN_CHUNKS: usize = 4;

impl Setup {
    /// A rank that could not even gather its `contents` still takes part, to tell the others.
    pub(super) fn save(
        &self,
        step: u64,
        contents: Result<impl Fn(&mut dyn Sink) -> Result<()>>,
    ) -> Result<()> {
        let mut is_owner = false;
        let mut kept = None;
        let ready = contents.and_then(|contents| {
            kept = Some(contents);
            if self.team.rank() > 0 {
                return Ok((step, 0));
            }
            self.claim()?;
            is_owner = true;
            Ok((step, self.prepare(step)?))
        });
        let written = self.team.agree_on(ready).and_then(|ranks| {
            if let Some(rank) = ranks.iter().position(|other| other.0 != ranks[0].0) {
                let (first, other) = (ranks[0].0, ranks[rank].0);
                let reason = format_args!("rank 0 is at step {first}, rank {rank} at step {other}");
                return Err(Error::invalid("saving a checkpoint", reason));
            }
            let save_id = ranks[0].1;
            // The contents are dropped here, which makes room for rank 0 to check the index.
            Ok((save_id, self.write_shards(step, save_id, &kept.expect("no rank failed"))?))
        });
        let (save_id, sections) = written.inspect_err(|_| {
            if is_owner {
                self.abandon();
            }
        })?;
        let committed = match self.team.rank() {
            0 => self.commit(step, save_id, sections),
            _ => Ok(()),
        };
        self.team.all_succeed(committed)
    }

    fn prepare(&self, step: u64) -> Result<u64> {
        let layout = self.layout();
        self.remove_disowned()?;
        layout.tidy()?;
        self.options.storage.create_folders(&layout.folder(step))?;
        new_save_id()
    }

    /// Gives back the room of a save that will not commit. The next save does it if this cannot.
    fn abandon(&self) {
        if self.claim().is_ok() {
            self.layout().tidy().ok();
        }
    }

    /// Returns each rank's draft of the index, followed by the size of its shard.
    fn write_shards(
        &self,
        step: u64,
        save_id: u64,
        contents: Contents<'_>,
    ) -> Result<Vec<Vec<u8>>> {
        if self.team.size() == 1 {
            return self.team.agree(self.write_shard(step, save_id, contents));
        }
        let grain = GRAIN_CHUNKS * self.options.chunk_bytes;
        let duties =
            share::divide(&self.team.agree(share::list(contents))?, self.team.rank(), grain);
        let share = |sink: &mut dyn Sink| contents(&mut Share::new(sink, &duties));
        self.team.agree(self.write_shard(step, save_id, &share))
    }

    fn write_shard(&self, step: u64, save_id: u64, contents: Contents<'_>) -> Result<Vec<u8>> {
        let (rank, folder) = (self.team.rank(), self.layout().folder(step));
        let file = self.options.storage.create(&folder.join(shard_name(rank, save_id)));
        let file = file.map_err(|error| match error {
            Error::Io { cause, .. } if rank > 0 && cause.kind() == std::io::ErrorKind::NotFound => {
                self.not_shared(format_args!("rank {rank} cannot see the folder that rank 0 made"))
            }
            other => other,
        })?;
        let written = writer::write_chunks(&file, Some(rank as u32), contents, &self.options)?;
        let (index_offset, mut message) = (written.chunks_end, written.index);
        Header { is_shard: true, save_id, index_offset, index_bytes: 0, index_checksum: 0 }
            .write(&file)?;
        file.sync()?;
        message.extend(index_offset.to_le_bytes());
        Ok(message)
    }

    fn not_shared(&self, symptom: std::fmt::Arguments<'_>) -> Error {
        let what = format_args!("saving in {}", self.root.display());
        Error::invalid(what, format_args!("{symptom}; the ranks must share a file system"))
    }

    fn commit(&self, step: u64, save_id: u64, sections: Vec<Vec<u8>>) -> Result<()> {
        let manifest = self.write_manifest(step, save_id, sections);
        // A job that was stopped for long in the middle of this save may have lost the directory.
        let manifest = manifest.and_then(|manifest| self.claim().map(|()| manifest));
        manifest.inspect_err(|_| self.abandon())?.commit()?;
        let layout = self.layout();
        self.ownership.saw(layout.committed_steps()?);
        layout.tidy_step(step, true)?;
        self.keep.map_or(Ok(()), |keep| layout.prune(step, keep, &self.damaged))
    }

    fn write_manifest(
        &self,
        step: u64,
        save_id: u64,
        mut sections: Vec<Vec<u8>>,
    ) -> Result<Replacement> {
        let (storage, layout) = (&self.options.storage, self.layout());
        let (folder, path) = (layout.folder(step), layout.manifest(step));
        let mut shards = Draft::new().map_err(no_index)?;
        for (rank, section) in sections.iter_mut().enumerate() {
            let bytes =
                u64::from_le_bytes(*section.last_chunk().expect("a size ends each message"));
            section.truncate(section.len() - 8);
            let file = shard_name(rank, save_id);
            match storage.open_member(&folder.join(&file)).and_then(|shard| Header::read(&shard)) {
                Err(Error::Damaged { reason, .. }) => {
                    let symptom = format_args!("rank 0 cannot read rank {rank}'s shard ({reason})");
                    return Err(self.not_shared(symptom));
                }
                other => other?,
            };
            shards.add(&Record::Shard(Shard { file, bytes })).map_err(no_index)?;
        }
        sections.insert(0, shards.finish().map_err(no_index)?);
        let written = Written { chunks_end: HEADER_BYTES, index: sections.concat() };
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
        let replacement = Replacement::begin(storage, &path)?;
        writer::write_index(replacement.file(), save_id, &written)?;
        Ok(replacement)
    }
}
