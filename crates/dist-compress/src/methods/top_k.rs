//! Body: for each of the k values in index order, the number of indices skipped (a varint) and the
//! value.
//!
//! A sample gives a bar that a little over k values should reach. One SIMD pass lists those, and
//! the exact choice is made among them. If the sample misled, the choice is made among all values.

use dist_core::{Float, Number, RandomKey, Result, kernels};

use super::prefetch_ahead;
use crate::Call;
use crate::wire::{Reader, damaged, put_values, put_varint};

/// Values tested at a time: the bits of a mask.
const GROUP: usize = 64;
/// At most one value in this many is sampled.
const SAMPLE_STRIDE: usize = 64;
const MAX_SAMPLES: usize = 16_384;

/// The bits of a float. With the sign cleared they order as magnitudes do, NaN above infinity.
trait Bits: Number + Ord {
    fn magnitude(self) -> Self;
}

macro_rules! bits {
    ($($name:ident)*) => {$(
        impl Bits for $name {
            #[inline(always)]
            fn magnitude(self) -> Self {
                self & Self::MAX
            }
        }
    )*};
}

// Signed, because AVX2 compares only those.
bits!(i16 i32 i64);

pub(crate) fn encode<T: Float>(
    call: &Call<'_>,
    k: usize,
    values: &[T],
    body: &mut Vec<u8>,
) -> Result<()> {
    // Room for the longest body, so that a steady loop never grows it.
    body.reserve(k * (size_of::<T>() + 1) + (values.len() / 128).min(9 * k) + size_of::<u32>());
    match size_of::<T>() {
        2 => encode_bits::<i16>(call, k, bytemuck::cast_slice(values), body),
        4 => encode_bits::<i32>(call, k, bytemuck::cast_slice(values), body),
        _ => encode_bits::<i64>(call, k, bytemuck::cast_slice(values), body),
    }
}

fn encode_bits<B: Bits>(call: &Call<'_>, k: usize, values: &[B], body: &mut Vec<u8>) -> Result<()> {
    if let Some((bar, room)) = estimate_bar(call, k, values)? {
        let mut indices = call.buffers.take::<u64>(room)?;
        let mut reaching = call.buffers.take::<B>(room)?;
        let found = list_reaching(bar, values, &mut indices, &mut reaching);
        if let Some(found) = found.filter(|&found| found >= k) {
            let indices = indices.iter().map(|&index| index as usize);
            let mut scratch = call.buffers.take(room)?;
            write_largest(k, indices, &reaching[..found], &mut scratch, body);
            return Ok(());
        }
    }
    write_largest(k, 0.., values, &mut call.buffers.take(values.len())?, body);
    Ok(())
}

/// A magnitude that at least `k` values almost surely reach, and a count that they almost surely
/// stay under. `None` if that count is not far below the number of values.
fn estimate_bar<B: Bits>(call: &Call<'_>, k: usize, values: &[B]) -> Result<Option<(B, usize)>> {
    let stride = SAMPLE_STRIDE.max(values.len() / MAX_SAMPLES);
    let samples = values.len() / stride;
    let with_margin = |count: usize| count + 5 * count.isqrt() + 8;
    let place = with_margin(k / stride);
    if 2 * with_margin(place) > samples {
        return Ok(None);
    }
    let mut sample = call.buffers.take::<B>(samples)?;
    // A fixed stride could fall in step with a matrix's rows.
    let key = RandomKey::new(0);
    for ((magnitude, run), at) in sample.iter_mut().zip(values.chunks_exact(stride)).zip(0..) {
        *magnitude = run[key.below(at, stride as u64) as usize].magnitude();
    }
    Ok(Some((*sample.select_nth_unstable(samples - place).1, with_margin(place) * stride)))
}

/// Lists the values whose magnitude reaches `bar`, and returns their number, or `None` if they
/// overflow the lists.
fn list_reaching<B: Bits>(
    bar: B,
    values: &[B],
    indices: &mut [u64],
    reaching: &mut [B],
) -> Option<usize> {
    kernels::vectorize(
        #[inline(always)]
        move || {
            let mut found = 0;
            let (groups, tail) = values.as_chunks::<GROUP>();
            for (group, first) in groups.iter().zip((0..).step_by(GROUP)) {
                prefetch_ahead(group);
                let mut mask = reaching_mask(bar, group);
                while mask != 0 {
                    let offset = mask.trailing_zeros();
                    *indices.get_mut(found)? = first + u64::from(offset);
                    reaching[found] = group[offset as usize];
                    found += 1;
                    mask &= mask - 1;
                }
            }
            for (&value, index) in tail.iter().zip((values.len() - tail.len()) as u64..) {
                if value.magnitude() >= bar {
                    *indices.get_mut(found)? = index;
                    reaching[found] = value;
                    found += 1;
                }
            }
            Some(found)
        },
    )
}

#[inline(always)]
fn reaching_mask<B: Bits>(bar: B, group: &[B; GROUP]) -> u64 {
    let mut mask = 0;
    for (offset, value) in group.iter().enumerate() {
        mask |= u64::from(value.magnitude() >= bar) << offset;
    }
    mask
}

/// Writes the `k` largest of `values`, which stand at the ascending `indices`.
fn write_largest<B: Bits>(
    k: usize,
    indices: impl Iterator<Item = usize>,
    values: &[B],
    scratch: &mut [B],
    body: &mut Vec<u8>,
) {
    let magnitudes = &mut scratch[..values.len()];
    magnitudes.iter_mut().zip(values).for_each(|(to, value)| *to = value.magnitude());
    let (_, &mut least, above) = magnitudes.select_nth_unstable(values.len() - k);
    let mut ties = 1 + above.iter().filter(|&&magnitude| magnitude == least).count();
    let mut next = 0;
    for (index, &value) in indices.zip(values) {
        let tied = value.magnitude() == least && ties > 0;
        if tied || value.magnitude() > least {
            ties -= usize::from(tied);
            put_varint(body, index - next);
            put_values(body, &[value]);
            next = index + 1;
        }
    }
}

pub(crate) fn decode<T: Float>(k: usize, body: &mut Reader<'_>, values: &mut [T]) -> Result<()> {
    values.fill(T::default());
    let mut slots = values.iter_mut();
    for _ in 0..k {
        let slot = slots.nth(body.varint()?);
        *slot.ok_or_else(|| damaged("an index lies outside the tensor"))? = body.value()?;
    }
    Ok(())
}
