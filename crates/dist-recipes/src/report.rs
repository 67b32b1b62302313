use dist_core::Summary;
use dist_data::DataSummary;
use dist_train::Stats;
use serde::{Deserialize, Serialize};

/// What a run tells its caller on the way, on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The model is built, and training is about to begin or go on.
    #[non_exhaustive]
    Started {
        /// The number of weights in the whole model.
        parameters: usize,
        /// How many of them are frozen.
        frozen: usize,
        /// The step of the checkpoint that it resumes from, or 0.
        step: u64,
    },
    /// Something that the user should know, such as a damaged checkpoint that was passed over.
    Warning(String),
    /// A step is done.
    Step(Progress),
    /// An [elastic run](crate::Recipe::run_elastic) goes on in a new group, with the state that its
    /// ranks had. A rank that has joined gets this in place of `Started`.
    #[non_exhaustive]
    Regrouped {
        /// Steps so far.
        step: u64,
    },
    /// An elastic run is complete, but still outlives rank 0. So if rank 0 shows the report here, it
    /// is shown at least once.
    Finished(Box<Report>),
}

/// One step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// Steps so far.
    pub step: u64,
    /// Time in steps since the run started or resumed. Validation and checkpoints are left out.
    pub seconds: f64,
    /// The batch's mean loss.
    pub loss: Option<f64>,
    /// The learning rate.
    pub lr: f64,
    /// The gradient's norm before clipping.
    pub gradient_norm: f64,
    /// Whether the weights were updated.
    pub applied: bool,
    /// Tokens or images per second in this step.
    pub tokens_per_s: f64,
    /// Bytes that this rank's steps have sent since then.
    pub bytes_sent: u64,
    /// Passes through the data so far, in a run that counts epochs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<f64>,
    /// The mean loss of the held-out data, in the steps that measure it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
}

/// How a run ended. It serialises as the object that `distkit train --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Steps in all, those before a resume included.
    pub steps: u64,
    /// How many of them were not applied.
    pub skipped_steps: u64,
    /// How often a launcher started a rank again, or all of them.
    pub restarts: usize,
    /// How often the ranks made a new group, after a loss or to take in new ones.
    pub regroups: usize,
    /// Whether the run was asked to stop early. It is then not validated.
    pub interrupted: bool,
    /// Whether [`patience`](crate::Config::patience) ended it before its last step.
    pub stopped_early: bool,
    /// With [`keep_best`](crate::Config::keep_best), the step whose weights the run ended with. The
    /// validation loss, the hash, the export and the sample are of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    /// The last batch's mean loss.
    pub loss: Option<f64>,
    /// The mean loss of the held-out data.
    pub val_loss: Option<f64>,
    /// The share of the test images that are classified correctly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_accuracy: Option<f64>,
    /// Tokens or images per second in the median step.
    pub tokens_per_s: Option<f64>,
    /// Bytes that the steps of all ranks sent, since they were last started or regrouped.
    pub bytes_sent: u64,
    /// The peak resident memory of the largest rank in MiB, a shared page counted once.
    pub peak_rss_mb: f64,
    /// The most MiB of activations that any rank kept for backward passes.
    pub peak_activation_mb: f64,
    /// BLAKE3 of the whole `f32` weights, little-endian, in name order.
    pub weights_hash: String,
    /// How much data was read, and what was left out.
    pub data: DataSummary,
    /// The same for the validation data or the held-out examples, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_data: Option<DataSummary>,
    /// Text that a language model wrote at the end. Only rank 0 has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<String>,
    /// What this rank's steps cost.
    #[serde(skip)]
    pub stats: Stats,
    /// Where this rank's time went.
    #[serde(skip)]
    pub profile: Summary,
}
