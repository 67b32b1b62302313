//! The exchanges that go through a compressor's encoder and decoder.

use std::ops::Range;

use dist_comm::{Group, ReduceOp};
use dist_core::{Buffer, Error, Real, Result, kernels};

use super::Round;
use crate::Call;
use crate::residuals::subtract;
use crate::wire::Reader;

/// Room for outgoing bytes, kept from step to step.
#[derive(Debug, Default)]
pub(super) struct Payloads {
    one: Vec<u8>,
    several: Vec<u8>,
}

/// A payload from each rank, end to end.
struct Received {
    bytes: Buffer<u8>,
    lengths: Vec<usize>,
}

impl Received {
    fn with_room<T: Real>(round: &Round<'_, T>, lengths: &[u64]) -> Result<Self> {
        let lengths: Vec<usize> = lengths.iter().map(|&len| len as usize).collect();
        let total = lengths.iter().copied().fold(0, usize::saturating_add);
        Ok(Self { bytes: round.codec.buffers.take(total)?, lengths })
    }

    fn range(&self, rank: usize) -> Range<usize> {
        let start = self.lengths[..rank].iter().sum();
        start..start + self.lengths[rank]
    }

    fn decode<T: Real>(&self, round: &Round<'_, T>, rank: usize, values: &mut [T]) -> Result<()> {
        let decoded = round.decompress(&self.bytes[self.range(rank)], values);
        decoded.map_err(|error| Error::invalid(format_args!("gradient from rank {rank}"), error))
    }
}

impl<T: Real> Round<'_, T> {
    /// Compresses the slice numbered `slice`, with a seed that no other rank or slice has.
    fn compress(&self, slice: usize, values: &[T], payload: &mut Vec<u8>) -> Result<()> {
        let seed = self.key.at(self.group.rank() as u64).bits(slice as u64);
        self.codec.compress(&[values.len()], values, seed, payload)
    }

    fn decompress(&self, payload: &[u8], values: &mut [T]) -> Result<()> {
        self.codec.decompress_into(payload, &[values.len()], values)
    }

    fn all_gather(&self, payload: &[u8]) -> Result<Received> {
        let mut lengths = vec![0; self.group.size()];
        self.group.all_gather(&[payload.len() as u64], &mut lengths)?;
        let mut all = Received::with_room(self, &lengths)?;
        let mine = all.range(self.group.rank());
        all.bytes[mine].copy_from_slice(payload);
        self.group.all_gather_in_place(&mut all.bytes, &all.lengths)?;
        Ok(all)
    }

    fn all_to_all(&self, payloads: &[u8], lengths: &[usize]) -> Result<Received> {
        let offered: Vec<u64> = lengths.iter().map(|&len| len as u64).collect();
        let mut incoming = vec![0; lengths.len()];
        self.group.all_to_all(&offered, &mut incoming)?;
        let mut all = Received::with_room(self, &incoming)?;
        self.group.all_to_all_uneven(payloads, lengths, &mut all.bytes, &all.lengths)?;
        Ok(all)
    }
}

/// The part of `len` values that `owner` adds up.
fn slice_of(group: &Group, owner: usize, len: usize) -> Range<usize> {
    let width = len.div_ceil(group.size());
    (owner * width).min(len)..((owner + 1) * width).min(len)
}

impl Payloads {
    /// [`Exchange::Gather`](crate::Exchange::Gather).
    pub(super) fn gather<T: Real>(
        &mut self,
        round: &Round<'_, T>,
        owed: &mut [T],
        total: &mut [T],
    ) -> Result<()> {
        round.compress(0, owed, &mut self.one)?;
        let all = round.all_gather(&self.one)?;
        let mut sent = round.codec.buffers.take(owed.len())?;
        total.fill(T::zero());
        for rank in 0..round.group.size() {
            all.decode(round, rank, &mut sent)?;
            kernels::add(total, &sent);
            if rank == round.group.rank() {
                subtract(owed, &sent);
            }
        }
        Ok(())
    }

    /// [`Exchange::Scatter`](crate::Exchange::Scatter). An owner takes on what the others send it
    /// as its own debt, so that the error of the second compression is fed back with that of the
    /// first.
    pub(super) fn scatter<T: Real>(
        &mut self,
        round: &Round<'_, T>,
        owed: &mut [T],
        total: &mut [T],
    ) -> Result<()> {
        let (group, len) = (round.group, owed.len());
        let others = (0..group.size()).filter(|&rank| rank != group.rank());
        let mut lengths = vec![0; group.size()];
        self.several.clear();
        // Until its last use, `total` serves as scratch.
        for owner in others.clone() {
            let slice = slice_of(group, owner, len);
            let (owed, sent) = (&mut owed[slice.clone()], &mut total[slice]);
            round.compress(owner, owed, &mut self.one)?;
            round.decompress(&self.one, sent)?;
            subtract(owed, sent);
            lengths[owner] = self.one.len();
            self.several.extend_from_slice(&self.one);
        }

        let mine = slice_of(group, group.rank(), len);
        let terms = round.all_to_all(&self.several, &lengths)?;
        for rank in others {
            terms.decode(round, rank, &mut total[mine.clone()])?;
            kernels::add(&mut owed[mine.clone()], &total[mine.clone()]);
        }
        drop(terms);

        round.compress(group.rank(), &owed[mine.clone()], &mut self.one)?;
        let sums = round.all_gather(&self.one)?;
        for owner in 0..group.size() {
            sums.decode(round, owner, &mut total[slice_of(group, owner, len)])?;
        }
        subtract(&mut owed[mine.clone()], &total[mine]);
        Ok(())
    }

    /// [`Exchange::Add`](crate::Exchange::Add).
    pub(super) fn add<T: Real>(
        &mut self,
        round: &Round<'_, T>,
        owed: &mut [T],
        total: &mut [T],
    ) -> Result<()> {
        let (compressor, shape) = (&round.codec.compressor, [owed.len()]);
        let call = Call::new(&shape, round.key.bits(0), &round.codec.buffers);
        self.one.clear();
        compressor.encode(&call, owed, &mut self.one)?;
        if !self.one.len().is_multiple_of(size_of::<T>()) {
            return Err(Error::mismatch(
                format_args!("body of `{compressor}`, which asks for Exchange::Add"),
                format_args!("an array of {}", T::DTYPE),
                format_args!("{} bytes", self.one.len()),
            ));
        }
        compressor.decode(&call, &self.one, total)?;
        subtract(owed, total);

        let mut terms = call.buffers.take::<T>(self.one.len() / size_of::<T>())?;
        Reader(&self.one).fill(&mut terms)?;
        round.group.all_reduce(&mut terms, ReduceOp::Sum)?;
        compressor.decode(&call, bytemuck::cast_slice(&terms), total)
    }
}
