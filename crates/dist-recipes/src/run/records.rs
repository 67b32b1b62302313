//! What rank 0 writes about the steps: the log, the curves and the trace.

use dist_comm::Group;
use dist_core::{Result, Trace};
use dist_log::{Log, Position, TensorBoard, TraceFile};

use crate::{Config, Progress};

/// On the other ranks it is the default, which writes nothing.
#[derive(Default)]
pub(super) struct Records {
    log: Option<Log>,
    curves: Option<TensorBoard>,
    trace: Option<TraceFile>,
}

impl Records {
    /// `resumed` is the step that the run goes on after, and that step's loss if it is known.
    pub(super) fn open(config: &Config, resumed: Option<(u64, Option<f64>)>) -> Result<Self> {
        let position = resumed.map(|(step, loss)| Position::after(step).with_loss(loss));
        let open_curves = |folder| TensorBoard::open(folder, resumed.map(|(step, _)| step));
        Ok(Self {
            log: config.log.as_deref().map(|path| Log::open(path, position)).transpose()?,
            curves: config.tensorboard.as_deref().map(open_curves).transpose()?,
            trace: config.trace.as_deref().map(TraceFile::open).transpose()?,
        })
    }

    /// Collective: [`Self::open`] on rank 0 of a job that has regrouped, whatever its last rank 0 may
    /// still do. The curves go on after the step `drawn`.
    pub(super) fn take_over(
        config: &Config,
        group: &Group,
        (step, loss): (u64, Option<f64>),
        drawn: u64,
    ) -> Result<Self> {
        let confirm = || Ok(group.barrier()?);
        let generation = group.generation().map_or(0, |generation| generation.number);
        let position = Position::after(step).with_loss(loss);
        let log = match config.log.as_deref().filter(|_| group.rank() == 0) {
            Some(path) => Some(Log::take_over(path, position, generation, confirm)?),
            None => confirm().map(|()| None)?,
        };
        if group.rank() > 0 {
            return Ok(Self::default());
        }
        let open_curves = |folder| TensorBoard::take_over(folder, drawn);
        Ok(Self {
            log,
            curves: config.tensorboard.as_deref().map(open_curves).transpose()?,
            trace: config.trace.as_deref().map(TraceFile::open).transpose()?,
        })
    }

    /// Adds those of the `recent` steps that the log lacks, and draws those after `drawn`. A log that
    /// cannot be read is taken to end with `logged`. It returns warnings as [`Self::add_step`] does.
    pub(super) fn catch_up(&mut self, recent: &[Progress], logged: u64, drawn: u64) -> Vec<String> {
        let newest = recent.last().map_or(0, |progress| progress.step);
        let logged = self.log.as_ref().and_then(Log::last_step).unwrap_or(logged);
        // A line of a later step is an earlier run's.
        let logged = if logged > newest { 0 } else { logged };
        let mut failures = Vec::new();
        for progress in recent {
            if progress.step > logged {
                failures.extend(self.log(progress));
            }
            if progress.step > drawn {
                failures.extend(self.draw(progress));
            }
        }
        failures
    }

    /// Returns a warning for each file that has begun to fail.
    pub(super) fn add_step(&mut self, progress: &Progress) -> Vec<String> {
        self.log(progress).into_iter().chain(self.draw(progress)).collect()
    }

    fn log(&mut self, progress: &Progress) -> Option<String> {
        self.log.as_mut()?.append(progress.step, progress)
    }

    fn draw(&mut self, progress: &Progress) -> Vec<String> {
        // These are the tags of `transformers`' Trainer, so that its runs and ours share their plots.
        let scalars = [
            ("train/loss", progress.loss),
            ("train/learning_rate", Some(progress.lr)),
            ("train/grad_norm", Some(progress.gradient_norm)),
            ("train/tokens_per_s", Some(progress.tokens_per_s)),
            ("train/epoch", progress.epoch),
        ];
        let scalars =
            Vec::from_iter(scalars.into_iter().filter_map(|(tag, value)| Some((tag, value?))));
        let failures = [
            self.curves.as_mut().and_then(|curves| curves.append(progress.step, &scalars)),
            self.add_validation(progress.step, progress.val_loss),
        ];
        failures.into_iter().flatten().collect()
    }

    pub(super) fn write_trace(&self, traces: &[Trace]) -> Option<String> {
        self.trace.as_ref()?.write(traces)
    }

    pub(super) fn add_validation(&mut self, step: u64, loss: Option<f64>) -> Option<String> {
        self.curves.as_mut()?.append(step, &[("eval/loss", loss?)])
    }
}
