//! Tensors that stay the same from one save to the next, such as frozen weights.
//!
//! Each rank writes its part of them to a shard of their own. While no rank's have changed, a later
//! step gets that shard as a hard link. So every step's folder is whole, and can be copied or
//! removed alone.

use std::io::BufRead;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Setup;
use super::save::Section;
use crate::format::draft;
use crate::format::header::Header;
use crate::format::index::{Chunk, Record};
use crate::label::Label;
use crate::layout::shard_name;
use crate::sink::{Contents, Sink};
use crate::{Error, Result, memory};

/// One rank's shard of constants.
#[derive(Clone)]
pub(super) struct Stored {
    /// Of all the constants that the rank held, whichever rank wrote them.
    hash: blake3::Hash,
    path: PathBuf,
    section: Section,
}

/// That of the last save that committed. A background save sets it.
pub(super) type LastStored = Arc<Mutex<Option<Stored>>>;

struct Hasher(blake3::Hasher);

impl Sink for Hasher {
    fn value(&mut self, _: &str, _: &str) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, label: Label) -> Result<bool> {
        let hashed = serde_json::to_writer(&mut self.0, &label);
        hashed.map(|()| true).map_err(|error| Error::invalid("hashing constants", error))
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.update(bytes);
        Ok(())
    }
}

impl Setup {
    /// Collective: puts the constants in a step's folder. Returns this rank's shard, and every
    /// rank's section.
    pub(super) fn store_constants(
        &self,
        step: u64,
        save_id: u64,
        constants: Contents<'_>,
    ) -> Result<(Stored, Vec<Section>)> {
        // Their shards are numbered after those of the rest.
        let number = self.team.size() + self.team.rank();
        let path = self.layout().folder(step).join(shard_name(number, save_id));
        let mut hasher = Hasher(blake3::Hasher::new());
        let hashed = constants(&mut hasher);
        let hash = hasher.0.finalize();

        // A store has no links, and the last step may be gone: then they are written, and not read.
        let last = self.last_constants.lock().clone().filter(|last| last.hash == hash);
        let linked = last.filter(|last| {
            self.options.storage.link(&last.path, &path).is_ok()
                && self.is_intact(last) == Some(true)
        });
        let message = linked.map(|last| last.section.into_message()).unwrap_or_default();
        let messages = self.team.agree(hashed.map(|()| message))?;
        let sections = if messages.iter().all(|message| !message.is_empty()) {
            messages.into_iter().map(Section::from_message).collect()
        } else {
            // The ranks divide the writing among them, so one that must write again makes all do so.
            self.team.all_succeed(self.options.storage.remove(&path))?;
            self.write_shards(step, save_id, number, constants)?
        };
        Ok((Stored { hash, path, section: sections[self.team.rank()].clone() }, sections))
    }

    /// Reads the whole shard. Damage to it would otherwise pass to every later step, although the
    /// right values are still in memory. `None` if it cannot be read.
    fn is_intact(&self, Stored { path, section, .. }: &Stored) -> Option<bool> {
        let file = self.options.storage.open(path).ok()?;
        let header = Header::read(&file).ok()?;
        let mut is_intact =
            (header.save_id, header.index_offset) == (section.save_id, section.bytes);
        let mut buffer = Vec::new();
        for line in draft::text(&section.index).ok()?.lines() {
            let Record::Part(part) = serde_json::from_str(&line.ok()?).ok()? else { continue };
            for Chunk(offset, len, checksum) in part.chunks {
                let stored = memory::room(&mut buffer, len as usize);
                file.read_at(offset, stored).ok()?;
                is_intact &= crc32fast::hash(stored) == checksum;
            }
        }
        Some(is_intact)
    }
}
