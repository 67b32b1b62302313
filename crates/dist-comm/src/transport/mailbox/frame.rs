//! The frames of tagged messages, and a link that carries them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use dist_core::DType;

use super::transfer::Transfers;
use crate::collective::signature::dtype_of;
use crate::transport::link::Link;

const HEADER_BYTES: usize = 24;
/// The most calls on a link in one turn, so that a long message does not starve the others.
pub(super) const TURN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A short message, whose data follows.
    Eager,
    /// A long message waits to be asked for.
    Offer,
    /// An offer whose sender can do nothing else meanwhile.
    BlockingOffer,
    /// The data of an offer follows.
    Data,
    /// From the receiver: send the data of this offer.
    Ask,
    /// From the receiver: this many bytes of eager messages have been taken.
    Credit,
    /// From the receiver: this offer has no receive, and I am in a blocking send to you.
    Stuck,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) dtype: DType,
    pub(super) tag: u32,
    pub(super) len: usize,
    /// The sender's number for its transfer.
    pub(super) id: u64,
}

impl Header {
    pub(super) fn encode(self) -> [u8; HEADER_BYTES] {
        let first = self.kind as u64 | (self.dtype as u64) << 8 | u64::from(self.tag) << 32;
        bytemuck::cast([first, self.len as u64, self.id])
    }

    fn decode(bytes: [u8; HEADER_BYTES]) -> Option<Self> {
        use Kind::{Ask, BlockingOffer, Credit, Data, Eager, Offer, Stuck};
        let [first, len, id]: [u64; 3] = bytemuck::cast(bytes);
        let kind = *[Eager, Offer, BlockingOffer, Data, Ask, Credit, Stuck]
            .get(usize::from(first as u8))?;
        let (dtype, tag) = (dtype_of((first >> 8) as u8)?, (first >> 32) as u32);
        Some(Self { kind, dtype, tag, len: len.try_into().ok()?, id })
    }
}

pub(super) fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it sent a malformed frame")
}

/// What follows a header.
pub(super) enum Body {
    Owned(Vec<u8>),
    /// The buffer of the transfer that the header names, which is done when this is written.
    Transfer,
}

pub(super) struct Channel {
    pub(super) link: Link,
    /// Why the link is of no more use.
    pub(super) broken: Option<io::Error>,
    pub(super) queue: VecDeque<(Header, Body)>,
    written: usize,
    header: [u8; HEADER_BYTES],
    header_len: usize,
}

impl Channel {
    pub(super) fn new(link: Link) -> Self {
        let (broken, queue) = (None, VecDeque::new());
        Self { link, broken, queue, written: 0, header: [0; HEADER_BYTES], header_len: 0 }
    }

    pub(super) fn push_bare(&mut self, header: Header) {
        self.queue.push_back((header, Body::Owned(Vec::new())));
    }

    /// Writes what it can of the queue, and says whether that was anything.
    pub(super) fn flush(&mut self, transfers: &mut Transfers) -> io::Result<bool> {
        for turn in 0..TURN {
            let Some((header, body)) = self.queue.front() else { return Ok(turn > 0) };
            let data = match body {
                Body::Owned(data) => data,
                Body::Transfer => transfers.get(header.id)?.source(),
            };
            let count = self.link.write_from(self.written, &header.encode(), data)?;
            if count == 0 {
                return Ok(turn > 0);
            }
            self.written += count;
            if self.written == HEADER_BYTES + data.len() {
                if matches!(body, Body::Transfer) {
                    transfers.finish(header.id);
                }
                self.written = 0;
                self.queue.pop_front();
            }
        }
        Ok(true)
    }

    /// The next header, once all of it has arrived.
    pub(super) fn read_header(&mut self) -> io::Result<Option<Header>> {
        while self.header_len < HEADER_BYTES {
            match self.link.read(&mut self.header[self.header_len..], None)? {
                0 => return Ok(None),
                count => self.header_len += count,
            }
        }
        self.header_len = 0;
        Header::decode(self.header).map(Some).ok_or_else(malformed)
    }
}
