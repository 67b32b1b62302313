pub(crate) mod layout;
mod resume;
mod save;
mod share;
mod staging;
mod team;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use dist_core::State;
use dist_core::state::{Restore, Snapshot};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use resume::{Resumed, Skipped};

use self::layout::Layout;
use self::staging::Staging;
use self::team::Team;
use crate::sink::{self, Contents, Pieces, Sink};
use crate::{Error, Result, SaveOptions, structs};

/// What a save needs, and so what a background one takes along.
#[derive(Clone)]
struct Setup {
    root: PathBuf,
    team: Team,
    options: SaveOptions,
    keep: Option<usize>,
    /// Steps that resuming skipped, which do not count among those kept.
    damaged: BTreeSet<u64>,
}

impl Setup {
    fn layout(&self) -> Layout<'_> {
        Layout { storage: &self.options.storage, root: &self.root }
    }
}

/// A run's checkpoints, one for each step that it saved.
///
/// A crash at any moment leaves every committed step whole, even one that is being saved again.
/// With a group, saving, waiting and resuming are collective: every rank makes the same calls, and
/// if one fails they all get an error.
///
/// ```
/// use dist_ckpt::Directory;
/// # let folder = tempfile::tempdir()?;
///
/// let mut directory = Directory::new(folder.path().join("run")).keep_last(2);
/// let mut weights = vec![0.0f32; 1000];
/// for step in 1..=3 {
///     weights[0] += 1.0;
///     directory.save_struct_in_background(step, &weights)?;
/// }
/// directory.wait()?;
/// assert_eq!(directory.steps()?, [2, 3]);
///
/// let (loaded, resumed) = directory.resume_struct::<Vec<f32>>()?.expect("it has checkpoints");
/// assert_eq!((resumed.step, loaded), (3, weights));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Directory {
    setup: Setup,
    staging: Staging,
    background: Option<JoinHandle<(Staging, Result<()>)>>,
}

impl Directory {
    /// The checkpoints of one process under `path`, which the first save creates.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let (root, options) = (path.into(), SaveOptions::new());
        let setup =
            Setup { root, team: Team::Alone, options, keep: None, damaged: BTreeSet::new() };
        Self { setup, staging: Staging::default(), background: None }
    }

    /// The checkpoints of all the ranks of `group`, to each of which `path` must be the same folder.
    ///
    /// This call is collective. It makes a group of its own, so that the traffic of a background
    /// save cannot cross the caller's.
    #[cfg(feature = "comm")]
    pub fn shared(path: impl Into<PathBuf>, group: &dist_comm::Group) -> Result<Self> {
        let mut directory = Self::new(path);
        directory.setup.team = Team::Group(group.split(0, 0)?);
        Ok(directory)
    }

    /// After each save commits, removes all earlier steps but the last `count - 1`. Without this,
    /// every step is kept.
    pub fn keep_last(mut self, count: usize) -> Self {
        self.setup.keep = Some(count);
        self
    }

    /// How saves are encoded and reported.
    pub fn with_options(mut self, options: SaveOptions) -> Self {
        self.setup.options = options;
        self
    }

    /// The steps that are committed, ascending.
    pub fn steps(&self) -> Result<Vec<u64>> {
        self.setup.layout().committed_steps()
    }

    /// The folder of one step, for [`Checkpoint::open`](crate::Checkpoint::open).
    pub fn step_path(&self, step: u64) -> PathBuf {
        self.setup.layout().folder(step)
    }

    /// Saves `state` as `step`, and returns once it is durable.
    ///
    /// Each rank writes what only it holds, and a share of what is replicated. Replicas that
    /// differ and pieces that leave a gap are errors. If an earlier background save failed, this
    /// returns that error and saves nothing.
    pub fn save(&mut self, step: u64, state: &(impl State + ?Sized)) -> Result<()> {
        let contents = Snapshot::of(state).map(|snapshot| {
            move |sink: &mut dyn Sink| sink::emit_snapshot(&snapshot, Pieces::Kept, sink)
        });
        self.save_now(step, contents.map_err(Error::from))
    }

    /// Copies `state`, and then does [`Directory::save`] on another thread. Its error comes from
    /// the next save or from [`Directory::wait`]. The copy's memory is kept for the next one.
    pub fn save_in_background(&mut self, step: u64, state: &(impl State + ?Sized)) -> Result<()> {
        self.save_later(step, &|sink| {
            sink::emit_snapshot(&Snapshot::of(state)?, Pieces::Kept, sink)
        })
    }

    /// [`Directory::save`] for anything that serde can save. All of it counts as replicated.
    pub fn save_struct(&mut self, step: u64, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.save_now(step, Ok(|sink: &mut dyn Sink| structs::emit(value, sink)))
    }

    /// [`Directory::save_in_background`] for anything that serde can save.
    pub fn save_struct_in_background(
        &mut self,
        step: u64,
        value: &(impl Serialize + ?Sized),
    ) -> Result<()> {
        self.save_later(step, &|sink| structs::emit(value, sink))
    }

    /// Waits until the background save, if there is one, is durable or has failed. Dropping the
    /// directory also waits, but can only print the error.
    pub fn wait(&mut self) -> Result<()> {
        let Some(background) = self.background.take() else { return Ok(()) };
        let (staging, result) =
            background.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.staging = staging;
        result
    }

    /// Loads the newest sound checkpoint into `state`, or returns `None` if there is no checkpoint.
    ///
    /// All of a checkpoint is verified before `state` sees any of it. Damaged ones are skipped, and
    /// it is an error if all are. An error from `state` itself is returned, with no falling back.
    /// Nothing on the disk is changed.
    pub fn resume(&mut self, state: &mut (impl State + ?Sized)) -> Result<Option<Resumed>> {
        self.wait()?;
        let resumed = self.setup.resume(|checkpoint| Ok(state.load(&Restore::new(checkpoint))?))?;
        Ok(resumed.map(|((), resumed)| resumed))
    }

    /// [`Directory::resume`] for anything that serde can load.
    pub fn resume_struct<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Resumed)>> {
        self.wait()?;
        self.setup.resume(|checkpoint| checkpoint.load())
    }

    fn save_now(
        &mut self,
        step: u64,
        contents: Result<impl Fn(&mut dyn Sink) -> Result<()>>,
    ) -> Result<()> {
        self.wait()?;
        self.setup.save(step, contents)?;
        self.setup.damaged.remove(&step);
        Ok(())
    }

    fn save_later(&mut self, step: u64, contents: Contents<'_>) -> Result<()> {
        self.wait()?;
        let mut staging = mem::take(&mut self.staging);
        let (copied, setup) = (contents(&mut staging), self.setup.clone());
        let save = move || {
            let contents: Contents<'_> = &|sink: &mut dyn Sink| staging.emit(sink);
            let result = setup.save(step, copied.map(|()| contents));
            staging.clear();
            (staging, result)
        };
        let thread = thread::Builder::new().name("distkit-ckpt-save".into()).spawn(save);
        self.background =
            Some(thread.map_err(Error::io("start a thread to save in", &self.setup.root))?);
        self.setup.damaged.remove(&step);
        Ok(())
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if let Some(Ok((_, Err(error)))) = self.background.take().map(JoinHandle::join) {
            eprintln!("warning: a background save failed: {error}");
        }
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Directory").field(&self.setup.root).finish()
    }
}
