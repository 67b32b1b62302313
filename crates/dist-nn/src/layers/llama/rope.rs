//! Rotary position embeddings (RoPE), and the ways of stretching them to longer contexts.

use std::f64::consts::TAU;
use std::sync::{Arc, Mutex, PoisonError};

use dist_core::{Error, Real, Result};

/// How queries and keys are rotated by their position. Value `i` of a head is paired with value
/// `i` of its second half, as in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies: pair `i` turns by `theta`^(−2`i` ÷ head width) per position.
    pub theta: f64,
    /// How the frequencies are lowered for a longer context than the model first had.
    pub scaling: RopeScaling,
}

/// A way of lowering [`Rope`]'s frequencies. The fields have the meanings that `transformers` gives them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// They stay as they are.
    None,
    /// All are divided by one factor.
    Linear {
        /// What they are divided by.
        factor: f64,
    },
    /// Llama 3.1's: low frequencies are divided, high ones are not, and those between are blended.
    Llama3 {
        /// What the low frequencies are divided by.
        factor: f64,
        /// The context that the model first had.
        original_context: f64,
        /// A pair that turns less often than this in that context has a low frequency.
        low_turns: f64,
        /// A pair that turns more often than this has a high one.
        high_turns: f64,
    },
    /// YaRN, after Peng and others (2023). It blends by the pair's number, and sharpens attention.
    Yarn {
        /// What the low frequencies are divided by.
        factor: f64,
        /// The context that the model first had.
        original_context: f64,
        /// A pair that turns less often than this in that context has a low frequency.
        low_turns: f64,
        /// A pair that turns more often than this has a high one.
        high_turns: f64,
        /// Whether the blend begins and ends at whole pairs.
        truncate: bool,
        /// What queries and keys are both multiplied by.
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
