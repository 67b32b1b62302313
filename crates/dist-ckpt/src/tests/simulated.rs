//! A disk in memory that knows what has been synced, and so what a loss of power could leave.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_core::RandomKey;
use parking_lot::Mutex;

use crate::storage::{Claim, File, FileSystem, Generation, Kind, Lock, Storage};

#[derive(Clone, Copy, PartialEq)]
enum Entry {
    Folder,
    File(usize),
}

/// Names that change together: one, or two for a rename.
type Change = Vec<(PathBuf, Option<Entry>)>;

#[derive(Clone, Default)]
struct Contents {
    visible: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

/// A disk at one moment.
#[derive(Clone, Default)]
pub(super) struct Image {
    files: Vec<Contents>,
    visible: BTreeMap<PathBuf, Entry>,
    synced: BTreeMap<PathBuf, Entry>,
    unsynced: Vec<Change>,
}

fn apply(names: &mut BTreeMap<PathBuf, Entry>, change: &Change) {
    for (path, entry) in change {
        match entry {
            Some(entry) => names.insert(path.clone(), *entry),
            None => names.remove(path),
        };
    }
}

fn overwrite(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

#[derive(Clone, Copy)]
enum Fate {
    Kept,
    Dropped,
    Garbled,
}

impl Image {
    fn entry(&self, path: &Path) -> io::Result<Entry> {
        let root = (path == Path::new("/")).then_some(Entry::Folder);
        root.or(self.visible.get(path).copied()).ok_or(ErrorKind::NotFound.into())
    }

    fn change(&mut self, change: Change) {
        apply(&mut self.visible, &change);
        self.unsynced.push(change);
    }

    fn add(&mut self, path: &Path, entry: Entry) -> io::Result<()> {
        self.entry(path.parent().unwrap())?;
        if self.entry(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.change(vec![(path.into(), Some(entry))]);
        Ok(())
    }

    fn children(&self, folder: &Path) -> Vec<String> {
        let children = self.visible.keys().filter(|path| path.parent() == Some(folder));
        children.map(|path| path.file_name().unwrap().to_str().unwrap().into()).collect()
    }

    pub(super) fn file_count(&self) -> usize {
        self.visible.values().filter(|&&entry| entry != Entry::Folder).count()
    }

    /// The bytes of every file that was ever written.
    pub(super) fn bytes_written(&self) -> usize {
        self.files.iter().map(|file| file.visible.len()).sum()
    }

    fn outcome(&self, keeps: impl Fn(usize) -> bool, fate: impl Fn(usize) -> Fate) -> Self {
        let mut names = self.synced.clone();
        let kept = self.unsynced.iter().enumerate().filter(|(number, _)| keeps(*number));
        kept.for_each(|(_, change)| apply(&mut names, change));
        let all = names.clone();
        names.retain(|path, _| {
            path.ancestors().all(|up| up.parent().is_none() || all.contains_key(up))
        });
        let mut fates = (0..).map(fate);
        let files = self.files.iter().map(|file| {
            let mut bytes = file.synced.clone();
            for (offset, written) in &file.unsynced {
                let garbled: Vec<u8> = written.iter().map(|byte| byte ^ 0x5a).collect();
                match fates.next().unwrap() {
                    Fate::Kept => overwrite(&mut bytes, *offset, written),
                    Fate::Garbled => overwrite(&mut bytes, *offset, &garbled),
                    Fate::Dropped => {}
                }
            }
            Contents { visible: bytes.clone(), synced: bytes, unsynced: Vec::new() }
        });
        Self { files: files.collect(), visible: names.clone(), synced: names, unsynced: Vec::new() }
    }

    /// What could be on the disk if the power went now: all unsynced writes kept, dropped or
    /// garbled; each unsynced change of a name kept alone, and lost alone; and random mixtures.
    pub(super) fn after_power_loss(&self) -> Vec<Self> {
        let fates = [Fate::Kept, Fate::Dropped, Fate::Garbled];
        let mut outcomes = vec![self.outcome(|_| false, |_| Fate::Dropped)];
        outcomes.extend(fates.map(|fate| self.outcome(|_| true, |_| fate)));
        for one in 0..self.unsynced.len() {
            outcomes.push(self.outcome(|number| number == one, |_| Fate::Kept));
            outcomes.push(self.outcome(|number| number != one, |_| Fate::Kept));
        }
        for seed in 0..2 {
            let draw = |name, number: usize| RandomKey::new(seed).named(name).bits(number as u64);
            let fate = |number| fates[draw("writes", number) as usize % 3];
            outcomes.push(self.outcome(|number| draw("names", number) % 2 == 0, fate));
        }
        outcomes
    }
}

/// How one rank's calls go wrong.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Fault {
    #[default]
    None,
    /// This call, counted from 0, and every later one fail.
    DiesAt(usize),
    /// This call alone fails.
    FailsAt(usize),
    Full,
    HasNoLinks,
    IgnoresFileSyncs,
    IgnoresFolderSyncs,
}

#[derive(Clone, Default)]
pub(super) struct Disk {
    now: Arc<Mutex<Image>>,
    /// The disk before each call that could change it.
    history: Arc<Mutex<Vec<Image>>>,
    fault: Fault,
    calls: Arc<AtomicUsize>,
    /// Every call waits for this.
    pub(super) gate: Arc<Mutex<()>>,
}

impl Disk {
    pub(super) fn new(image: Image) -> Self {
        Self { now: Arc::new(Mutex::new(image)), ..Self::default() }
    }

    /// One rank's view of the disk, with a count of calls of its own.
    pub(super) fn with(&self, fault: Fault) -> Self {
        Self { fault, calls: Arc::default(), ..self.clone() }
    }

    pub(super) fn storage(&self) -> Storage {
        Storage { disk: Arc::new(self.clone()), store: None }
    }

    pub(super) fn image(&self) -> Image {
        self.now.lock().clone()
    }

    pub(super) fn history(&self) -> Vec<Image> {
        self.history.lock().clone()
    }

    pub(super) fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    fn look<R>(&self, call: impl FnOnce(&mut Image) -> io::Result<R>) -> io::Result<R> {
        drop(self.gate.lock());
        match (self.fault, self.calls.fetch_add(1, Relaxed)) {
            (Fault::DiesAt(first), number) if number >= first => Err(io::Error::other("no power")),
            (Fault::FailsAt(only), number) if number == only => Err(io::Error::other("a glitch")),
            _ => call(&mut self.now.lock()),
        }
    }

    fn alter<R>(&self, call: impl FnOnce(&mut Image) -> io::Result<R>) -> io::Result<R> {
        self.look(|image| {
            self.history.lock().push(image.clone());
            call(image)
        })
    }
}

impl FileSystem for Disk {
    fn kind(&self, path: &Path) -> io::Result<Kind> {
        self.look(|image| match image.entry(path) {
            Ok(Entry::Folder) => Ok(Kind::Folder),
            Ok(Entry::File(_)) => Ok(Kind::File),
            Err(_) => Ok(Kind::Missing),
        })
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.look(|image| image.entry(folder).map(|_| image.children(folder)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        match self.look(|image| image.entry(path))? {
            Entry::File(number) => Ok(Box::new(Handle { disk: self.clone(), number })),
            Entry::Folder => Err(ErrorKind::IsADirectory.into()),
        }
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.alter(|image| {
            let number = image.files.len();
            image.add(path, Entry::File(number))?;
            image.files.push(Contents::default());
            Ok(Box::new(Handle { disk: self.clone(), number }) as _)
        })
    }

    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.alter(|image| image.add(path, Entry::Folder))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.alter(|image| {
            let entry = image.entry(from)?;
            image.change(vec![(to.into(), Some(entry)), (from.into(), None)]);
            Ok(())
        })
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        if self.fault == Fault::HasNoLinks {
            return Err(ErrorKind::Unsupported.into());
        }
        self.alter(|image| image.add(to, image.entry(from)?))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.alter(|image| image.entry(path).map(|_| image.change(vec![(path.into(), None)])))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        if !self.now.lock().children(path).is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.remove(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        self.alter(|Image { synced, unsynced, .. }| {
            let is_synced = |change: &mut Change| {
                change[0].0.parent() == Some(path) && self.fault != Fault::IgnoresFolderSyncs
            };
            unsynced.extract_if(.., is_synced).for_each(|change| apply(synced, &change));
            Ok(())
        })
    }

    fn try_lock(&self, path: &Path) -> io::Result<Option<Lock>> {
        self.look(|image| image.entry(path)).map(|_| Some(Box::new(()) as _))
    }

    fn claim(&self, folder: &Path, _: Option<Generation>) -> io::Result<Option<Box<dyn Claim>>> {
        self.look(|image| image.entry(folder)).map(|_| Some(Box::new(Uncontested) as _))
    }
}

struct Uncontested;

impl Claim for Uncontested {
    fn is_held(&self) -> io::Result<bool> {
        Ok(true)
    }
}

struct Handle {
    disk: Disk,
    number: usize,
}

impl File for Handle {
    fn len(&self) -> io::Result<u64> {
        self.disk.look(|image| Ok(image.files[self.number].visible.len() as u64))
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.disk.look(|image| {
            let rest = image.files[self.number].visible.get(offset as usize..);
            io::Read::read_exact(&mut rest.unwrap_or_default(), bytes)
        })
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.disk.alter(|image| {
            if self.disk.fault == Fault::Full {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            let file = &mut image.files[self.number];
            overwrite(&mut file.visible, offset as usize, bytes);
            file.unsynced.push((offset as usize, bytes.to_vec()));
            Ok(())
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.alter(|image| {
            if self.disk.fault != Fault::IgnoresFileSyncs {
                let file = &mut image.files[self.number];
                (file.synced, file.unsynced) = (file.visible.clone(), Vec::new());
            }
            Ok(())
        })
    }
}
