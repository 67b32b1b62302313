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

/// What [`ProcessGroup::share`] returns.
pub type ReadOnlyMemory = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// A back end, as one rank sees it. [`Group`](crate::Group) checks the arguments, orders the
/// collectives, and calls one at a time; messages may be started from any thread meanwhile.
pub trait ProcessGroup: Any + Send + Sync {
    /// Where the ranks are.
    fn topology(&self) -> &Topology;

    /// Starts sending `data`. It must go on while the caller does other things, and messages with
    /// the same peer and tag must arrive in order.
    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>>;

    /// Starts receiving into `data`. A message of another type or length is an error.
    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>>;

    /// The subgroup whose rank `i` is `members[i]`. Every rank calls this together, each with the
    /// subgroup that it is in.
    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>>;

    /// Makes the calls of every rank of the job fail with `error`, unless an earlier one has.
    fn fail(&self, error: Error);

    /// Sends, receives, or does both at once, and waits. By default it copies both messages.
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

    /// Runs a collective on the caller's thread.
    fn collective(&self, call: Collective<'_>) -> Result<()> {
        run_portable(self, call, Algorithm::Auto)
    }

    /// Zeroed memory, aligned to 64 bytes, that this back end reduces faster than any other, if it
    /// has such. Every rank calls this together, with the same length.
    fn alloc(&self, _bytes: usize) -> Result<Option<Memory>> {
        Ok(None)
    }

    /// One read-only copy of rank 0's `bytes`, aligned to 64 bytes, that all the ranks see, if this
    /// back end has such memory. Every rank calls this together, with the same length.
    fn share(&self, _bytes: &[u8]) -> Result<Option<ReadOnlyMemory>> {
        Ok(None)
    }

    /// Which of the built-in back ends this is or wraps. Others report [`Backend::Auto`].
    fn backend(&self) -> Backend {
        Backend::Auto
    }

    /// What this rank has moved in this group.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

/// What [`ProcessGroup::alloc`] returns.
pub type Memory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// The address and the element type of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The other rank.
    pub peer: usize,
    /// Which receive a send is meant for.
    pub tag: u32,
    /// The type of the elements.
    pub dtype: DType,
}

impl Envelope {
    /// An envelope with these fields.
    pub fn new(peer: usize, tag: u32, dtype: DType) -> Self {
        Self { peer, tag, dtype }
    }
}

/// A buffer that a message owns until it is done.
pub trait Payload: AsMut<[u8]> + Any + Send {}

impl<P: AsMut<[u8]> + Any + Send> Payload for P {}

/// A message under way. Dropping the request does not stop it.
pub trait Request: Send {
    /// Whether [`Request::wait`] would return at once.
    fn is_done(&mut self) -> bool;

    /// Waits, no longer than the group's timeout, and gives the buffer back.
    fn wait(self: Box<Self>) -> Result<Box<dyn Payload>>;
}

/// Counts that a back end keeps. Bytes are those of the data, without headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Rounds of communication: each sends a message, receives one, or does both at once.
    pub steps: u64,
    /// Bytes that went to other ranks.
    pub bytes_sent: u64,
    /// Bytes that came from other ranks.
    pub bytes_received: u64,
}

/// Checks that every rank is making this call, in ⌈log₂ size⌉ small steps. If not, no rank
/// gets past it.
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
