//! Messages on device buffers. NCCL has no tags and checks no lengths: it pairs sends with receives
//! by their order alone. So the two ranks first compare their calls on the host.

use std::fmt;
use std::sync::Arc;

use bytemuck::{Pod, bytes_of, bytes_of_mut};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use dist_core::{DType, Number};

use super::DeviceGroup;
use super::communicator::{Memory, Work};
use super::gpu::Call;
use super::lent::Lent;
use crate::backend::{COLLECTIVE_TAG, Envelope, ProcessGroup};
use crate::collective::signature::dtype_of;
use crate::library::{Host, LibraryGroup};
use crate::{Error, Result};

/// A peer's number in the job, and a length in elements.
type Half = [u64; 2];
const ABSENT: Half = [u64::MAX, 0];
/// Beside the type, for a call that returns before it has run.
const WITHOUT_WAITING: u64 = 1 << 8;

/// A call as it travels: the tag and the type, what is sent, and what is received.
#[derive(Clone, Copy)]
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
        let [[tag, kind], sent, received] = self.0;
        let dtype = dtype_of(kind as u8).unwrap_or(DType::U8);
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
        let mode = if kind & WITHOUT_WAITING == 0 { "" } else { ", without waiting" };
        write!(f, "tag {tag}{mode}, on the GPU)")
    }
}

/// Gives `mine` to `peer` on the job's own links, and returns what that rank gave.
fn swap<T: Pod>(host: &Host, peer: usize, mine: T) -> Result<T> {
    // The links' collectives do not use this tag, and callers cannot.
    let envelope = Envelope::new(peer, COLLECTIVE_TAG, DType::U8);
    let mut theirs = T::zeroed();
    host.links.send_recv(Some((envelope, bytes_of(&mine))), None)?;
    host.links.send_recv(None, Some((envelope, bytes_of_mut(&mut theirs))))?;
    Ok(theirs)
}

/// A rank with two peers serves one after the other. Any order of the pairs that all ranks share
/// prevents deadlock. In this one, a ring takes two or three rounds and not one per rank: with four
/// ranks, 0-1 and 2-3 come before 1-2.
fn place_of_pair(one: usize, other: usize) -> [usize; 3] {
    let lower = one.min(other);
    let distance = one.abs_diff(other);
    [lower / distance.max(1) % 2, lower, distance]
}

/// Messages. A rank's next such call with a peer meets that peer's next with it, whatever their
/// tags: a `send` must meet a `recv` with its tag, type and length, and a `send_recv` with one peer
/// on both sides must meet another. Each waits until its peers have made their calls, and one
/// with two peers serves them one after the other.
impl DeviceGroup {
    /// Sends the CUDA buffer `data` to another rank, on a stream. That rank's next message call
    /// with this one must be a [`Self::recv`] of the same tag, type and length, and this call waits
    /// until it is made.
    pub fn send<T: Number>(
        &self,
        data: &impl DevicePtr<T>,
        to: usize,
        tag: u32,
        stream: &CudaStream,
    ) -> Result<()> {
        let data = self.read("send", data, stream)?;
        self.message(T::DTYPE, tag, Some((to, &data)), None, stream)
    }

    /// Receives another rank's message into the CUDA buffer `data`, on a stream. That rank's next
    /// message call with this one must be a [`Self::send`] of the same tag, type and length, and
    /// this call waits until it is made.
    pub fn recv<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        from: usize,
        tag: u32,
        stream: &CudaStream,
    ) -> Result<()> {
        let data = self.write("recv", data, stream)?;
        self.message(T::DTYPE, tag, None, Some((from, &data)), stream)
    }

    /// Sends one CUDA buffer and receives into another at once, so that ranks can swap or shift
    /// messages. If one peer is on both sides, it must call `send_recv` too. Two peers are served
    /// one after the other.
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
        self.message(T::DTYPE, tag, Some((to, &sent)), Some((from, &received)), stream)
    }

    /// Each half is a peer, and a buffer that is lent to `stream`.
    fn message(
        &self,
        dtype: DType,
        tag: u32,
        send: Option<(usize, &Lent<'_>)>,
        recv: Option<(usize, &Lent<'_>)>,
        stream: &CudaStream,
    ) -> Result<()> {
        let LibraryGroup { library: nccl, host, one_call } = &*self.backend;
        let mut peers: Vec<_> = send.iter().chain(&recv).map(|&(peer, _)| peer).collect();
        peers.dedup();
        peers.iter().try_for_each(|&peer| self.group.check_rank("a message", peer))?;
        peers.sort_by_key(|&peer| place_of_pair(self.group.rank(), peer));
        let job_rank = |peer| host.topology().job_rank(peer);
        let [sent, received] = [send, recv].map(|half| {
            half.map_or(ABSENT, |(peer, data)| [job_rank(peer) as u64, data.len as u64])
        });
        let kind = dtype as u64 | if self.waits { 0 } else { WITHOUT_WAITING };
        let mine = Message([[tag.into(), kind], sent, received]);

        let serve = |peer: usize| {
            // The job's communicator carries it.
            let other = job_rank(peer);
            mine.check(host.job().rank(), other, Message(swap(host, peer, mine.0)?))?;
            let sending = send.filter(|&(to, _)| to == peer).map(|(_, it)| it.send(0, 1, other));
            let receiving =
                recv.filter(|&(from, _)| from == peer).map(|(_, it)| it.recv(0, 1, other));
            let work = Work {
                call: Call::Message(mine),
                peers: &Arc::from([other]),
                transfers: &Vec::from_iter(sending.into_iter().chain(receiving)),
                memory: Memory::Borrowed,
            };
            let both_agree = |mine: bool| Ok(swap(host, peer, u8::from(mine))? == 1 && mine);
            let mut turn = nccl.shared().take_turn_with(work.peers, both_agree)?;
            // SAFETY: the transfers are the whole of buffers that are lent to `stream`.
            unsafe { nccl.world.launch(&mut turn, &work, stream) }?;
            self.finish(turn, || both_agree(true).map(drop))
        };
        self.group.in_turn(|_| {
            let _alone = one_call.lock();
            let [sent, received] = [send, recv].map(|half| half.map_or(0, |(_, data)| data.bytes));
            host.count(sent, received);
            peers.iter().copied().try_for_each(serve)
        })
    }
}
