//! For those who write a back end, or wrap one: the [`ProcessGroup`] trait and what it is given.
//!
//! A back end must move tagged messages. It then has every collective, with call matching, from
//! [`run_portable`]. One with collectives of its own overrides [`ProcessGroup::collective`]: it
//! calls [`match_call`] and then its library for those it has, and [`run_portable`] for the rest.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use dist_core::DType;

use crate::algorithms::{self, Runner, Scratch, Sink, Tuning, Wire};
use crate::collective::signature::Signature;
pub use crate::collective::{Collective, Operation, Shares};
pub use crate::topology::Topology;
use crate::{Algorithm, Backend, Error, Result};

/// The tag of the messages that [`run_portable`] and [`match_call`] exchange. Callers of a
/// [`Group`](crate::Group) cannot use it.
pub const COLLECTIVE_TAG: u32 = u32::MAX;

/// Bytes that all the ranks of a host read and none changes, as [`ProcessGroup::share`] returns
/// them.
pub type ReadOnlyMemory = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// The interface that a back end implements, like PyTorch's class of the same name. Each rank has
/// its own instance. [`Group`](crate::Group) checks the arguments, orders the collectives, and
/// calls one at a time; messages may be started from any thread meanwhile.
pub trait ProcessGroup: Any + Send + Sync {
    /// Returns this rank's number, the group's size, and which ranks share a host.
    fn topology(&self) -> &Topology;

    /// Starts sending `data` to the rank that `to` names. The send must go on while the caller does
    /// other things, and messages with the same peer and tag must arrive in order.
    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>>;

    /// Starts receiving a message from the rank that `from` names into `data`. A message of another
    /// type or length is an error.
    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>>;

    /// Collective: makes the subgroup whose rank `i` is this group's rank `members[i]`. Each rank
    /// passes the members of the subgroup that it is in.
    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>>;

    /// Makes the calls of every rank of the job fail with `error`, unless an earlier one has.
    fn fail(&self, error: Error);

    /// Sends a message, receives one, or does both at once, and waits until that is done. The
    /// default copies both messages into buffers for [`Self::start_send`] and [`Self::start_recv`].
    fn send_recv(
        &self,
        send: Option<(Envelope, &[u8])>,
        recv: Option<(Envelope, &mut [u8])>,
    ) -> Result<()> {
        let sent = send.map(|(to, data)| self.start_send(to, Box::new(data.to_vec())));
        let sent = sent.transpose()?;
        if let Some((from, data)) = recv {
            let mut received = self.start_recv(from, Box::new(vec![0u8; data.len()]))?.wait()?;
            data.copy_from_slice((*received).as_mut());
        }
        sent.map_or(Ok(()), |sent| sent.wait().map(drop))
    }

    /// Runs a collective on the caller's thread. The default is [`run_portable`], which needs only
    /// the back end's messages.
    fn collective(&self, call: Collective<'_>) -> Result<()> {
        run_portable(self, call, Algorithm::Auto)
    }

    /// Collective: allocates zeroed memory, aligned to 64 bytes, that this back end reduces faster
    /// than any other. Every rank passes the same number of bytes. It returns `None`, as the
    /// default does, if the back end has no such memory.
    fn alloc(&self, _bytes: usize) -> Result<Option<Memory>> {
        Ok(None)
    }

    /// Collective: makes one read-only copy of rank 0's bytes, aligned to 64 bytes, that all the
    /// ranks see. Every rank passes as many bytes. It returns `None`, as the default does, if the
    /// back end has no such memory.
    fn share(&self, _bytes: &[u8]) -> Result<Option<ReadOnlyMemory>> {
        Ok(None)
    }

    /// Returns the built-in back end that this one is or wraps. The default is [`Backend::Auto`].
    fn backend(&self) -> Backend {
        Backend::Auto
    }

    /// Returns the steps and bytes that this rank has moved in this group so far.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

/// Writable bytes that a back end has allocated, as [`ProcessGroup::alloc`] returns them.
pub type Memory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// The peer, tag and element type of a point-to-point message, as a [`ProcessGroup`] is given them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The rank in the group that the message goes to or comes from.
    pub peer: usize,
    /// The number that pairs a send with its receive: both must give the same.
    pub tag: u32,
    /// The type of the message's elements, on which the sender and the receiver must agree.
    pub dtype: DType,
}

impl Envelope {
    /// Describes a message of `dtype` elements, to or from the rank `peer`, under `tag`.
    pub fn new(peer: usize, tag: u32, dtype: DType) -> Self {
        Self { peer, tag, dtype }
    }
}

/// A buffer that a send or a receive owns until it is done. [`Request::wait`] gives it back.
pub trait Payload: AsMut<[u8]> + Any + Send {}

impl<P: AsMut<[u8]> + Any + Send> Payload for P {}

/// A send or a receive that a [`ProcessGroup`] has started. Dropping the request does not stop it.
pub trait Request: Send {
    /// Whether [`Request::wait`] would return at once.
    fn is_done(&mut self) -> bool;

    /// Waits for the message, no longer than the group's timeout, and gives its buffer back.
    fn wait(self: Box<Self>) -> Result<Box<dyn Payload>>;
}

/// What one rank has moved in one group, as its back end counts it. The bytes are those of the
/// data, without headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The number of rounds of communication, each of which sends a message, receives one, or does
    /// both at once.
    pub steps: u64,
    /// The bytes of data that this rank has sent to other ranks, without headers.
    pub bytes_sent: u64,
    /// The bytes of data that this rank has received from other ranks, without headers.
    pub bytes_received: u64,
}

/// Collective: checks that every rank of `group` is making the same `call`, in ⌈log₂ size⌉ small
/// steps. If any is not, it fails on every rank.
pub fn match_call<G: ProcessGroup + ?Sized>(group: &G, call: &Collective<'_>) -> Result<()> {
    let (topology, mine) = (group.topology(), call.signature);
    let (rank, size) = (topology.rank(), topology.size());
    // The first difference seen is passed on, so that every rank learns of one by the last step.
    let mut difference = [u64::MAX; 8];
    for distance in algorithms::doublings(size) {
        let (next, previous) = ((rank + distance) % size, (rank + size - distance) % size);
        let (mut sent, mut heard) = ([0; 88], [0; 88]);
        sent[..Signature::BYTES].copy_from_slice(mine.as_bytes());
        sent[Signature::BYTES..].copy_from_slice(bytemuck::bytes_of(&difference));
        group.send_recv(Some((internal(next), &sent)), Some((internal(previous), &mut heard)))?;
        let (theirs, passed_on) = heard.split_at(Signature::BYTES);
        if difference[0] == u64::MAX {
            difference = bytemuck::pod_read_unaligned(passed_on);
        }
        if difference[0] == u64::MAX && theirs != mine.as_bytes() {
            let ranks = [rank, previous].map(|rank| topology.job_rank(rank) as u64);
            let words = [bytemuck::bytes_of(&ranks), mine.as_bytes(), theirs].concat();
            difference = bytemuck::pod_read_unaligned(&words);
        }
    }
    match difference {
        [u64::MAX, ..] => Ok(()),
        [one, other, calls @ ..] => {
            let calls: [[u8; Signature::BYTES]; 2] = bytemuck::cast(calls);
            let [first, second] = calls.map(|call| Signature::from_bytes(&call));
            Err(Error::mismatch((one as usize, first), (other as usize, second)))
        }
    }
}

/// Matches `call` across the ranks and runs it on [`ProcessGroup::send_recv`], with this crate's
/// algorithms and their rounding.
pub fn run_portable<G: ProcessGroup + ?Sized>(
    group: &G,
    call: Collective<'_>,
    algorithm: Algorithm,
) -> Result<()> {
    match_call(group, &call)?;
    Runner {
        wire: &mut Messages { group, staging: Vec::new() },
        topology: group.topology(),
        tuning: Tuning { algorithm, chunk_bytes: algorithms::NETWORK_CHUNK_BYTES },
    }
    .run(call, &mut Scratch::default())
}

fn internal(peer: usize) -> Envelope {
    Envelope::new(peer, COLLECTIVE_TAG, DType::U8)
}

/// A back end's messages as a wire.
struct Messages<'a, G: ?Sized> {
    group: &'a G,
    staging: Vec<u8>,
}

impl<G: ProcessGroup + ?Sized> Wire for Messages<'_, G> {
    fn step(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, Sink<'_>)>,
    ) -> Result<()> {
        let send = send.map(|(to, data)| (internal(to), data));
        match recv {
            None => self.group.send_recv(send, None),
            Some((from, Sink { data, fold: None })) => {
                self.group.send_recv(send, Some((internal(from), data)))
            }
            Some((from, Sink { data, fold: Some(fold) })) => {
                let term = algorithms::grown(&mut self.staging, data.len());
                self.group.send_recv(send, Some((internal(from), term)))?;
                fold(data, term);
                Ok(())
            }
        }
    }
}
