//! The settings of a training run, and their checks.

mod groups;
mod schedule;

use std::fmt::Display;

use dist_amp::{LossScaler, Precision, ScalerConfig};
use dist_core::{Error, Result};
use serde::{Deserialize, Serialize};

pub use self::groups::ParameterGroup;
pub(crate) use self::groups::Settings;
pub use self::schedule::{Decay, LrSchedule};
use crate::rules::Rule;

/// The built-in optimizers. Each computes as PyTorch's does, with its settings from [`Config`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay, as `torch.optim.AdamW`. This is the default.
    #[default]
    AdamW,
    /// Gradient descent with momentum, as `torch.optim.SGD`. Weight decay is added to the gradient.
    Sgd,
    /// [`Muon`](crate::Muon) for the hidden matrices, and AdamW for the rest: vectors, and matrices
    /// whose names mark them as an embedding or a head. Those names have a part `wte`, `wpe`,
    /// `head`, `lm_head`, `classifier` or `score`, a word `emb` or `embed…`, or start with
    /// `output`.
    Muon,
}

/// Everything that decides how a model is trained. Start from `Config::default()`. With serde, the
/// keys are the field names with hyphens, and all are optional.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Config {
    /// The seed of the initial weights, of dropout and of random compression. The default is 0.
    pub seed: u64,
    /// The number of samples in one forward pass on one rank. Gradients are accumulated over as
    /// many micro-batches as the global batch needs. The default is 4. Unlike the layout of the
    /// ranks, it changes the bits of the result.
    pub micro_batch: usize,
    /// The built-in optimizer that updates the weights. The default is AdamW.
    pub optimizer: Optimizer,
    /// An update rule of your own, in place of `optimizer`, which must then stay at its default.
    /// There is none by default, and a configuration file cannot give one.
    #[serde(skip)]
    pub rule: Option<Rule>,
    /// The parameter groups, which give some parameters their own learning rate, weight decay or
    /// optimizer, or freeze them. There are none by default.
    pub groups: Vec<ParameterGroup>,
    /// The peak learning rate, which the schedule scales. The default is 10⁻³.
    pub lr: f64,
    /// The number of updates over which the learning rate rises linearly to `lr`. The default is 0.
    /// A skipped step is not an update.
    pub warmup_steps: u64,
    /// How the learning rate falls after the warm-up. By default it stays constant.
    pub decay: Decay,
    /// The update at which the learning rate's decay ends, counted from the start of training. The
    /// default is 0, and with any `decay` but the constant one it must be above `warmup_steps`.
    pub decay_steps: u64,
    /// The learning rate at the end of the decay and after it, at most `lr`. The default is 0.
    pub min_lr: f64,
    /// The number of updates over which the learning rate falls under [`Decay::Wsd`]. With 0, the
    /// default, it falls over the last fifth of the updates between the warm-up and `decay_steps`.
    pub cooldown_steps: u64,
    /// A learning-rate schedule of your own. It is an error to set `warmup_steps` or `decay` too.
    /// There is none by default, and a configuration file cannot give one.
    #[serde(skip)]
    pub lr_schedule: Option<LrSchedule>,
    /// The momentum of SGD and Muon, and AdamW's β₁, from 0 to below 1. The default is 0.9.
    pub momentum: f64,
    /// AdamW's β₂, from 0 to below 1. The default is 0.95, where PyTorch's is 0.999.
    pub beta2: f64,
    /// AdamW's ε, which is added to the denominator and must be above 0. The default is 10⁻⁸.
    pub epsilon: f64,
    /// The weight decay of the parameters with two axes or more. Biases and norms' gains decay only
    /// if a group says so. The default is 0.
    pub weight_decay: f64,
    /// The global gradient norm above which the gradient is scaled down, like `max_norm` of
    /// PyTorch's `clip_grad_norm_`. The default is 1, and 0 turns clipping off.
    pub clip: f64,
    /// The type of the working weights, the activations and their gradients under mixed precision.
    /// The default is `f32`.
    pub precision: Precision,
    /// The settings of the loss scaler, the counterpart of PyTorch's `GradScaler`. The loss is
    /// scaled only under the precision `f16`, but the limit on skipped steps always holds.
    pub scaler: ScalerConfig,
    /// The number of compute threads per rank, at most 1,024. With 0, the default, each rank uses
    /// its part of the host's cores.
    pub threads: usize,
    /// The size in MiB of the buckets in which gradients are reduced, like DDP's `bucket_cap_mb`. A
    /// larger parameter has a bucket to itself. The default is 25.
    pub bucket_mb: f64,
    /// Whether buckets of gradients are reduced while the backward pass still runs. The default is
    /// true.
    pub overlap: bool,
    /// Whether gradients are added one after another, and across ranks with the group's own
    /// all-reduce. That saves about log₂(micro-batches per rank) copies of them, but the bits of
    /// the result then depend on the layout. The default is false.
    pub unordered_sum: bool,
    /// Whether to keep only the inputs of each layer or segment and run it again in the backward
    /// pass, like `torch.utils.checkpoint`. The default is false.
    pub recompute: bool,
    /// The ZeRO stage, which says what the replicas shard: 1 the optimizer's state, 2 also the
    /// gradients, and 3 also the weights, as FSDP does. With 0, the default, nothing is sharded.
    pub zero: u8,
    /// The number of tensor-parallel ranks that split each layer. The default is 1, and more need a
    /// `Trainer` with layers that are written for it.
    pub tensor: usize,
    /// The number of ranks in each pipeline. The default is 1, which is no pipeline parallelism.
    /// More need the feature `pipeline`.
    pub stages: usize,
    /// The pipeline schedule, which orders the forward and backward passes. The default is 1F1B.
    #[cfg(feature = "pipeline")]
    pub schedule: dist_pipeline::ScheduleKind,
    /// The number of model chunks (virtual stages) on each rank under the interleaved pipeline
    /// schedule. The default is 2, and other schedules ignore it.
    #[cfg(feature = "pipeline")]
    pub chunks: usize,
    /// How many of the last ranks are parameter servers, which share the optimizer's work and
    /// compute no gradient. The default is 0. Servers cannot be combined with `zero`, `stages` or
    /// `tensor`.
    pub servers: usize,
    /// How many steps a worker may run ahead of the parameter servers' weights, at most 64. With 0,
    /// the default, training is synchronous. More need `servers`, and a precision other than `f16`.
    pub staleness: usize,
    /// How gradients are compressed between replicas, like a DDP communication hook. By default
    /// they are not. It cannot be combined with ZeRO-2 or ZeRO-3, `tensor` or `servers`.
    #[cfg(feature = "compress")]
    pub compress: dist_compress::Compression,
    /// The settings for the method in `compress`: the step at which compression starts, the
    /// smallest tensor that is compressed, error feedback and momentum correction.
    #[cfg(feature = "compress")]
    pub compression: dist_compress::SumConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            micro_batch: 4,
            optimizer: Optimizer::AdamW,
            rule: None,
            groups: Vec::new(),
            lr: 1e-3,
            warmup_steps: 0,
            decay: Decay::Constant,
            decay_steps: 0,
            min_lr: 0.0,
            cooldown_steps: 0,
            lr_schedule: None,
            momentum: 0.9,
            beta2: 0.95,
            epsilon: 1e-8,
            weight_decay: 0.0,
            clip: 1.0,
            precision: Precision::F32,
            scaler: ScalerConfig::default(),
            threads: 0,
            bucket_mb: 25.0,
            overlap: true,
            unordered_sum: false,
            recompute: false,
            zero: 0,
            tensor: 1,
            stages: 1,
            #[cfg(feature = "pipeline")]
            schedule: Default::default(),
            #[cfg(feature = "pipeline")]
            chunks: 2,
            servers: 0,
            staleness: 0,
            #[cfg(feature = "compress")]
            compress: Default::default(),
            #[cfg(feature = "compress")]
            compression: Default::default(),
        }
    }
}

fn require(holds: bool, key: &str, expected: &str, actual: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::mismatch(key, expected, actual)) }
}

fn require_rate(key: &str, value: f64) -> Result<()> {
    require(value.is_finite() && value >= 0.0, key, "a finite number of at least 0", value)
}

/// The first of the `conflicts` that holds, as an error: (holds, the options, why not).
pub(crate) fn refuse(conflicts: &[(bool, &str, &str)]) -> Result<()> {
    let conflict = conflicts.iter().find(|(holds, ..)| *holds);
    conflict.map_or(Ok(()), |(_, options, reason)| Err(Error::invalid(options, reason)))
}

impl Config {
    /// Checks every value, and that the layout makes sense on this many ranks. [`Mesh::new`] calls
    /// it; call it yourself to fail before any rank is started.
    ///
    /// [`Mesh::new`]: crate::Mesh::new
    pub fn validate(&self, ranks: usize) -> Result<()> {
        self.validate_values()?;
        self.validate_groups()?;
        self.validate_combination()?;
        #[cfg(feature = "compress")]
        if self.compress != dist_compress::Compression::NONE {
            self.allows_compression()?;
        }
        require(
            self.servers < ranks,
            "servers",
            &format!("fewer than the {ranks} ranks"),
            self.servers,
        )?;
        let per_replica = self.stages.saturating_mul(self.tensor);
        let expected = format!("a multiple of stages × tensor = {per_replica}");
        require(ranks.is_multiple_of(per_replica), "ranks", &expected, ranks)
    }

    fn validate_values(&self) -> Result<()> {
        for (key, value) in [
            ("lr", self.lr),
            ("min-lr", self.min_lr),
            ("weight-decay", self.weight_decay),
            ("clip", self.clip),
        ] {
            require_rate(key, value)?;
        }
        for (key, value) in [("epsilon", self.epsilon), ("bucket-mb", self.bucket_mb)] {
            require(value.is_finite() && value > 0.0, key, "a finite number above 0", value)?;
        }
        for (key, value) in [("momentum", self.momentum), ("beta2", self.beta2)] {
            require((0.0..1.0).contains(&value), key, "at least 0 and below 1", value)?;
        }
        for (key, value) in
            [("micro-batch", self.micro_batch), ("tensor", self.tensor), ("stages", self.stages)]
        {
            require(value > 0, key, "at least 1", value)?;
        }
        require(self.zero <= 3, "zero", "0 to 3", self.zero)?;
        require(self.threads <= 1024, "threads", "at most 1024", self.threads)?;
        require(self.staleness <= 64, "staleness", "at most 64", self.staleness)?;
        if self.decay != Decay::Constant {
            let expected = format!("more than the {} of warm-up", self.warmup_steps);
            require(
                self.decay_steps > self.warmup_steps,
                "decay-steps",
                &expected,
                self.decay_steps,
            )?;
            require(self.min_lr <= self.lr, "min-lr", "at most lr", self.min_lr)?;
            let after_warmup = self.decay_steps - self.warmup_steps;
            let expected =
                format!("at most the {after_warmup} between the warm-up and decay-steps");
            require(self.cooldown() <= after_warmup, "cooldown-steps", &expected, self.cooldown())?;
        }
        LossScaler::new(self.scaler).map(drop)
    }

    fn validate_combination(&self) -> Result<()> {
        let served = self.servers > 0;
        let stale = self.staleness > 0;
        refuse(&[
            (
                self.rule.is_some() && self.optimizer != Optimizer::default(),
                "rule with optimizer",
                "a rule of your own takes the optimizer's place, so set one of them",
            ),
            (
                self.lr_schedule.is_some()
                    && (self.warmup_steps > 0 || self.decay != Decay::Constant),
                "lr_schedule with warmup-steps or decay",
                "a schedule of your own takes their place, so put them in it",
            ),
            (
                self.cooldown_steps > 0 && self.decay != Decay::Wsd,
                "cooldown-steps",
                "only the decay wsd has a cooldown",
            ),
            (
                self.stages > 1 && !cfg!(feature = "pipeline"),
                "stages",
                "they need dist-train's feature `pipeline`",
            ),
            (
                served && self.zero > 0,
                "servers with zero",
                "servers already hold the optimizer's state",
            ),
            (
                served && (self.stages > 1 || self.tensor > 1),
                "servers with stages or tensor",
                "a server serves workers that each hold the whole model",
            ),
            (stale && !served, "staleness without servers", "only a server's weights can be stale"),
            (
                stale && self.precision == Precision::F16,
                "staleness with f16",
                "workers would run ahead of the loss scale; use bf16",
            ),
        ])
    }

    #[cfg(feature = "compress")]
    pub(crate) fn allows_compression(&self) -> Result<()> {
        refuse(&[
            (
                self.zero >= 2,
                "compress with zero 2 or 3",
                "error feedback keeps a whole gradient on every rank, which those levels exist to avoid",
            ),
            (
                self.tensor > 1,
                "compress with tensor",
                "ranks would round the weights that they share differently, and drift apart",
            ),
            (
                self.servers > 0,
                "compress with servers",
                "compressed sums go to every rank, not to a server",
            ),
        ])
    }

    pub(crate) fn loss_scaler(&self) -> Result<LossScaler> {
        let mut config = self.scaler;
        if self.precision != Precision::F16 {
            config = ScalerConfig::fixed(1.0);
            config.max_consecutive_skips = self.scaler.max_consecutive_skips;
        }
        LossScaler::new(config)
    }

    /// Whether each rank updates only its own shard of the weights.
    pub(crate) fn shards_updates(&self) -> bool {
        self.zero > 0 || self.servers > 0
    }

    pub(crate) fn bucket_elements<T>(&self) -> usize {
        (self.bucket_mb * f64::from(1 << 20)) as usize / size_of::<T>()
    }
}
