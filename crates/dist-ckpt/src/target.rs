//! Which files a save of one checkpoint may replace or remove.
//!
//! A save renames a new file over the old one, so it never writes through a link. It can harm only
//! the entries of its target's folder, and each one that it would touch is checked before it starts.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::format::header::Header;
use crate::identify::{FileType, identify};
use crate::layout::{MANIFEST, save_of_shard};
use crate::storage::{Kind, Storage, folder_of, is_on_store};
use crate::{Checkpoint, Error, Result, safetensors};

/// What is the same under every name of a file.
#[derive(PartialEq, Eq, Hash)]
enum FileId {
    Inode {
        device: u64,
        number: u64,
    },
    /// A store has no links, so an object has only one name.
    Object(PathBuf),
}

fn file_id(path: &Path) -> Option<FileId> {
    if is_on_store(path) {
        return Some(FileId::Object(path.to_owned()));
    }
    let metadata = fs::metadata(path).ok()?;
    Some(FileId::Inode { device: metadata.dev(), number: metadata.ino() })
}

/// The path that a save was asked to write.
pub(crate) struct Target<'a> {
    storage: &'a Storage,
    pub(crate) path: &'a Path,
    /// The names in the target's folder.
    neighbours: Vec<String>,
    /// The files of the checkpoint that is being converted.
    source_files: HashSet<FileId>,
    /// The source is a single file, and the target is that file.
    is_in_place: bool,
}

impl<'a> Target<'a> {
    /// Fails if writing `path` would harm `source` or another checkpoint.
    pub(crate) fn new(
        storage: &'a Storage,
        path: &'a Path,
        source: Option<&Checkpoint>,
    ) -> Result<Self> {
        storage.check(path)?;
        let neighbours = storage.list(folder_of(path))?;
        let mut source_files = HashSet::new();
        let mut is_in_place = false;
        if let Some(source) = source {
            source_files.extend(file_id(source.path()));
            is_in_place = source.shards().len() == 0
                && file_id(path).is_some_and(|id| source_files.contains(&id));
            source_files.extend(source.shards().filter_map(|shard| file_id(&shard)));
        }
        let target = Self { storage, path, neighbours, source_files, is_in_place };
        if target.lies_in_a_step() {
            return Err(target.refusal("it is in a step's folder, which only its run may write"));
        }
        target.check_replaceable(path)?;
        if source.is_some() && target.is_another_kind_of_file()? {
            return Err(target.refusal("it exists, and is not a checkpoint file"));
        }
        Ok(target)
    }

    fn refusal(&self, reason: impl Display) -> Error {
        Error::invalid(format_args!("saving {}", self.path.display()), reason)
    }

    fn lies_in_a_step(&self) -> bool {
        let is_named_as_a_step = || {
            let typed = folder_of(self.path);
            let folder = fs::canonicalize(typed).unwrap_or_else(|_| typed.to_owned());
            folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step-"))
        };
        let mut names = self.neighbours.iter();
        names.any(|name| save_of_shard(name).is_some() || name == MANIFEST && is_named_as_a_step())
    }

    /// Whether the target is something like `config.json`, by its name and by its first bytes.
    fn is_another_kind_of_file(&self) -> Result<bool> {
        let has_our_name = safetensors::is_named(self.path)
            || self.path.extension().is_some_and(|extension| extension == "dkpt");
        if has_our_name || self.storage.kind(self.path)? != Kind::File {
            return Ok(false);
        }
        let file = self.storage.open(self.path)?;
        let is_ours = matches!(identify(&file), Ok(FileType::Distkit | FileType::Safetensors));
        Ok(!is_ours && file.len()? > 0)
    }

    fn check_not_source(&self, file: &Path) -> Result<()> {
        if !self.is_in_place && file_id(file).is_some_and(|id| self.source_files.contains(&id)) {
            let reason =
                format_args!("it would replace {}, which its source needs", file.display());
            return Err(self.refusal(reason));
        }
        Ok(())
    }

    /// Fails if `file`, in the target's folder, is part of the source or of another checkpoint.
    pub(crate) fn check_replaceable(&self, file: &Path) -> Result<()> {
        if self.storage.kind(file)? != Kind::File {
            return Ok(());
        }
        self.check_not_source(file)?;
        let header = self.storage.open(file).and_then(|file| Header::read(&file));
        let owner = if header.is_ok_and(|header| header.save_id != 0) {
            "is part of a run's step".to_owned()
        } else if let Some(index) = self.other_index_that_lists(file) {
            format!("{index} lists")
        } else {
            return Ok(());
        };
        Err(self.refusal(format_args!("it would replace {}, which {owner}", file.display())))
    }

    /// The Hugging Face index that has the target's name, if the target is a single file.
    fn own_index(&self) -> PathBuf {
        self.path.with_added_extension("index.json")
    }

    fn other_index_that_lists(&self, file: &Path) -> Option<&String> {
        let own_index = self.own_index();
        self.neighbours.iter().filter(|name| name.ends_with(".index.json")).find(|name| {
            let index = self.path.with_file_name(name);
            // An index that cannot be read has nothing to lose.
            index != own_index
                && safetensors::listed_files(self.storage, &index)
                    .is_ok_and(|listed| listed.iter().any(|path| path == file))
        })
    }

    /// The files of an older index that a single safetensors file takes the place of. The index is
    /// last, so that the next save finds whatever a killed one left.
    pub(crate) fn older_index_files(&self) -> Result<Vec<PathBuf>> {
        let index = self.own_index();
        // A conversion in place brings no new weights, and so outdates none.
        if self.is_in_place || self.storage.kind(&index)? != Kind::File {
            return Ok(Vec::new());
        }
        let listed = match safetensors::listed_files(self.storage, &index) {
            Err(Error::NotACheckpoint { .. }) => Vec::new(),
            listed => listed?,
        };
        let mut files = Vec::new();
        for shard in listed {
            if shard.extension().is_some_and(|extension| extension == "safetensors")
                && shard != self.path
                && self.storage.kind(&shard)? == Kind::File
                && self.other_index_that_lists(&shard).is_none()
            {
                files.push(shard);
            }
        }
        files.push(index);
        files.iter().try_for_each(|file| self.check_not_source(file))?;
        Ok(files)
    }

    /// The older single file that would hide the target, which is an index. Readers choose between
    /// the two only under the name that they look for in a folder, so a file of another name stays.
    pub(crate) fn older_single_file(&self) -> Result<Option<PathBuf>> {
        let single = self.path.with_extension("").with_extension("");
        if !single.ends_with("model.safetensors") {
            return Ok(None);
        }
        self.check_replaceable(&single)?;
        Ok((self.storage.kind(&single)? == Kind::File).then_some(single))
    }

    /// Durably removes files that the target has outdated. A link goes, and not what it leads to.
    pub(crate) fn remove_outdated(&self, files: &[PathBuf]) -> Result<()> {
        let saved = file_id(self.path);
        // Where names ignore case, another spelling can be the new file itself.
        for file in files.iter().filter(|file| saved.is_none() || file_id(file) != saved) {
            self.storage.remove(file)?;
        }
        if files.is_empty() { Ok(()) } else { self.storage.sync_folder(folder_of(self.path)) }
    }
}
