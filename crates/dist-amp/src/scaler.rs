use dist_core::state::{Restore, Snapshot};
use dist_core::{Error, Real, Result, State, kernels};
use serde::{Deserialize, Serialize};

/// How a [`LossScaler`] moves its scale. [`LossScaler::new`] validates it.
///
/// ```
/// let mut config = dist_amp::ScalerConfig::default();
/// config.growth_interval = 100;
/// assert!(dist_amp::LossScaler::new(config).is_ok());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct ScalerConfig {
    /// The loss scale of the first step, like `init_scale` of PyTorch's `GradScaler`. The default
    /// is 65,536.
    pub initial_scale: f32,
    /// Whether the loss scale adapts to overflows. The default is true. A fixed scale need not lie
    /// between `min_scale` and `max_scale`.
    pub dynamic: bool,
    /// What the loss scale is multiplied by after `growth_interval` steps in a row without an
    /// overflow. It must be above 1, and the default is 2.
    pub growth_factor: f64,
    /// The number of steps in a row without an overflow after which the loss scale grows. It must
    /// be at least 1, and the default is 2,000.
    pub growth_interval: u64,
    /// What the loss scale is multiplied by after an overflow. It must be above 0 and below 1, and
    /// the default is 0.5.
    pub backoff_factor: f64,
    /// The least value that a dynamic loss scale falls to. The default is 1.
    pub min_scale: f32,
    /// The greatest value that a dynamic loss scale grows to. The default is 2³².
    pub max_scale: f32,
    /// How many steps in a row may be skipped for overflow before the next skip is an error. The
    /// default is 50.
    pub max_consecutive_skips: u64,
}

impl Default for ScalerConfig {
    fn default() -> Self {
        Self {
            initial_scale: 65_536.0,
            dynamic: true,
            growth_factor: 2.0,
            growth_interval: 2_000,
            backoff_factor: 0.5,
            min_scale: 1.0,
            max_scale: 4_294_967_296.0,
            max_consecutive_skips: 50,
        }
    }
}

impl ScalerConfig {
    /// Returns the settings for a loss scale that stays at `scale`. Steps that overflow are still
    /// skipped and counted, so a scale of 1 suits f32 and bf16.
    pub fn fixed(scale: f32) -> Self {
        Self { initial_scale: scale, dynamic: false, ..Self::default() }
    }

    fn validate(&self) -> Result<()> {
        let require = |holds: bool, field: &str, expected: &str, actual: f64| match holds {
            true => Ok(()),
            false => Err(Error::mismatch(format_args!("loss scaler's {field}"), expected, actual)),
        };
        let Self { initial_scale, min_scale, max_scale, growth_factor, backoff_factor, .. } = *self;
        for (field, scale) in
            [("initial-scale", initial_scale), ("min-scale", min_scale), ("max-scale", max_scale)]
        {
            require(is_usable(scale), field, "a positive, finite number", scale.into())?;
        }
        let grows = growth_factor > 1.0 && growth_factor.is_finite();
        require(grows, "growth-factor", "a finite number above 1", growth_factor)?;
        let shrinks = backoff_factor > 0.0 && backoff_factor < 1.0;
        require(shrinks, "backoff-factor", "a number above 0 and below 1", backoff_factor)?;
        require(self.growth_interval > 0, "growth-interval", "at least 1", 0.0)?;
        let ceiling = format!("at most max-scale, {max_scale}");
        require(min_scale <= max_scale, "min-scale", &ceiling, min_scale.into())?;
        let inside = !self.dynamic || (min_scale..=max_scale).contains(&initial_scale);
        let bounds = format!("min-scale to max-scale, {min_scale} to {max_scale}");
        require(inside, "initial-scale", &bounds, initial_scale.into())
    }
}

/// Whether gradients can be multiplied by `scale` and by its inverse.
fn is_usable(scale: f32) -> bool {
    scale > 0.0 && scale.is_normal()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Progress {
    scale: f32,
    clean_steps: u64,
    consecutive_skips: u64,
    skipped_steps: u64,
}

/// Keeps f16 gradients within range: the backward pass is seeded with [`LossScaler::scale`], which
/// falls when a gradient overflows and rises after a run of clean steps.
///
/// Within its bounds it gives the scales of PyTorch's `GradScaler`.
#[derive(Clone, Debug, PartialEq)]
pub struct LossScaler {
    config: ScalerConfig,
    progress: Progress,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self::starting(ScalerConfig::default())
    }
}

impl LossScaler {
    /// Creates a scaler at its first step. If `config` is invalid, the error names the field.
    pub fn new(config: ScalerConfig) -> Result<Self> {
        config.validate()?;
        Ok(Self::starting(config))
    }

    fn starting(config: ScalerConfig) -> Self {
        let scale = config.initial_scale;
        let progress = Progress { scale, clean_steps: 0, consecutive_skips: 0, skipped_steps: 0 };
        Self { config, progress }
    }

    /// Returns the current loss scale, which this step's loss is to be multiplied by.
    pub fn scale(&self) -> f32 {
        self.progress.scale
    }

    /// Returns the total number of steps that were skipped because their gradient was not finite.
    pub fn skipped_steps(&self) -> u64 {
        self.progress.skipped_steps
    }

    /// Divides `gradient` by the loss scale in place, like `GradScaler.unscale_`, and returns
    /// whether all of it is finite.
    #[must_use = "a step whose gradient is not finite must be skipped"]
    pub fn unscale<T: Real>(&self, gradient: &mut [T]) -> bool {
        let inverse = T::of(f64::from(self.scale()).recip());
        kernels::vectorize(
            #[inline(always)]
            move || {
                let mut finite = true;
                for value in gradient {
                    *value *= inverse;
                    finite &= value.abs() < T::infinity();
                }
                finite
            },
        )
    }

    /// Ends a step whose gradient was `finite` on every rank, or was not. Returns whether to apply
    /// the step, and sets the scale of the next.
    ///
    /// Skipping more than `max_consecutive_skips` steps in a row is an error: training has
    /// diverged.
    pub fn update(&mut self, finite: bool) -> Result<bool> {
        let progress = &mut self.progress;
        if finite {
            progress.consecutive_skips = 0;
            progress.clean_steps = progress.clean_steps.saturating_add(1);
            if progress.clean_steps >= self.config.growth_interval {
                self.rescale(self.config.growth_factor);
            }
            return Ok(true);
        }
        progress.skipped_steps = progress.skipped_steps.saturating_add(1);
        progress.consecutive_skips = progress.consecutive_skips.saturating_add(1);
        let Progress { scale, consecutive_skips, .. } = *progress;
        self.rescale(self.config.backoff_factor);
        if consecutive_skips > self.config.max_consecutive_skips {
            let reason = format_args!(
                "the gradient was not finite in {consecutive_skips} steps in a row, the last at \
                 loss scale {scale}; check the data and the learning rate"
            );
            return Err(Error::invalid("training has diverged", reason));
        }
        Ok(false)
    }

    fn rescale(&mut self, factor: f64) {
        self.progress.clean_steps = 0;
        self.progress.scale = self.allowed((f64::from(self.progress.scale) * factor) as f32);
    }

    /// The scale nearest to `wanted` that the configuration allows.
    fn allowed(&self, wanted: f32) -> f32 {
        match self.config.dynamic {
            true => wanted.clamp(self.config.min_scale, self.config.max_scale),
            false => self.config.initial_scale,
        }
    }
}

/// The scale and the counts are saved, and the configuration is not: a loaded scale is brought
/// within the bounds that hold now, and a fixed scale stays as configured.
impl State for LossScaler {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        to.value("progress", &self.progress)
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        let saved: Progress = from.value("progress")?;
        if !is_usable(saved.scale) {
            let expected = "a positive, finite number";
            return Err(Error::mismatch("saved loss scale", expected, saved.scale));
        }
        self.progress = Progress { scale: self.allowed(saved.scale), ..saved };
        Ok(())
    }
}
