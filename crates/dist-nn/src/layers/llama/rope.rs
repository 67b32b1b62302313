//! Rotary position embeddings (RoPE), and the ways of stretching them to longer contexts.

use std::f64::consts::TAU;
use std::sync::{Arc, Mutex, PoisonError};

use dist_core::{Error, Real, Result};

/// The settings of rotary position embeddings (RoPE), which rotate queries and keys by their
/// position. Value `i` of a head is paired with value `i` of its second half, as in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the rotation frequencies, which is `rope_theta` in `transformers` and must be
    /// above 1. Pair `i` turns by `theta`^(−2`i` ÷ head width) radians per position.
    pub theta: f64,
    /// How the rotation frequencies are lowered for a longer context than the model was first
    /// trained with (`rope_scaling` in `transformers`).
    pub scaling: RopeScaling,
}

/// A way of lowering [`Rope`]'s frequencies to extend a model's context, like `rope_scaling` in
/// `transformers`. Every number in it must be finite and above 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// The RoPE frequencies are not scaled.
    None,
    /// Every RoPE frequency is divided by one factor.
    Linear {
        /// The number that every frequency is divided by.
        factor: f64,
    },
    /// Llama 3.1's scaling: low frequencies are divided by a factor, high ones are kept, and those
    /// between are blended.
    Llama3 {
        /// The number that the low frequencies are divided by.
        factor: f64,
        /// The context that the model was first trained with, in tokens
        /// (`original_max_position_embeddings`).
        original_context: f64,
        /// A frequency is low, and so is divided, if it makes fewer full turns than this within the
        /// original context (`low_freq_factor`).
        low_turns: f64,
        /// A frequency is high, and so is kept, if it makes more full turns than this within the
        /// original context (`high_freq_factor`).
        high_turns: f64,
    },
    /// YaRN scaling, after Peng and others (2023). Low frequencies are divided by a factor, high
    /// ones are kept, and those between are blended by their index. It also sharpens attention.
    Yarn {
        /// The number that the low frequencies are divided by.
        factor: f64,
        /// The context that the model was first trained with, in tokens
        /// (`original_max_position_embeddings`).
        original_context: f64,
        /// A frequency is low, and so is divided, if it makes fewer full turns than this within the
        /// original context (`beta_slow`).
        low_turns: f64,
        /// A frequency is high, and so is kept, if it makes more full turns than this within the
        /// original context (`beta_fast`).
        high_turns: f64,
        /// Whether the range of blended frequencies is rounded outwards to whole indices.
        truncate: bool,
        /// The number that queries and keys are both multiplied by.
        attention_factor: f64,
    },
}

impl Rope {
    pub(crate) fn validate(&self) -> Result<()> {
        let numbers = match self.scaling {
            RopeScaling::None => vec![],
            RopeScaling::Linear { factor } => vec![factor],
            RopeScaling::Llama3 { factor, original_context, low_turns, high_turns } => {
                vec![factor, original_context, low_turns, high_turns]
            }
            RopeScaling::Yarn {
                factor,
                original_context,
                low_turns,
                high_turns,
                attention_factor,
                ..
            } => {
                vec![factor, original_context, low_turns, high_turns, attention_factor]
            }
        };
        if !(self.theta > 1.0 && (self.theta as f32).is_finite()) {
            return Err(Error::mismatch("RoPE's theta", "a finite number above 1", self.theta));
        }
        match numbers.into_iter().find(|number| !(number.is_finite() && *number > 0.0)) {
            Some(number) => {
                Err(Error::mismatch("RoPE's scaling", "finite numbers above 0", number))
            }
            None => Ok(()),
        }
    }

    /// The angle per position of one pair. It is rounded to `f32` where `transformers` rounds it,
    /// since a position of thousands multiplies the difference.
    fn frequency(&self, pair: usize, head_width: usize) -> f32 {
        let exponent = (2 * pair) as f32 / head_width as f32;
        let plain = (libm::pow(self.theta, exponent.into()) as f32).recip();
        let (factor, share_kept) = match self.scaling {
            RopeScaling::None => return plain,
            RopeScaling::Linear { factor } => (factor, 0.0),
            RopeScaling::Llama3 { factor, original_context, low_turns, high_turns } => {
                let turns = original_context * f64::from(plain) / TAU;
                (factor, (turns - low_turns) / (high_turns - low_turns))
            }
            RopeScaling::Yarn {
                factor, original_context, low_turns, high_turns, truncate, ..
            } => {
                let pair_with = |turns: f64| {
                    let logarithm = libm::log(original_context / (turns * TAU));
                    head_width as f64 * logarithm / (2.0 * libm::log(self.theta))
                };
                let (mut first, mut last) = (pair_with(high_turns), pair_with(low_turns));
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                let first = first.max(0.0);
                let last = last.min(head_width as f64 - 1.0);
                let span = if first == last { 0.001 } else { last - first };
                (factor, 1.0 - (pair as f64 - first) / span)
            }
        };
        let share_kept = share_kept.clamp(0.0, 1.0);
        (f64::from(plain) * (share_kept + (1.0 - share_kept) / factor)) as f32
    }
}

/// The cosines and sines of every position that has been met, for all of a model's layers.
pub(crate) struct Rotations<T> {
    frequencies: Vec<f32>,
    amplitude: f64,
    /// Per position, the cosine of each pair and then the sine of each.
    table: Mutex<Arc<Vec<T>>>,
}

impl<T: Real> Rotations<T> {
    pub(crate) fn new(rope: &Rope, head_width: usize) -> Self {
        let frequencies = (0..head_width / 2).map(|pair| rope.frequency(pair, head_width));
        let amplitude = match rope.scaling {
            RopeScaling::Yarn { attention_factor, .. } => attention_factor,
            _ => 1.0,
        };
        Self { frequencies: frequencies.collect(), amplitude, table: Mutex::default() }
    }

    /// A table with a row of the head's width for at least this many positions.
    pub(super) fn table(&self, positions: usize) -> Arc<Vec<T>> {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        for position in table.len() / (2 * self.frequencies.len())..positions {
            let angles = self.frequencies.iter().map(|it| f64::from(position as f32 * it));
            let row = angles.clone().map(libm::cos).chain(angles.map(libm::sin));
            Arc::make_mut(&mut table).extend(row.map(|value| T::of(value * self.amplitude)));
        }
        table.clone()
    }
}

/// Rotates one head by a `row` of the table. With a `direction` of −1 that is the backward pass.
#[inline(always)]
pub(super) fn rotate<T: Real>(head: &mut [T], row: &[T], direction: T) {
    let (firsts, seconds) = head.split_at_mut(row.len() / 2);
    let (cosines, sines) = row.split_at(row.len() / 2);
    for ((first, second), (&cosine, &sine)) in
        firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
    {
        let sine = sine * direction;
        (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
    }
}
