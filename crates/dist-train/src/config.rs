use std::fmt::Display;

use dist_amp::{LossScaler, Precision, ScalerConfig};
use dist_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The update rule. Both follow PyTorch's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// Adam with decoupled weight decay.
    #[default]
    AdamW,
    /// Gradient descent with momentum. Weight decay is added to the gradient.
    Sgd,
}

/// What the learning rate does after its warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// It stays.
    #[default]
    Constant,
    /// It follows half a cosine down to [`Config::min_lr`] at update [`Config::decay_steps`].
    Cosine,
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
    /// The peak learning rate: 10⁻³.
    pub lr: f64,
    /// Updates over which the learning rate rises linearly to its peak: 0.
    pub warmup_steps: u64,
    /// What the learning rate does after that: it stays constant.
    pub decay: Decay,
    /// The update at which a decay ends, the warm-up counted.
    pub decay_steps: u64,
    /// The learning rate at which a decay ends: 0.
    pub min_lr: f64,
    /// SGD's momentum, and AdamW's β₁: 0.9.
    pub momentum: f64,
    /// AdamW's β₂: 0.95.
    pub beta2: f64,
    /// AdamW's ε: 10⁻⁸.
    pub epsilon: f64,
    /// The weight decay of every trained parameter: 0.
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
    /// Keeps only each layer's inputs, and runs it again in the backward pass.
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
    /// When they are.
    #[cfg(feature = "compress")]
    pub compression: dist_compress::SumConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            micro_batch: 4,
            optimizer: Optimizer::AdamW,
            lr: 1e-3,
            warmup_steps: 0,
            decay: Decay::Constant,
            decay_steps: 0,
            min_lr: 0.0,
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
            require(
                value.is_finite() && value >= 0.0,
                key,
                "a finite number of at least 0",
                value,
            )?;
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
        if self.decay == Decay::Cosine {
            let expected = format!("more than the {} of warm-up", self.warmup_steps);
            require(
                self.decay_steps > self.warmup_steps,
                "decay-steps",
                &expected,
                self.decay_steps,
            )?;
            require(self.min_lr <= self.lr, "min-lr", "at most lr", self.min_lr)?;
        }
        LossScaler::new(self.scaler).map(drop)
    }

    fn validate_combination(&self) -> Result<()> {
        let (served, stale) = (self.servers > 0, self.staleness > 0);
        refuse(&[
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

    /// What a model that keeps its own storage cannot have, in segments or not.
    pub(crate) fn allows_own_storage(&self) -> Result<()> {
        let needs_layers = "that takes a model made of layers, and a Trainer";
        refuse(&[
            (self.tensor > 1, "tensor", needs_layers),
            (self.staleness > 0, "staleness", needs_layers),
            (
                self.recompute,
                "recompute",
                "a second forward pass could draw other dropout, and would move running statistics again",
            ),
        ])
    }

    /// The learning rate of the update that follows `updates` applied ones.
    pub fn lr_after(&self, updates: u64) -> f64 {
        if updates < self.warmup_steps {
            return self.lr * (updates + 1) as f64 / self.warmup_steps as f64;
        }
        match self.decay {
            Decay::Constant => self.lr,
            Decay::Cosine => {
                let length = self.decay_steps.saturating_sub(self.warmup_steps).max(1);
                let progress = ((updates - self.warmup_steps) as f64 / length as f64).min(1.0);
                let height = f64::midpoint(1.0, (std::f64::consts::PI * progress).cos());
                self.min_lr + (self.lr - self.min_lr) * height
            }
        }
    }

    pub(crate) fn loss_scaler(&self) -> Result<LossScaler> {
        let mut config = self.scaler;
        if self.precision != Precision::F16 {
            config = ScalerConfig::fixed(1.0);
            config.max_consecutive_skips = self.scaler.max_consecutive_skips;
        }
        LossScaler::new(config)
    }

    /// Whether each rank updates only its own share of the weights.
    pub(crate) fn shards_updates(&self) -> bool {
        self.zero > 0 || self.servers > 0
    }

    pub(crate) fn bucket_elements<T>(&self) -> usize {
        (self.bucket_mb * f64::from(1 << 20)) as usize / size_of::<T>()
    }
}
