//! Collectives on device buffers whose shares differ in length. NCCL has none, so they are its sends
//! and receives. It checks no lengths, so the ranks first compare those on the host.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use dist_core::{DType, Number};

use super::DeviceGroup;
use super::lent::Lent;
use crate::backend::Operation;
use crate::collective::Shares;
use crate::collective::signature::{Kind, Signature};
use crate::library::LibraryGroup;
use crate::{Error, Result};

impl DeviceGroup {
    /// Collective: fills the CUDA buffer `all` with every rank's `mine`, in rank order, on
    /// `stream`. Rank `r` gives `lengths[r]` elements.
    pub fn all_gather_uneven<T: Number>(
        &self,
        mine: &impl DevicePtr<T>,
        all: &mut impl DevicePtrMut<T>,
        lengths: &[usize],
        stream: &CudaStream,
    ) -> Result<()> {
        let name = "all_gather_uneven";
        let mine = self.read(name, mine, stream)?;
        let all = self.write(name, all, stream)?;
        let received = self.byte_ranges::<T>(name, lengths, &all)?;
        self.group.check_len(name, "this rank's share", lengths[self.group.rank()], mine.len)?;
        let sent = vec![0..mine.bytes; lengths.len()];
        let call = Signature::on_device(Kind::AllGather, T::DTYPE, None, None, all.bytes);
        self.exchange(name, call, (&mine, &sent), (&all, &received), stream)
    }

    /// Collective: sends `input_lengths[r]` elements of the CUDA buffer `input` to each rank `r`,
    /// and fills `output_lengths[r]` elements of `output` from it, on `stream`. See
    /// [`Group::all_to_all_uneven`](crate::Group::all_to_all_uneven).
    pub fn all_to_all_uneven<T: Number>(
        &self,
        input: &impl DevicePtr<T>,
        input_lengths: &[usize],
        output: &mut impl DevicePtrMut<T>,
        output_lengths: &[usize],
        stream: &CudaStream,
    ) -> Result<()> {
        let name = "all_to_all_uneven";
        let input = self.read(name, input, stream)?;
        let output = self.write(name, output, stream)?;
        let sent = self.byte_ranges::<T>(name, input_lengths, &input)?;
        let received = self.byte_ranges::<T>(name, output_lengths, &output)?;
        let call = Signature::on_device(Kind::AllToAllUneven, T::DTYPE, None, None, 0);
        self.exchange(name, call, (&input, &sent), (&output, &received), stream)
    }

    /// The bytes of each rank's share of `buffer`, once `lengths` are known to fill it.
    fn byte_ranges<T: Number>(
        &self,
        name: &str,
        lengths: &[usize],
        buffer: &Lent<'_>,
    ) -> Result<Vec<Range<usize>>> {
        let shares = self.group.shares(name, T::DTYPE, lengths, None, Some(buffer.len))?;
        Ok((0..lengths.len()).map(|rank| shares.bytes(rank)).collect())
    }

    /// Each buffer comes with one range of its bytes for each rank.
    fn exchange(
        &self,
        name: &str,
        call: Signature,
        (input, sent): (&Lent<'_>, &[Range<usize>]),
        (output, received): (&Lent<'_>, &[Range<usize>]),
        stream: &CudaStream,
    ) -> Result<()> {
        self.match_lengths(name, call, sent, received)?;
        let swap = |rank: usize| {
            [input.send_bytes(&sent[rank], rank), output.recv_bytes(&received[rank], rank)]
        };
        let transfers = Vec::from_iter((0..sent.len()).flat_map(swap).filter(|it| !it.is_empty()));
        let moved = [sent, received].map(|ranges| ranges.iter().map(Range::len).sum());
        self.collective(call, moved, &transfers, stream)
    }

    /// Collective: checks that each rank expects as many bytes as each other sends it.
    fn match_lengths(
        &self,
        name: &str,
        call: Signature,
        sent: &[Range<usize>],
        received: &[Range<usize>],
    ) -> Result<()> {
        let LibraryGroup { host, one_call, .. } = &*self.backend;
        let sent = Vec::from_iter(sent.iter().map(|range| range.len() as u64));
        let mut offered = vec![0u64; sent.len()];
        let shares = &Shares::new(sent.iter().map(|_| 1), DType::U64);
        self.group.in_turn(|_| {
            let _alone = one_call.lock();
            let input = cast_slice(&sent);
            let output = cast_slice_mut(&mut offered);
            host.on_links(
                call,
                Operation::AllToAll { input, sent: shares, output, received: shares },
            )
        })?;
        let differs = |&peer: &usize| offered[peer] != received[peer].len() as u64;
        let Some(peer) = (0..sent.len()).find(differs) else { return Ok(()) };
        let to = host.topology().job_rank(self.group.rank());
        let from = host.topology().job_rank(peer);
        Err(self.group.failed(Error::mismatch(
            (from, format_args!("{name}({} bytes to rank {to})", offered[peer])),
            (to, format_args!("{name}({} bytes from rank {from})", received[peer].len())),
        )))
    }
}
