//! Training that outlives the loss of ranks and hosts, and takes in new ones.

mod exchange;
mod held;
mod keeper;
mod plan;

use dist_comm::{Group, Membership, Options};
use dist_core::state::{Restore, Snapshot, State};
use dist_core::{Error, Result};

pub use self::keeper::Keeper;

/// After this many groups in a row that ended before a step, the next would do no better.
const MAX_IDLE_GROUPS: usize = 20;

/// Runs `train` on the group of all ranks, and again on a new group each time that the job loses
/// ranks or gains some. The process and the training's state live on, so no step is lost.
///
/// `train` is the usual program. It builds its model and its trainer, and hands the trainer to
/// [`Keeper::keep`], which loads the state that the ranks had. It must make everything that it
/// takes from the group anew, such as a `Directory`, and pass every error on.
///
/// ```
/// use dist_comm::Options;
/// use dist_core::{LossSum, Parameter, Parameters, Result, Visitor};
/// use dist_train::{Config, DataParallel, Mesh, run_elastic};
///
/// struct Mean([f32; 1]);
///
/// impl Parameters for Mean {
///     fn visit(&mut self, visitor: Visitor<'_>) -> Result<()> {
///         visitor(Parameter::new("mean", &[1], &mut self.0))
///     }
/// }
///
/// let steps = run_elastic(&Options::default(), |group, keeper| -> Result<u64> {
///     let trainer = DataParallel::new(Mesh::new(group, &Config::default())?, Mean([0.0]))?;
///     let trainer = keeper.keep(group, trainer)?;
///     // Resume from a checkpoint here, if `trainer.steps()` is 0.
///     for _ in trainer.steps()..10 {
///         trainer.step(&[1, 2, 3], |model, micro| {
///             let error = micro.samples.iter().map(|&it| model.0[0] - it as f32).sum::<f32>();
///             micro.add_gradient("mean", &[micro.loss_factor * error])?;
///             Ok(LossSum { sum: error.abs().into(), weight: micro.samples.len() as f64 })
///         })?;
///     }
///     Ok(trainer.steps())
/// })?;
/// assert_eq!(steps, 10);
/// # Ok::<(), dist_core::Error>(())
/// ```
///
/// It returns once `train` has succeeded on every rank that is left. So if rank 0 is lost in what
/// follows the last step, another rank becomes rank 0 and does that. An error that is not the loss
/// of a rank is the program's own, and ends the job as usual.
///
/// The job regroups only under `distkit run` with a range of hosts or with restarts, and not on
/// MPI, Gloo or NCCL. Otherwise `train` runs once, on [`Group::from_env`]. Call this once in a
/// process.
pub fn run_elastic<S: State, R, E: From<Error>>(
    options: &Options,
    mut train: impl FnMut(&Group, &mut Keeper<S>) -> Result<R, E>,
) -> Result<R, E> {
    let failed = |error: dist_comm::Error| E::from(error.into());
    let Some(mut membership) = Membership::from_env(options).map_err(failed)? else {
        let group = Group::from_env(options).map_err(failed)?;
        return train(&group, &mut Keeper::default());
    };
    let mut keeper = Keeper::default();
    let never_joined = "the job has ended, or this process has already had its part in it";
    let mut outcome = Err(Error::invalid("joining the job", never_joined).into());
    while membership.wait(outcome.is_ok()) {
        keeper.put_aside();
        if keeper.idle_groups > MAX_IDLE_GROUPS && outcome.is_err() {
            membership.quit(keeper.has_trained());
            break;
        }
        outcome = membership.connect().map_err(failed).and_then(|group| train(&group, &mut keeper));
        // All that has worked before, so a failure before a new step is likely a newcomer's fault.
        let may_be_anothers = || keeper.has_trained() && keeper.is_before_first_step();
        if outcome.is_err() && !membership.has_lost_its_group() && !may_be_anothers() {
            membership.quit(keeper.has_trained());
            break;
        }
    }
    outcome
}

/// Two states for one [`Keeper`], such as a trainer and its [`Batches`](crate::Batches). It is
/// saved as `(&mut first, &mut second)` is.
#[derive(Debug)]
pub struct Pair<A, B>(pub A, pub B);

impl<A: State, B: State> State for Pair<A, B> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.0.save(to)?;
        self.1.save(to)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.0.load(from)?;
        self.1.load(from)
    }
}
