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

/// The built-in update rules. Each follows PyTorch's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay.
    #[default]
    AdamW,
    /// Gradient descent with momentum. Weight decay is added to the gradient.
    Sgd,
    /// [`Muon`](crate::Muon) for the hidden matrices, and AdamW for the rest: vectors, and matrices
    /// whose names mark them as an embedding or a head. Those names have a part `wte`, `wpe`,
    /// `head`, `lm_head`, `classifier` or `score`, a word `emb` or `embed…`, or start with `output`.
    Muon,
}

/// Everything that decides how a model is trained. Start from `Config::default()`. With serde, the
/// keys are the field names with hyphens, and all are optional.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Config {
    /// The seed of the first weights, of dropout and of random compression: 0.
    pub seed: u64,
    /// Samples per forward pass: 4. Unlike the layout, it changes the bits.
    pub micro_batch: usize,
    /// The update rule: AdamW.
    pub optimizer: Optimizer,
    /// An update rule of your own, in place of `optimizer`. Only code can give it.
    #[serde(skip)]
    pub rule: Option<Rule>,
    /// Parameters with a rate, a decay or a rule of their own, and frozen ones: none.
    pub groups: Vec<ParameterGroup>,
    /// The peak learning rate: 10⁻³.
    pub lr: f64,
    /// Updates over which the learning rate rises linearly to its peak: 0.
    pub warmup_steps: u64,
    /// What the learning rate does after the warm-up: it stays constant.
    pub decay: Decay,
    /// The update at which a decay ends, the warm-up counted.
    pub decay_steps: u64,
    /// The learning rate at which a decay ends: 0.
    pub min_lr: f64,
    /// The updates over which [`Decay::Wsd`] falls. With 0, the default, they are the last fifth of
    /// those after the warm-up.
    pub cooldown_steps: u64,
    /// A schedule of your own, in place of the warm-up and the decay. Only code can give it.
    #[serde(skip)]
    pub lr_schedule: Option<LrSchedule>,
    /// The momentum of SGD and Muon, and AdamW's β₁: 0.9.
    pub momentum: f64,
    /// AdamW's β₂: 0.95.
    pub beta2: f64,
    /// AdamW's ε: 10⁻⁸.
    pub epsilon: f64,
    /// The weight decay of matrices: 0. Biases and norms' gains decay only if a group says so.
    pub weight_decay: f64,
    /// The global gradient norm above which a gradient is scaled down: 1. With 0, none is.
    pub clip: f64,
    /// The type of working weights, activations and their gradients: `f32`.
    pub precision: Precision,
    /// The loss scaler. Its scale is used only with `f16`; its limit on skipped steps always is.
    pub scaler: ScalerConfig,
    /// Compute threads per rank. With 0, the default, each rank uses its part of the cores.
    pub threads: usize,
    /// The MiB of gradient that are reduced together: 25. A larger parameter has a bucket to itself.
    pub bucket_mb: f64,
    /// Whether buckets are reduced while the backward pass still runs: yes.
    pub overlap: bool,
    /// Adds gradients one after another, and across ranks with the group's own all-reduce. That
    /// saves about log₂(micro-batches per rank) copies of them, and gives up the same bits.
    pub unordered_sum: bool,
    /// Keeps only the inputs of each layer or segment, and runs it again in the backward pass.
    pub recompute: bool,
    /// What replicas shard: 1 the optimizer's state, 2 also the gradients, 3 also the weights.
    pub zero: u8,
    /// Ranks that split each layer: 1.
    pub tensor: usize,
    /// Ranks in each pipeline: 1. More need the feature `pipeline`.
    pub stages: usize,
    /// The order in which a pipeline works: 1F1B.
    #[cfg(feature = "pipeline")]
    pub schedule: dist_pipeline::ScheduleKind,
    /// Parts of the model per rank under the interleaved schedule: 2.
    #[cfg(feature = "pipeline")]
    pub chunks: usize,
    /// How many of the last ranks are parameter servers, which share the optimizer's work and
    /// compute no gradient: 0.
    pub servers: usize,
    /// How many steps a worker may run ahead of the servers' weights: 0, which is synchronous.
    pub staleness: usize,
    /// How gradients are compressed between replicas: not at all.
    #[cfg(feature = "compress")]
    pub compress: dist_compress::Compression,
    /// From which step on gradients are compressed, and which tensors are too small for it.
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
