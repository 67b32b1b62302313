//! This crate's messages and failure notices, over MPI's.
//!
//! MPI's tags may be as short as 15 bits, and it checks neither a message's type nor that it fills
//! its receive. So ranks exchange small *notes* on one tag, in order. A *letter* is the note that
//! announces a message. A short message follows it in the same MPI message; a long one travels as
//! a *body*, on a tag that the letter names.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use dist_core::DType;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::raw::{Comm, Direction, Transfer};
use crate::backend::Payload;
use crate::net::control;
use crate::{Error, Result};

const NOTE_TAG: c_int = 0;
/// The least that the standard allows as the largest tag.
const LAST_BODY_TAG: c_int = 32_767;
/// Small enough for MPI libraries to send without a handshake.
const NOTE_BYTES: usize = 4000;
pub(super) const INLINE_BYTES: usize = 3 << 10;

/// Where a transfer leaves its buffer.
pub(super) type Slot = Arc<Mutex<Option<Box<dyn Payload>>>>;

/// Which receives a message can match. The peer is a rank of the whole job.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) group: u64,
    pub(super) peer: usize,
    pub(super) tag: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Letter {
        group: u64,
        tag: u32,
        dtype: DType,
        bytes: usize,
        body_tag: Option<c_int>,
    },
    Heartbeat,
    /// The sender waits in a blocking send of the body with this tag, and in nothing else.
    Blocked {
        body_tag: c_int,
    },
    /// Asks how many collectives the receiver has entered in this group.
    RollCall {
        group: u64,
    },
    Entered {
        group: u64,
        calls: u64,
    },
    Failure(Error),
    /// Only a failure can follow.
    Goodbye,
}

struct Letter {
    dtype: DType,
    bytes: usize,
    body_tag: Option<c_int>,
    inline: Vec<u8>,
}

struct Receive {
    dtype: DType,
    data: Box<dyn Payload>,
    slot: Slot,
}

struct Moving {
    transfer: Transfer,
    slot: Option<Slot>,
    /// The peer and the tag of a body that is being sent.
    body: Option<(usize, c_int)>,
}

pub(super) struct Mailbox {
    /// The receive that waits for the next note.
    inbox: Transfer,
    moving: Vec<Moving>,
    comm: Comm,
    piece_bytes: usize,
    early_letters: HashMap<Address, VecDeque<Letter>>,
    early_receives: HashMap<Address, VecDeque<Receive>>,
    bodies_under_way: HashSet<(usize, c_int)>,
    last_body_tag: c_int,
    /// The latest [`Note::Blocked`] of each peer.
    blocked: HashMap<usize, c_int>,
    /// Collectives entered, by group and rank: our own, and the answers to a roll call.
    pub(super) entered: HashMap<(u64, usize), u64>,
    /// The ranks that have said goodbye, this one included.
    pub(super) gone: HashSet<usize>,
    pub(super) last_heartbeat: Instant,
    pub(super) failure: Option<(Error, Instant)>,
    /// Why the mailbox may no longer be used.
    pub(super) closed: Option<Error>,
}

impl Mailbox {
    pub(super) fn new(mut comm: Comm, piece_bytes: usize) -> Result<Self> {
        comm.may_get_late_messages = true;
        Ok(Self {
            inbox: await_note(&comm, Box::new(vec![0u8; NOTE_BYTES]))?,
            moving: Vec::new(),
            comm,
            piece_bytes: piece_bytes.max(INLINE_BYTES),
            early_letters: HashMap::new(),
            early_receives: HashMap::new(),
            bodies_under_way: HashSet::new(),
            last_body_tag: NOTE_TAG,
            blocked: HashMap::new(),
            entered: HashMap::new(),
            gone: HashSet::new(),
            last_heartbeat: Instant::now(),
            failure: None,
            closed: None,
        })
    }

    pub(super) fn send_note(&mut self, to: usize, note: &Note) -> Result<()> {
        self.send_with(to, note, &[])
    }

    /// Sends at most [`INLINE_BYTES`].
    pub(super) fn send_inline(&mut self, to: Address, dtype: DType, data: &[u8]) -> Result<()> {
        let (Address { group, peer, tag }, bytes) = (to, data.len());
        self.send_with(peer, &Note::Letter { group, tag, dtype, bytes, body_tag: None }, data)
    }

    /// Returns the body's tag. `slot` is filled once the receiver has taken the body.
    pub(super) fn send_body(
        &mut self,
        Address { group, peer, tag }: Address,
        dtype: DType,
        mut data: Box<dyn Payload>,
        slot: Option<Slot>,
    ) -> Result<c_int> {
        let mut tags = (self.last_body_tag + 1..=LAST_BODY_TAG).chain(1..=self.last_body_tag);
        let Some(body_tag) = tags.find(|&tag| self.bodies_under_way.insert((peer, tag))) else {
            let reason = format_args!("rank {peer} is {LAST_BODY_TAG} messages behind");
            return Err(Error::system("send", reason));
        };
        self.last_body_tag = body_tag;
        let bytes = (*data).as_mut().len();
        self.send_note(peer, &Note::Letter { group, tag, dtype, bytes, body_tag: Some(body_tag) })?;
        // Once matched, its tag is free for another body.
        let direction = Direction::MatchedSend(peer);
        let transfer = Transfer::start(&self.comm, direction, body_tag, data, self.piece_bytes)?;
        self.moving.push(Moving { transfer, slot, body: Some((peer, body_tag)) });
        Ok(body_tag)
    }

    pub(super) fn receive(
        &mut self,
        from: Address,
        dtype: DType,
        data: Box<dyn Payload>,
    ) -> Result<Slot> {
        let slot = Slot::default();
        let receive = Receive { dtype, data, slot: slot.clone() };
        match pop(&mut self.early_letters, from) {
            Some(letter) => self.deliver(from, letter, receive)?,
            None => self.early_receives.entry(from).or_default().push_back(receive),
        }
        Ok(slot)
    }

    /// Whether `peer` waits in a blocking send that no receive here has matched.
    pub(super) fn holds_up(&self, peer: usize) -> bool {
        let letters = self.early_letters.iter().filter(|(from, _)| from.peer == peer);
        let mut body_tags =
            letters.flat_map(|(_, queue)| queue).filter_map(|letter| letter.body_tag);
        self.blocked.get(&peer).is_some_and(|&blocked| body_tags.any(|tag| tag == blocked))
    }

    /// Whether the receive with this slot has been matched, and its body is on its way.
    pub(super) fn is_arriving(&self, slot: &Slot) -> bool {
        let receives = self.moving.iter().filter(|moving| moving.body.is_none());
        receives.filter_map(|moving| moving.slot.as_ref()).any(|other| Arc::ptr_eq(other, slot))
    }

    /// Whether MPI has data to move, which it does only while it is being called.
    pub(super) fn is_busy(&self) -> bool {
        !self.moving.is_empty() || !self.early_receives.is_empty()
    }

    /// Whether a note has yet to leave this process.
    pub(super) fn has_notes_to_send(&self) -> bool {
        self.moving.iter().any(|moving| moving.body.is_none() && moving.slot.is_none())
    }

    /// Does what can be done without waiting.
    pub(super) fn poll(&mut self) -> Result<()> {
        loop {
            let moving = self.moving.iter_mut().map(|moving| &mut moving.transfer);
            Transfer::advance(&mut moving.chain([&mut self.inbox]).collect::<Vec<_>>())?;
            self.moving.retain_mut(|Moving { transfer, slot, body }| {
                let Some(data) = transfer.take() else { return true };
                body.inspect(|body| _ = self.bodies_under_way.remove(body));
                slot.take()
                    .into_iter()
                    .zip([data])
                    .for_each(|(slot, data)| *slot.lock() = Some(data));
                false
            });
            let Some(mut buffer) = self.inbox.take() else { return Ok(()) };
            let handled = self.read_note((*buffer).as_mut());
            self.inbox = await_note(&self.comm, buffer)?;
            handled?;
        }
    }

    /// Records the job's first failure and tells every rank. Returns that first one.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        if let Some((first, _)) = &self.failure {
            return first.clone();
        }
        let (rank, text) = (self.comm.rank, error.to_string());
        let shortened = || Error::Aborted { rank, reason: text.chars().take(500).collect() };
        let is_short =
            self.encode(&Note::Failure(error.clone())).is_ok_and(|it| it.len() <= NOTE_BYTES);
        let note = Note::Failure(if is_short { error.clone() } else { shortened() });
        // A rank that cannot be told finds out by the heartbeats.
        (0..self.comm.size).filter(|&to| to != rank).for_each(|to| _ = self.send_note(to, &note));
        self.failure = Some((error.clone(), Instant::now()));
        error
    }

    /// After this, nothing is received.
    pub(super) fn close(&mut self, reason: Error) -> Result<()> {
        self.closed = Some(reason);
        let is_complete = self.gone.len() == self.comm.size && self.early_letters.is_empty();
        self.comm.may_get_late_messages = !is_complete || self.failure.is_some();
        self.inbox.cancel()
    }

    fn encode(&self, note: &Note) -> Result<Vec<u8>> {
        control::encode(&(self.comm.rank, note))
            .map_err(|error| Error::system("encoding a note", error))
    }

    fn send_with(&mut self, to: usize, note: &Note, inline: &[u8]) -> Result<()> {
        let mut bytes = self.encode(note)?;
        bytes.extend_from_slice(inline);
        let transfer = Transfer::start(
            &self.comm,
            Direction::Send(to),
            NOTE_TAG,
            Box::new(bytes),
            NOTE_BYTES,
        )?;
        self.moving.push(Moving { transfer, slot: None, body: None });
        Ok(())
    }

    fn read_note(&mut self, mut rest: &[u8]) -> Result<()> {
        let decoded = control::read::<(usize, Note)>(&mut rest);
        let (peer, note) = decoded.map_err(|error| Error::system("decoding a note", error))?;
        match note {
            Note::Letter { group, tag, dtype, bytes, body_tag } => {
                let inline = rest.get(..bytes).filter(|_| body_tag.is_none()).unwrap_or_default();
                let letter = Letter { dtype, bytes, body_tag, inline: inline.to_vec() };
                let from = Address { group, peer, tag };
                // A body's tag comes round again, and must not be taken for the blocked one.
                if body_tag.is_some() && self.blocked.get(&peer) == body_tag.as_ref() {
                    self.blocked.remove(&peer);
                }
                match pop(&mut self.early_receives, from) {
                    Some(receive) => self.deliver(from, letter, receive)?,
                    None => self.early_letters.entry(from).or_default().push_back(letter),
                }
            }
            Note::Heartbeat => self.last_heartbeat = Instant::now(),
            Note::Blocked { body_tag } => _ = self.blocked.insert(peer, body_tag),
            Note::RollCall { .. } if self.gone.contains(&self.comm.rank) => {}
            Note::RollCall { group } => {
                let calls = self.entered.get(&(group, self.comm.rank)).copied().unwrap_or(0);
                self.send_note(peer, &Note::Entered { group, calls })?;
            }
            Note::Entered { group, calls } => _ = self.entered.insert((group, peer), calls),
            Note::Failure(error) => _ = self.failure.get_or_insert((error, Instant::now())),
            Note::Goodbye => _ = self.gone.insert(peer),
        }
        Ok(())
    }

    fn deliver(&mut self, from: Address, letter: Letter, receive: Receive) -> Result<()> {
        let Receive { dtype, mut data, slot } = receive;
        let target = (*data).as_mut();
        if (letter.dtype, letter.bytes) != (dtype, target.len()) {
            let describe = |name, dtype: DType, bytes| {
                format!("{name}({dtype} x {}, tag {})", bytes / dtype.size(), from.tag)
            };
            return Err(Error::mismatch(
                (from.peer, describe("send", letter.dtype, letter.bytes)),
                (self.comm.rank, describe("recv", dtype, target.len())),
            ));
        }
        let Some(body_tag) = letter.body_tag else {
            target.copy_from_slice(&letter.inline);
            *slot.lock() = Some(data);
            return Ok(());
        };
        let direction = Direction::Receive(Some(from.peer));
        let transfer = Transfer::start(&self.comm, direction, body_tag, data, self.piece_bytes)?;
        self.moving.push(Moving { transfer, slot: Some(slot), body: None });
        Ok(())
    }
}

fn await_note(comm: &Comm, buffer: Box<dyn Payload>) -> Result<Transfer> {
    Transfer::start(comm, Direction::Receive(None), NOTE_TAG, buffer, NOTE_BYTES)
}

fn pop<T>(queues: &mut HashMap<Address, VecDeque<T>>, address: Address) -> Option<T> {
    let queue = queues.get_mut(&address)?;
    let first = queue.pop_front();
    if queue.is_empty() {
        queues.remove(&address);
    }
    first
}
