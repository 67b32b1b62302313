mod constants;
mod divergence;
mod ownership;
mod resume;
mod retention;
mod save;
mod share;
mod source;
mod staging;
mod team;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use dist_core::State;
use dist_core::state::{Restore, Snapshot};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use resume::Resumed;

use self::constants::LastStored;
use self::ownership::Ownership;
use self::source::Source;
use self::staging::Staging;
use self::team::Team;
use crate::layout::Layout;
use crate::storage::Generation;
use crate::{Error, Result, SaveOptions, structs};

/// Hears of a background save that failed, with its step.
type ReportFailure = dyn Fn(u64, &Error) + Send + Sync;

/// What a save needs, and so what a background one takes along.
#[derive(Clone)]
struct Setup {
    root: PathBuf,
    team: Team,
    options: SaveOptions,
    keep: Option<usize>,
    /// Steps that resuming skipped, which do not count among those kept.
    damaged: BTreeSet<u64>,
    ownership: Ownership,
    generation: Option<Generation>,
    last_constants: LastStored,
    report_failure: Arc<ReportFailure>,
}

impl Setup {
    fn layout(&self) -> Layout<'_> {
        Layout { storage: &self.options.storage, root: &self.root }
    }
}

/// A folder of a run's checkpoints, with one for each step that it saved.
///
/// A crash at any moment leaves every committed step whole, even one that is being saved again.
/// With a group, saving, waiting and resuming are collective: every rank makes the same calls, and
/// if one fails they all get an error.
///
/// From its first save, or from [`Directory::claim`], until it is dropped, no other job can save in
/// the same folder.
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
    /// Creates a handle for one process's checkpoints in the folder `path`, which the first save
    /// creates. With the feature `s3` it may be `s3://bucket/run`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let warn = |step: u64, error: &Error| {
            // A closed standard error must not cost the run its next save.
            _ = writeln!(std::io::stderr(), "warning: step {step} was not saved: {error}");
        };
        let setup = Setup {
            root: path.into(),
            team: Team::Alone,
            options: SaveOptions::new(),
            keep: None,
            damaged: BTreeSet::new(),
            ownership: Ownership::default(),
            generation: None,
            last_constants: LastStored::default(),
            report_failure: Arc::new(warn),
        };
        Self { setup, staging: Staging::default(), background: None }
    }

    /// Creates a handle for the checkpoints that all the ranks of `group` save together. `path`
    /// must be the same folder on every rank.
    ///
    /// This call is collective. It makes a group of its own, so that the traffic of a background
    /// save cannot cross the caller's. In an elastic job it has the group's
    /// [generation](Directory::with_generation).
    #[cfg(feature = "comm")]
    pub fn shared(path: impl Into<PathBuf>, group: &dist_comm::Group) -> Result<Self> {
        let mut directory = Self::new(path);
        directory.setup.team = Team::Group(group.split(0, 0)?);
        Ok(match group.generation() {
            Some(generation) => directory.with_generation(generation.job, generation.number),
            None => directory,
        })
    }

    /// Keeps only the last `count` steps, and at least one: after each save commits, all earlier
    /// steps but the last `count - 1` are removed. While a trainer's [`Health`](dist_core::Health)
    /// suggests that training is diverging, the last step from before that stays too. By default
    /// every step is kept.
    pub fn keep_last(mut self, count: usize) -> Self {
        self.setup.keep = Some(count);
        self
    }

    /// Sets the compression, the threads and the progress report of this directory's saves. The
    /// default is [`SaveOptions::new`].
    pub fn with_options(mut self, options: SaveOptions) -> Self {
        self.setup.options = options;
        self
    }

    /// Calls `report` on rank 0 with the step and the error as soon as a background save fails. By
    /// default a warning goes to standard error.
    pub fn with_failure_report(
        mut self,
        report: impl Fn(u64, &Error) + Send + Sync + 'static,
    ) -> Self {
        self.setup.report_failure = Arc::new(report);
        self
    }

    /// Lists the steps whose saves have committed, in ascending order.
    pub fn steps(&self) -> Result<Vec<u64>> {
        self.setup.layout().committed_steps()
    }

    /// Returns the path of the folder of `step`, which
    /// [`Checkpoint::open`](crate::Checkpoint::open) takes. The folder need not exist.
    pub fn step_path(&self, step: u64) -> PathBuf {
        self.setup.layout().folder(step)
    }

    /// Saves `state` as `step`, and returns once it is durable.
    ///
    /// Each rank writes what only it holds, and a share of what is replicated. Replicas that
    /// differ and pieces that leave a gap are errors. If an earlier background save failed, this
    /// one is still made, and the result is [`Error::EarlierSave`].
    ///
    /// [Constants](Snapshot::constants), such as frozen weights, are written by this directory's
    /// first save. While they stay the same, later steps share those files through hard links.
    pub fn save(&mut self, step: u64, state: &(impl State + ?Sized)) -> Result<()> {
        self.save_now(step, snapshot(state))
    }

    /// Copies `state`, and then does [`Directory::save`] on another thread. A failure is
    /// [reported](Directory::with_failure_report) at once, and is also the error of the next save
    /// or [`Directory::wait`]. The copy's memory is kept for the next one. Constants are not
    /// copied: they are linked, or written, before this returns.
    pub fn save_in_background(&mut self, step: u64, state: &(impl State + ?Sized)) -> Result<()> {
        self.save_later(step, snapshot(state))
    }

    /// Saves any `Serialize` value as `step`, as [`Directory::save`] saves a state. All of it
    /// counts as replicated, so every rank must pass the same value.
    pub fn save_struct(&mut self, step: u64, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.save_now(step, Ok(Source::Other(&|sink| structs::emit(value, sink))))
    }

    /// Copies any `Serialize` value and saves it as `step` on another thread, as
    /// [`Directory::save_in_background`] does with a state.
    pub fn save_struct_in_background(
        &mut self,
        step: u64,
        value: &(impl Serialize + ?Sized),
    ) -> Result<()> {
        self.save_later(step, Ok(Source::Other(&|sink| structs::emit(value, sink))))
    }

    /// Waits until the background save, if there is one, is durable or has failed. Dropping the
    /// directory also waits.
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
    /// it is an error if all are. So are those that a trainer saved after it had diverged, if an
    /// earlier one is left. An error from `state` itself is returned, with no falling back.
    /// Nothing on the disk is changed, so a program may read the folder of a job that is running.
    pub fn resume(&mut self, state: &mut (impl State + ?Sized)) -> Result<Option<Resumed>> {
        self.wait()?;
        let resumed = self.setup.resume(|checkpoint| Ok(state.load(&Restore::new(checkpoint))?))?;
        Ok(resumed.map(|((), resumed)| resumed))
    }

    /// Loads the newest sound checkpoint as any `Deserialize` value, or returns `None` if there is
    /// no checkpoint. It verifies and skips steps as [`Directory::resume`] does.
    pub fn resume_struct<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Resumed)>> {
        self.wait()?;
        self.setup.resume(|checkpoint| checkpoint.load())
    }

    fn save_now(&mut self, step: u64, source: Result<Source<'_>>) -> Result<()> {
        let earlier = self.wait();
        let outcome = self.setup.save(step, source);
        if outcome.is_ok() {
            self.setup.damaged.remove(&step);
        }
        after(earlier, outcome)
    }

    fn save_later(&mut self, step: u64, source: Result<Source<'_>>) -> Result<()> {
        let earlier = self.wait();
        if earlier.is_err() {
            // The error is likely to end the program, so this save must be over by then.
            return after(earlier, self.save_now(step, source));
        }
        let mut staging = mem::take(&mut self.staging);
        let copied = source.and_then(|source| source.emit_rest(&mut staging).map(|()| source));
        // The ranks make the same calls in the same order, whichever thread each makes them on.
        let with_constants = copied.as_ref().ok().filter(|source| source.has_constants());
        let begun = with_constants.map(|source| self.setup.begin(step, Ok(source)));
        let copied = copied.map(drop);
        let setup = self.setup.clone();
        let save = move || {
            let rest = Source::Other(&|sink| staging.emit(sink));
            let result = match begun {
                Some(begun) => begun.and_then(|begun| setup.finish(begun, rest)),
                None => setup.save(step, copied.map(|()| rest)),
            };
            if let (Err(error), 0) = (&result, setup.team.rank()) {
                (setup.report_failure)(step, error);
            }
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

fn snapshot(state: &(impl State + ?Sized)) -> Result<Source<'_>> {
    Ok(Source::Snapshot(Snapshot::of(state)?))
}

/// The outcome of a save, given that of the background save before it.
fn after(earlier: Result<()>, outcome: Result<()>) -> Result<()> {
    match earlier {
        Ok(()) => outcome,
        Err(cause) => {
            Err(Error::EarlierSave { cause: cause.into(), again: outcome.err().map(Box::new) })
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // A failure has been reported already.
        self.background.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Directory").field(&self.setup.root).finish()
    }
}
