//! Messages on device buffers. NCCL has no tags and checks no lengths: it pairs sends with receives
//! by their order alone. So the two ranks first compare their calls on the host.

use std::fmt;
use std::sync::Arc;

use bytemuck::{bytes_of, bytes_of_mut};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use dist_core::{DType, Number};

use super::DeviceGroup;
use super::api::Transfer;
use super::gpu::Call;
use crate::backend::signature::dtype_of;
use crate::backend::{COLLECTIVE_TAG, Envelope, ProcessGroup};
use crate::{Error, Result};

/// A peer's number in the job, and a length in elements.
type Half = [u64; 2];
const ABSENT: Half = [u64::MAX, 0];

/// A call as it travels: the tag and the type, what is sent, and what is received.
#[derive(Clone, Copy, Default)]
pub(super) struct Message([Half; 3]);

impl Message {
    /// The lengths that go to `rank`, and that come from it.
    fn lengths_with(self, rank: usize) -> [Option<u64>; 2] {
        [self.0[1], self.0[2]].map(|[peer, len]| (peer == rank as u64).then_some(len))
    }

    /// Checks that `theirs`, the call of the job's rank `peer`, is the other side of this one.
    fn check(self, rank: usize, peer: usize, theirs: Self) -> Result<()> {
        match (self.lengths_with(peer), theirs.lengths_with(rank)) {
            ([sent, received], other) if self.0[0] == theirs.0[0] && other == [received, sent] => {
                Ok(())
            }
            ([Some(_), None], [Some(_), None]) => {
                Err(Error::Deadlock { ranks: [rank.min(peer), rank.max(peer)] })
            }
            _ => Err(Error::mismatch((rank, self), (peer, theirs))),
        }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [[tag, dtype], sent, received] = self.0;
        let dtype = dtype_of(dtype as u8).unwrap_or(DType::U8);
        f.write_str(match (sent, received) {
            (_, ABSENT) => "send(",
            (ABSENT, _) => "recv(",
            _ => "send_recv(",
        })?;
        for (half @ [peer, len], way) in [(sent, "to"), (received, "from")] {
            if half != ABSENT {
                write!(f, "{dtype} x {len}, {way} rank {peer}, ")?;
            }
        }
        write!(f, "tag {tag}, on the GPU)")
    }
}

/// Messages. A rank's next such call with a peer meets that peer's next with it, whatever their
/// tags: a `send` must meet a `recv` with its tag, type and length, and a `send_recv` with one peer
/// on both sides must meet another. Each waits until its peers have made their calls.
///
/// Unlike collectives, messages take no place in an order that all ranks share. Do not make one
/// while another thread of the rank is in a call on any of its groups that uses NCCL.
impl DeviceGroup {
    /// Sends `data`.
    pub fn send<T: Number>(
        &self,
        data: &impl DevicePtr<T>,
        to: usize,
        tag: u32,
        stream: &CudaStream,
    ) -> Result<()> {
        let data = self.read("send", data, stream)?;
        self.message(T::DTYPE, tag, [Some((to, data.at, data.len)), None], stream)
    }

    /// Receives into `data`.
    pub fn recv<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        from: usize,
        tag: u32,
        stream: &CudaStream,
    ) -> Result<()> {
        let data = self.write("recv", data, stream)?;
        self.message(T::DTYPE, tag, [None, Some((from, data.at, data.len))], stream)
    }

    /// Sends and receives at once, so that ranks can swap or shift messages.
    pub fn send_recv<T: Number>(
        &self,
        sent: &impl DevicePtr<T>,
        to: usize,
        received: &mut impl DevicePtrMut<T>,
        from: usize,
        tag: u32,
        stream: &CudaStream,
    ) -> Result<()> {
        let sent = self.read("send_recv", sent, stream)?;
        let received = self.write("send_recv", received, stream)?;
        let halves = [(to, sent.at, sent.len), (from, received.at, received.len)];
        self.message(T::DTYPE, tag, halves.map(Some), stream)
    }

    /// `halves` are the send and the receive: a peer, and the address and length of a lent buffer.
    fn message(
        &self,
        dtype: DType,
        tag: u32,
        halves: [Option<(usize, u64, usize)>; 2],
        stream: &CudaStream,
    ) -> Result<()> {
        let (nccl, host) = (&self.backend.library, &self.backend.host);
        let mut peers: Vec<_> = halves.iter().flatten().map(|&(peer, ..)| peer).collect();
        peers.dedup();
        peers.iter().try_for_each(|&peer| self.group.check_rank("a message", peer))?;
        let job_rank = |peer| host.topology().job_rank(peer);
        let [sent, received] = halves
            .map(|half| half.map_or(ABSENT, |(peer, _, len)| [job_rank(peer) as u64, len as u64]));
        let mine = Message([[tag.into(), dtype as u64], sent, received]);

        let [(to, sent, sent_bytes), (from, received, received_bytes)] = halves
            .map(Option::unwrap_or_default)
            .map(|(peer, at, len)| (peer, at, len * dtype.size()));
        let transfers = [
            Transfer::Send { data: sent, bytes: sent_bytes, to },
            Transfer::Recv { data: received, bytes: received_bytes, from },
        ];
        // The links' collectives do not use this tag, and callers cannot.
        let envelope = |peer| Envelope::new(peer, COLLECTIVE_TAG, DType::U8);
        self.group.in_turn(|_| {
            for &peer in &peers {
                host.links.send_recv(Some((envelope(peer), bytes_of(&mine.0))), None)?;
            }
            for &peer in &peers {
                let mut theirs = Message::default();
                host.links.send_recv(None, Some((envelope(peer), bytes_of_mut(&mut theirs.0))))?;
                mine.check(host.job().rank(), job_rank(peer), theirs)?;
            }
            host.count(sent_bytes, received_bytes);
            let peers: Arc<[_]> = peers.iter().map(|&peer| job_rank(peer)).collect();
            let call = (Call::Message(mine), &peers);
            // SAFETY: the transfers are the whole of buffers that are lent to `stream`.
            unsafe { nccl.launch(&nccl.own_turn()?, call, &transfers, stream) }
        })
    }
}
