//! Body: for each block of 256 values, its scale in the wide type, then its codes, packed from the
//! lowest bit up and padded with zeros to a byte.
//!
//! Code c stands for scale × (2c − top) ÷ top, where top is the greatest code: 2^bits − 2, which
//! makes zero a level, or 1 for one bit.

use dist_core::{DType, Float, RandomKey, Real, Result, kernels};

use super::packing::{BLOCK, PACKED_ROOM, pack, packed_len, unpack};
use super::{narrow_back, prefetch_ahead, wide_room, widened};
use crate::Call;
use crate::wire::{Reader, damaged, put_values};

/// Which of its two neighbouring levels a quantized value becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// Each value is rounded to the nearer level.
    Nearest,
    /// Each value is rounded up or down at random, with the odds that make it right on average.
    Stochastic,
}

/// Adding one of these to a smaller number rounds it to an integer, ties to even, and leaves that
/// integer in the low bits. Unlike a cast, it vectorises.
const F32_ROUNDER: f32 = (3u32 << 22) as f32;
const F64_ROUNDER: f64 = (3u64 << 51) as f64;

fn top_code(bits: u32) -> u32 {
    (u32::MAX >> (32 - bits)).saturating_sub(1).max(1)
}

pub(crate) fn encode<T: Float>(
    call: &Call<'_>,
    bits: u32,
    rounding: Rounding,
    values: &[T],
    body: &mut Vec<u8>,
) {
    let block_bytes = size_of::<T::Wide>() + packed_len(BLOCK, bits);
    body.reserve(values.len().div_ceil(BLOCK) * block_bytes + size_of::<u32>());
    kernels::vectorize(
        #[inline(always)]
        move || {
            let (mut wide, mut codes) = ([T::Wide::default(); BLOCK], [0; BLOCK]);
            let mut packed = [0; PACKED_ROOM];
            for (block, number) in values.chunks(BLOCK).zip(0..) {
                let block = widened(block, &mut wide);
                if (bits, rounding) == (8, Rounding::Nearest) && write_bytes(block, body) {
                    continue;
                }
                let noise = (rounding == Rounding::Stochastic).then(|| call.key.at(number));
                let (used, padding) = codes.split_at_mut(block.len());
                put_values(body, &[quantize_block(block, top_code(bits), noise, used)]);
                padding.fill(0);
                pack(&codes, bits, &mut packed);
                body.extend_from_slice(&packed[..packed_len(block.len(), bits)]);
            }
        },
    );
}

/// Whether f32 arithmetic can find codes of up to 8 bits: their factor must not overflow.
#[inline(always)]
fn suits_f32<W: Real>(largest: W) -> bool {
    W::DTYPE == DType::F32 && largest > W::of(1e-30) && largest < W::infinity()
}

/// [`quantize_block`] and [`pack`] fused for the common case, a full block of ordinary f32 values
/// rounded to the nearest of 8 bits, so as to keep up with memory. Returns whether it was that
/// case.
#[inline(always)]
fn write_bytes<W: Real>(block: &[W], body: &mut Vec<u8>) -> bool {
    let Ok(block) = <&[W; BLOCK]>::try_from(block) else { return false };
    // In two bursts, since only about ten cache misses can be under way at once.
    prefetch_ahead(&block[..BLOCK / 2]);
    let largest = largest_magnitude(block);
    if !suits_f32(largest) {
        return false;
    }
    let factor = 127.0 / bytemuck::cast::<W, f32>(largest);
    let code = |value: &W| bytemuck::cast::<W, f32>(*value) * factor + (F32_ROUNDER + 127.0);
    put_values(body, &[largest]);
    prefetch_ahead(&block[BLOCK / 2..]);
    let mut codes = [0; BLOCK];
    codes.iter_mut().zip(block).for_each(|(byte, value)| *byte = code(value).to_bits() as u8);
    body.extend_from_slice(&codes);
    prefetch_ahead(&body[body.len() - BLOCK..]);
    true
}

/// Fills `codes`, and returns the block's scale.
#[inline(always)]
fn quantize_block<W: Real>(
    block: &[W],
    top: u32,
    noise: Option<RandomKey>,
    codes: &mut [u32],
) -> W {
    let largest = largest_magnitude(block);
    if largest == W::zero() || !largest.is_finite() {
        codes.fill(top / 2);
        return if largest.is_finite() { largest } else { W::nan() };
    }
    let (half, bound) = (f64::from(top) / 2.0, largest.as_f64());
    let nearest = |position: f64| (position + F64_ROUNDER).to_bits() as u32;
    let pairs = codes.iter_mut().zip(block);
    match noise {
        Some(key) => {
            for (at, (code, value)) in pairs.enumerate() {
                let position = value.as_f64() / bound * half + half;
                let jittered = position + (key.uniform(at as u64) - 0.5);
                *code = nearest(jittered.clamp(0.0, 2.0 * half));
            }
        }
        // The mean magnitude is the scale of least error, and so keeps error feedback bounded.
        None if top == 1 => {
            pairs.for_each(|(code, value)| *code = u32::from(*value >= W::zero()));
            return mean_magnitude(block).min(largest);
        }
        None if top < 1 << 8 && suits_f32(largest) => {
            let (factor, rounder) = (half as f32 / bound as f32, F32_ROUNDER + half as f32);
            for (code, value) in codes.iter_mut().zip(bytemuck::cast_slice::<W, f32>(block)) {
                *code = (value * factor + rounder).to_bits() & 0xff;
            }
        }
        None => {
            for (code, value) in pairs {
                *code = nearest(value.as_f64() / bound * half + half);
            }
        }
    }
    largest
}

/// Found on the bits, which vectorises, and which puts NaN above everything.
#[inline(always)]
fn largest_magnitude<W: Real>(block: &[W]) -> W {
    if W::DTYPE == DType::F32 {
        let bits = bytemuck::cast_slice::<W, i32>(block).iter();
        bytemuck::cast(bits.fold(0, |largest, bits| largest.max(bits & i32::MAX)))
    } else {
        let bits = bytemuck::cast_slice::<W, i64>(block).iter();
        bytemuck::cast(bits.fold(0, |largest, bits| largest.max(bits & i64::MAX)))
    }
}

#[inline(always)]
fn mean_magnitude<W: Real>(block: &[W]) -> W {
    let (share, mut lanes) = ((block.len() as f64).recip(), [0.0; 16]);
    for chunk in block.chunks(lanes.len()) {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += value.abs().as_f64() * share);
    }
    W::of(lanes.iter().sum())
}

pub(crate) fn decode<T: Float>(bits: u32, body: &mut Reader<'_>, values: &mut [T]) -> Result<()> {
    let top = top_code(bits);
    let half = f64::from(top) / 2.0;
    let step = half.recip();
    kernels::vectorize(
        #[inline(always)]
        move || {
            let (mut wide, mut codes) = ([T::Wide::default(); BLOCK], [0; BLOCK]);
            let mut packed = [0; PACKED_ROOM];
            for block in values.chunks_mut(BLOCK) {
                let scale = body.value::<T::Wide>()?.as_f64();
                if scale < 0.0 || scale.is_infinite() {
                    return Err(damaged(format_args!("a block's scale is {scale:e}")));
                }
                let len = packed_len(block.len(), bits);
                packed[..len].copy_from_slice(body.bytes(len)?);
                unpack(&packed, bits, &mut codes);
                let codes = &codes[..block.len()];
                if codes.iter().fold(0, |greatest, &code| code.max(greatest)) > top {
                    return Err(damaged("a code lies beyond the last level"));
                }
                for (value, &code) in wide_room(block, &mut wide).iter_mut().zip(codes) {
                    *value = T::Wide::of((f64::from(code) - half) * step * scale);
                }
                narrow_back(block, &wide);
            }
            Ok(())
        },
    )
}
