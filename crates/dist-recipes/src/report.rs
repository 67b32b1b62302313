use dist_core::Summary;
use dist_data::DataSummary;
use dist_train::Stats;
use serde::{Deserialize, Serialize};

/// An event that a training run reports to its observer, on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The model is built, and training is about to begin or go on.
    #[non_exhaustive]
    Started {
        /// The number of weights in the whole model.
        parameters: usize,
        /// The number of the model's weights that are frozen.
        frozen: usize,
        /// The step of the checkpoint that the run resumes from, or 0 for a new run.
        step: u64,
    },
    /// Something that the user should know, such as a damaged checkpoint that was passed over.
    Warning(String),
    /// A training step is done, with these measurements.
    Step(Progress),
    /// An [elastic run](crate::Recipe::run_elastic) goes on in a new group, with the state that its
    /// ranks had. A rank that has joined gets this in place of `Started`.
    #[non_exhaustive]
    Regrouped {
        /// The number of steps that the run has taken so far.
        step: u64,
    },
    /// An elastic run is complete, and this is its report. The run still survives the loss of rank
    /// 0 at this point, so a report that rank 0 shows here is shown at least once.
    Finished(Box<Report>),
}

/// The measurements of one training step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The number of steps taken so far, this one and those before a resume included.
    pub step: u64,
    /// The seconds spent in training steps since the run started or resumed. Validation and
    /// checkpoints are left out.
    pub seconds: f64,
    /// The mean loss of the global batch, or `None` if the step reported no loss.
    pub loss: Option<f64>,
    /// The step's learning rate, before any parameter group's factor.
    pub lr: f64,
    /// The norm of the step's mean gradient, before clipping.
    pub gradient_norm: f64,
    /// Whether the weights were updated. They are not if the gradient was not finite, or if nothing
    /// in the batch had a loss.
    pub applied: bool,
    /// The step's throughput over all ranks, in tokens or images per second.
    pub tokens_per_s: f64,
    /// The bytes that this rank has sent in training steps since the run started or resumed.
    pub bytes_sent: u64,
    /// The number of passes through the data so far. It is `None` unless the run counts epochs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<f64>,
    /// The mean loss of the held-out data. It is `None` in the steps that do not validate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
}

/// How a run ended. It serialises as the object that `distkit train --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The number of steps taken in all, those before a resume included.
    pub steps: u64,
    /// The number of steps that did not update the weights, as when the gradient was not finite.
    pub skipped_steps: u64,
    /// How often a launcher started a rank again, or all of them.
    pub restarts: usize,
    /// How often the ranks formed a new group, after losing a rank or to take in new ones.
    pub regroups: usize,
    /// Whether the run was asked to stop early. It is then not validated.
    pub interrupted: bool,
    /// Whether [`patience`](crate::Config::patience) ended the run before its last step.
    pub stopped_early: bool,
    /// With [`keep_best`](crate::Config::keep_best), the step whose weights the run ended with. The
    /// validation loss, the hash, the export and the sample are of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    /// The mean loss of the last training batch, if there is one.
    pub loss: Option<f64>,
    /// The mean loss of the held-out data with the final weights. It is `None` if nothing is held
    /// out, or if the run was interrupted.
    pub val_loss: Option<f64>,
    /// The fraction of the test images that are classified correctly. It is `None` for a language
    /// model, and if the run was interrupted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_accuracy: Option<f64>,
    /// The throughput of the median step, in tokens or images per second. It is `None` if no step
    /// was taken.
    pub tokens_per_s: Option<f64>,
    /// The bytes that all ranks sent in training steps, since they were last started or regrouped.
    pub bytes_sent: u64,
    /// The peak resident memory of the largest rank in MiB, a shared page counted once.
    pub peak_rss_mb: f64,
    /// The most MiB of activations that any rank kept for backward passes.
    pub peak_activation_mb: f64,
    /// The BLAKE3 hash of all the weights as little-endian `f32`, in name order, in hexadecimal.
    pub weights_hash: String,
    /// A summary of the training data that was read, and of what was left out.
    pub data: DataSummary,
    /// A summary of the validation data or the held-out examples, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_data: Option<DataSummary>,
    /// Text that a language model wrote at the end. Only rank 0 has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<String>,
    /// The trainer's statistics for this rank, such as its time in steps and the bytes it sent.
    #[serde(skip)]
    pub stats: Stats,
    /// The profiler's summary of where this rank's time went.
    #[serde(skip)]
    pub profile: Summary,
}
