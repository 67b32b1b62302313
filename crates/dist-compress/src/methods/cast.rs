//! Body: the values as 16-bit floats `H`. An f64 is rounded to f32 first.

use dist_core::{DType, Float, Real, Result};

use crate::wire::{Reader, put_values};

/// Values converted at a time: few enough to stay in the first-level cache.
const CHUNK: usize = 1024;

pub(crate) fn encode<T: Float, H: Float<Wide = f32>>(values: &[T], body: &mut Vec<u8>) {
    body.reserve(values.len() * size_of::<H>());
    let (mut singles, mut halves) = ([0.0; CHUNK], [H::default(); CHUNK]);
    for chunk in values.chunks(CHUNK) {
        let (singles, halves) = (&mut singles[..chunk.len()], &mut halves[..chunk.len()]);
        if T::DTYPE == DType::F32 {
            H::narrow(bytemuck::cast_slice(chunk), halves);
        } else {
            for (single, value) in singles.iter_mut().zip(chunk) {
                *single = value.to_wide().as_f64() as f32;
            }
            H::narrow(singles, halves);
        }
        put_values(body, halves);
    }
}

pub(crate) fn decode<T: Float, H: Float<Wide = f32>>(
    body: &mut Reader<'_>,
    values: &mut [T],
) -> Result<()> {
    let (mut singles, mut halves) = ([0.0; CHUNK], [H::default(); CHUNK]);
    for chunk in values.chunks_mut(CHUNK) {
        let (singles, halves) = (&mut singles[..chunk.len()], &mut halves[..chunk.len()]);
        body.fill(halves)?;
        if T::DTYPE == DType::F32 {
            H::widen(halves, bytemuck::cast_slice_mut(chunk));
        } else {
            H::widen(halves, singles);
            for (value, &single) in chunk.iter_mut().zip(&*singles) {
                *value = T::from_wide(T::Wide::of(single.into()));
            }
        }
    }
    Ok(())
}
