//! Sums of gradients across ranks in which only compressed bytes travel.
//!
//! A *bucket* is some tensors, one after another in a flat slice. What a rank *owes* at a step is
//! its gradient plus its residual. An exchange writes the *total* of what the ranks send, and
//! leaves in `owed` what this rank did not send.

mod factors;
mod payloads;

use std::collections::HashSet;

use dist_comm::{Group, ReduceOp};
use dist_core::state::{Restore, Snapshot};
use dist_core::{Buffer, Error, Float, RandomKey, Real, Result, State, kernels};
use serde::{Deserialize, Serialize};

use crate::residuals::{Residuals, Slot, all_finite, check_scale};
use crate::{Exchange, PayloadCodec};
use factors::Factors;
use payloads::Payloads;

/// The settings of a [`CompressedSum`]: from which step and on which tensors it compresses, and how
/// it makes up for what compression loses.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct SumConfig {
    /// The number of steps at the start of training that are summed uncompressed, like
    /// `start_powerSGD_iter` of PyTorch's PowerSGD hook. The default is 10.
    pub warmup_steps: u64,
    /// The fewest elements that a tensor must have to be compressed. Smaller ones, such as biases,
    /// are always summed uncompressed. The default is 1,024.
    pub min_elements: usize,
    /// Whether what a step fails to send is added to the next. By default it is, unless the
    /// compressor [is unbiased](crate::Compressor::is_unbiased).
    pub error_feedback: Option<bool>,
    /// The factor of momentum correction (Lin and others, 2018), from 0 to below 1. The default is
    /// 0, which turns it off. Each rank compresses a moving average of its gradients that decays by
    /// this factor, and restarts it wherever a value is sent exactly. Lower the optimizer's own
    /// momentum to match.
    pub momentum: f64,
}

impl Default for SumConfig {
    fn default() -> Self {
        Self { warmup_steps: 10, min_elements: 1_024, error_feedback: None, momentum: 0.0 }
    }
}

/// Some of a bucket's tensors, packed together.
#[derive(Debug, Default)]
struct Packing {
    slots: Vec<Slot>,
    /// Where each of them starts in the bucket.
    starts: Vec<usize>,
}

impl Packing {
    fn pack<G: Float>(
        &self,
        bucket: &[G],
        codec: &PayloadCodec<G::Wide>,
    ) -> Result<Buffer<G::Wide>> {
        let mut packed = codec.buffers.take(Slot::total(&self.slots))?;
        for (Slot { range, .. }, &start) in self.slots.iter().zip(&self.starts) {
            G::widen(&bucket[start..][..range.len()], &mut packed[range.clone()]);
        }
        Ok(packed)
    }

    fn unpack<G: Float>(&self, packed: &[G::Wide], bucket: &mut [G]) {
        for (Slot { range, .. }, &start) in self.slots.iter().zip(&self.starts) {
            G::narrow(&packed[range.clone()], &mut bucket[start..][..range.len()]);
        }
    }
}

/// Sums one bucket of gradients across ranks, step after step, with compression and error feedback.
///
/// ```
/// use dist_comm::{Options, run_ranks};
/// use dist_compress::{PayloadCodec, CompressedSum, Compression, SumConfig};
/// use dist_core::{RandomKey, Result};
///
/// let sums = run_ranks(2, &Options::default(), |group| -> Result<_> {
///     let codec = PayloadCodec::new("quant:8".parse::<Compression>()?);
///     let tensors = [("weight", [64, 32])];
///     let key = RandomKey::new(0);
///     let config = SumConfig::default();
///     let mut bucket = CompressedSum::new(&group, codec, &tensors, key, config)?;
///
///     let mut gradient = vec![1.0 + group.rank() as f32; 64 * 32];
///     bucket.sum(&group, &mut gradient, 1.0, 100)?;
///     bucket.commit(); // or `discard`, if the step is skipped
///     Ok(gradient[0])
/// })?;
/// assert_eq!(sums, [3.0, 3.0]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct CompressedSum<T: Real = f32> {
    codec: PayloadCodec<T>,
    key: RandomKey,
    config: SumConfig,
    /// This rank, and the number of ranks.
    place: (usize, usize),
    /// A hash of everything that the ranks must agree on.
    fingerprint: u64,
    whole: Packing,
    compressed: Packing,
    residuals: Option<Residuals<T>>,
    velocities: Option<Residuals<T>>,
    factors: Option<Factors<T>>,
    payloads: Payloads,
}

impl<T: Real> CompressedSum<T> {
    /// Creates the sum for a bucket of `tensors`, each a name and a shape, in the order in which
    /// they lie in it. Every rank of `group` must pass the same arguments; [`CompressedSum::sum`]
    /// checks that they did. This call sends nothing. It fails if a name is listed twice, or if the
    /// config's momentum is out of range.
    pub fn new(
        group: &Group,
        codec: PayloadCodec<T>,
        tensors: &[(impl AsRef<str>, impl AsRef<[usize]>)],
        key: RandomKey,
        config: SumConfig,
    ) -> Result<Self> {
        if !(0.0..1.0).contains(&config.momentum) {
            return Err(Error::mismatch("momentum correction", "0 to below 1", config.momentum));
        }
        let compressor = &codec.compressor;
        let (mut whole, mut compressed) = (Packing::default(), Packing::default());
        let (mut names, mut start) = (HashSet::new(), 0usize);
        let mut key = key.named(&format!("{codec:?}"));
        for (name, shape) in tensors.iter().map(|(name, shape)| (name.as_ref(), shape.as_ref())) {
            if !names.insert(name) {
                return Err(Error::invalid(format_args!("tensor `{name}`"), "it is listed twice"));
            }
            let len = dist_core::element_count(shape)?;
            let gains = len >= config.min_elements.max(1) && compressor.compresses(shape);
            let packing = if gains { &mut compressed } else { &mut whole };
            packing.slots.push(Slot::after(&packing.slots, name, shape)?);
            packing.starts.push(start);
            start = start.checked_add(len).ok_or_else(|| Error::invalid("bucket", "too large"))?;
            key = shape.iter().fold(key.named(name), |key, &extent| key.at(extent as u64));
        }
        let (rank, ranks) = (group.rank(), group.size());
        let feeds_back = config.error_feedback.unwrap_or(!compressor.is_unbiased());
        let memory = |kind, wanted: bool| {
            wanted.then(|| Residuals::new(kind, compressed.slots.clone(), rank, ranks)).transpose()
        };
        let factors = match compressor.exchange() {
            Exchange::LowRank { rank } => Some(Factors::new(&compressed.slots, rank)?),
            _ => None,
        };
        Ok(Self {
            fingerprint: key.named(&format!("{config:?}")).bits(0),
            residuals: memory("residual", feeds_back)?,
            velocities: memory("velocity", config.momentum > 0.0)?,
            config,
            place: (rank, ranks),
            payloads: Payloads::default(),
            codec,
            key,
            whole,
            compressed,
            factors,
        })
    }

    /// Returns whether `step` is within the warm-up, and so is summed uncompressed. A caller with
    /// an exact sum of its own may then use that instead.
    pub fn is_warming_up(&self, step: u64) -> bool {
        step < self.config.warmup_steps
    }

    /// Collective: replaces this rank's `gradient` with the sum over ranks, as far as compression
    /// lets it through, in the same bits on every rank. A 16-bit gradient is summed in f32.
    ///
    /// The gradient is `scale` times its true size, and stays so. If any rank's holds a value that
    /// is not finite, so does the result. Random choices depend on the key and `step` alone.
    ///
    /// Follow it with [`CompressedSum::commit`] or [`CompressedSum::discard`]. An error ends the
    /// job, so that no rank is left waiting.
    pub fn sum<G: Float<Wide = T>>(
        &mut self,
        group: &Group,
        gradient: &mut [G],
        scale: f64,
        step: u64,
    ) -> Result<()> {
        self.discard();
        self.try_sum(group, gradient, scale, step).inspect_err(|error| group.abort(error))
    }

    fn try_sum<G: Float<Wide = T>>(
        &mut self,
        group: &Group,
        gradient: &mut [G],
        scale: f64,
        step: u64,
    ) -> Result<()> {
        let len = Slot::total(&self.whole.slots) + Slot::total(&self.compressed.slots);
        Error::expect_equal("elements of a bucket's gradient", len, gradient.len())?;
        Error::expect_equal("rank and size of a group", self.place, (group.rank(), group.size()))?;
        check_scale::<T>(scale)?;
        if self.is_warming_up(step) || self.compressed.slots.is_empty() {
            self.agree(group, scale, step, true)?;
            return Ok(group.all_reduce(gradient, ReduceOp::Sum)?);
        }

        let mut owed = self.compressed.pack(gradient, &self.codec)?;
        let velocity = self.average(&mut owed, scale)?;
        if let Some(residuals) = &self.residuals {
            residuals.add_to(&mut owed, scale);
        }
        // A compressor may drop or mangle an infinity, so none is shown one.
        if !self.agree(group, scale, step, all_finite(&owed))? {
            gradient.fill(G::from_wide(T::nan()));
            return Ok(());
        }
        if !self.whole.slots.is_empty() {
            let mut whole = self.whole.pack(gradient, &self.codec)?;
            group.all_reduce(&mut whole, ReduceOp::Sum)?;
            self.whole.unpack(&whole, gradient);
        }

        let mut total = self.codec.buffers.take(owed.len())?;
        let round = Round { group, codec: &self.codec, key: self.key.at(step) };
        match (&mut self.factors, self.codec.compressor.exchange()) {
            (Some(factors), _) => factors.exchange(&round, &mut owed, &mut total),
            (_, Exchange::Scatter) => self.payloads.scatter(&round, &mut owed, &mut total),
            (_, Exchange::Add) => self.payloads.add(&round, &mut owed, &mut total),
            _ => self.payloads.gather(&round, &mut owed, &mut total),
        }?;
        self.compressed.unpack(&total, gradient);
        if let Some((velocities, mut velocity)) = self.velocities.as_mut().zip(velocity) {
            for (velocity, unsent) in velocity.iter_mut().zip(&*owed) {
                *velocity = if unsent.is_zero() { T::zero() } else { *velocity };
            }
            velocities.propose(velocity, scale);
        }
        if let Some(residuals) = &mut self.residuals {
            residuals.propose(owed, scale);
        }
        Ok(())
    }

    /// Under momentum correction, turns `gradient` into its moving average, and returns a copy.
    fn average(&self, gradient: &mut [T], scale: f64) -> Result<Option<Buffer<T>>> {
        let Some(velocities) = &self.velocities else { return Ok(None) };
        kernels::scale(gradient, T::of(1.0 - self.config.momentum));
        velocities.add_to(gradient, scale * self.config.momentum);
        let mut velocity = self.codec.buffers.take(gradient.len())?;
        velocity.copy_from_slice(gradient);
        Ok(Some(velocity))
    }

    /// Checks that all ranks mean the same sum, and returns whether all of them are `finite`.
    /// Without it, ranks with different keys would add values from different places in silence.
    fn agree(&self, group: &Group, scale: f64, step: u64, finite: bool) -> Result<bool> {
        let mut claims = vec![[0; 4]; group.size()];
        let mine = [self.fingerprint, step, scale.to_bits(), finite.into()];
        group.all_gather(&mine, claims.as_flattened_mut())?;
        let Some(other) = claims.iter().position(|claim| claim[..3] != claims[0][..3]) else {
            return Ok(claims.iter().all(|&[.., finite]| finite == 1));
        };
        let describe = |rank: usize| {
            let [fingerprint, step, scale, _] = claims[rank];
            let scale = f64::from_bits(scale);
            format!("rank {rank} is at step {step} and scale {scale} of bucket {fingerprint:016x}")
        };
        let hint = "a bucket's number depends on its compressor, settings, tensors and key";
        let reason = format_args!("{}, but {} ({hint})", describe(0), describe(other));
        Err(Error::invalid("summing compressed gradients", reason))
    }

    /// Keeps what the last [`CompressedSum::sum`] failed to send, for the next. Call it once the
    /// step has been applied.
    pub fn commit(&mut self) {
        self.residuals.iter_mut().chain(&mut self.velocities).for_each(Residuals::commit);
        self.factors.iter_mut().for_each(Factors::commit);
    }

    /// Leaves the residuals and all other state as they were before the last
    /// [`CompressedSum::sum`]. Call it if the step is skipped.
    pub fn discard(&mut self) {
        self.residuals.iter_mut().chain(&mut self.velocities).for_each(Residuals::discard);
        self.factors.iter_mut().for_each(Factors::discard);
    }
}

/// What an exchange needs at one step.
struct Round<'a, T: Real> {
    group: &'a Group,
    codec: &'a PayloadCodec<T>,
    /// The same on every rank.
    key: RandomKey,
}

/// State is saved by tensor name, so all of a model's buckets go under one prefix, and may be cut
/// differently when loaded. A tensor with nothing saved starts afresh.
///
/// On another number of ranks W, rank r takes the sum of the residuals of ranks r, r + W, r + 2W
/// and so on, so that none is lost or counted twice. PowerSGD's factors are the same on all ranks.
impl<T: Real> State for CompressedSum<T> {
    fn save<'a>(&'a self, to: &mut Snapshot<'a>) -> Result<()> {
        self.residuals
            .iter()
            .chain(&self.velocities)
            .try_for_each(|residuals| residuals.save(to))?;
        self.factors.iter().try_for_each(|factors| factors.save(to))
    }

    fn load(&mut self, from: &Restore<'_>) -> Result<()> {
        self.residuals
            .iter_mut()
            .chain(&mut self.velocities)
            .try_for_each(|residuals| residuals.load(from))?;
        self.factors.iter_mut().try_for_each(|factors| factors.load(from))
    }
}
