//! The sending end of the messages to one peer.

use std::collections::BTreeSet;
use std::io;

use super::frame::{Body, Channel, Header, Kind, malformed};
use super::transfer::{Label, Transfers};
use super::{EAGER_BYTES, charge};
use crate::transport::link::{Interest, Link};

pub(super) struct Outbox {
    pub(super) channel: Channel,
    /// How much more the peer will hold of messages that it has no receive for.
    credit: usize,
    /// The offers that have not been asked for.
    offered: BTreeSet<u64>,
    /// The blocking send that is among them, if one is.
    pub(super) blocked: Option<u64>,
    /// The offer that the peer has last called stuck.
    pub(super) stuck: Option<u64>,
}

impl Outbox {
    pub(super) fn new(link: Link, window: usize) -> Self {
        let (channel, offered) = (Channel::new(link), BTreeSet::new());
        Self { channel, credit: window, offered, blocked: None, stuck: None }
    }

    pub(super) fn post(
        &mut self,
        id: u64,
        label: Label,
        blocking: bool,
        transfers: &mut Transfers,
    ) {
        let (dtype, tag, len) = (label.envelope.dtype, label.envelope.tag, label.len);
        let header = |kind| Header { kind, dtype, tag, len, id };
        if len <= EAGER_BYTES && charge(len) > self.credit {
            self.attempt(Self::read_replies);
        }
        if len > EAGER_BYTES || charge(len) > self.credit {
            self.offered.insert(id);
            self.blocked = blocking.then_some(id).or(self.blocked);
            self.channel.push_bare(header(if blocking {
                Kind::BlockingOffer
            } else {
                Kind::Offer
            }));
            self.progress(transfers);
            return;
        }
        self.credit -= charge(len);
        self.channel.queue.push_back((header(Kind::Eager), Body::Transfer));
        self.progress(transfers);
        // What the link had no room for goes later, from a copy.
        if let Some((_, body)) = self.channel.queue.back_mut().filter(|(header, _)| header.id == id)
            && let Ok(transfer) = transfers.get(id)
        {
            *body = Body::Owned(transfer.source().to_vec());
            transfers.finish(id);
        }
    }

    /// Says whether anything moved.
    pub(super) fn progress(&mut self, transfers: &mut Transfers) -> bool {
        self.attempt(|this| {
            let heard = !this.offered.is_empty() && this.read_replies()?;
            Ok(this.channel.flush(transfers)? || heard)
        })
    }

    pub(super) fn interest(&self) -> Interest {
        let open = self.channel.broken.is_none();
        Interest {
            read: open && !self.offered.is_empty(),
            write: open && !self.channel.queue.is_empty(),
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        let Interest { read, write } = self.interest();
        read || write
    }

    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> io::Result<bool>) -> bool {
        self.channel.broken.is_none()
            && work(self).unwrap_or_else(|error| {
                self.channel.broken = Some(error);
                self.channel.queue.clear();
                true
            })
    }

    fn read_replies(&mut self) -> io::Result<bool> {
        let mut heard = false;
        while let Some(header) = self.channel.read_header()? {
            heard = true;
            match header.kind {
                Kind::Ask if self.offered.remove(&header.id) => {
                    self.blocked.take_if(|id| *id == header.id);
                    self.channel
                        .queue
                        .push_back((Header { kind: Kind::Data, ..header }, Body::Transfer));
                }
                Kind::Credit => self.credit = self.credit.saturating_add(header.len),
                Kind::Stuck => self.stuck = Some(header.id),
                _ => return Err(malformed()),
            }
        }
        Ok(heard)
    }
}
