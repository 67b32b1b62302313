//! Body: the k values, in the order in which [`indices`] gives them.

use dist_core::{Float, RandomKey, Real, Result};

use crate::Call;
use crate::wire::{Reader, put_values};

/// Whether random-k compression rescales the k values that it sends out of n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Estimate {
    /// The values that are sent are not rescaled, and error feedback sends the others later.
    Plain,
    /// The k values that are sent out of n are multiplied by n ÷ k, so that the result is right on
    /// average.
    Unbiased,
}

/// One index from each of `k` runs that tile `0..len`, so that they are distinct and memory is
/// visited in order. The runs differ in length by one; starting them at a random place, and
/// wrapping round, gives every index a chance of exactly `k ÷ len`.
fn indices(key: RandomKey, k: usize, len: usize) -> impl Iterator<Item = usize> {
    let (short, long_runs) = (len / k, len % k);
    let first = key.below(u64::MAX, len as u64) as usize;
    (0..k).map(move |run| {
        let width = short + usize::from(run < long_runs);
        let start = first + run * short + run.min(long_runs);
        let index = start + key.below(run as u64, width as u64) as usize;
        if index < len { index } else { index - len }
    })
}

pub(crate) fn encode<T: Float>(call: &Call<'_>, k: usize, values: &[T], body: &mut Vec<u8>) {
    body.reserve(k * size_of::<T>());
    indices(call.key, k, values.len()).for_each(|index| put_values(body, &[values[index]]));
}

pub(crate) fn decode<T: Float>(
    call: &Call<'_>,
    k: usize,
    estimate: Estimate,
    body: &mut Reader<'_>,
    values: &mut [T],
) -> Result<()> {
    let factor = T::Wide::of(match estimate {
        Estimate::Plain => 1.0,
        Estimate::Unbiased => values.len() as f64 / k as f64,
    });
    values.fill(T::default());
    for index in indices(call.key, k, values.len()) {
        values[index] = T::from_wide(body.value::<T>()?.to_wide() * factor);
    }
    Ok(())
}
