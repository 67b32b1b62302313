//! What rank 0 writes about the steps: the log, the curves and the trace.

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

    /// Returns a warning for each file that has begun to fail.
    pub(super) fn add_step(&mut self, progress: &Progress) -> Vec<String> {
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
            self.log.as_mut().and_then(|log| log.append(progress.step, progress)),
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
