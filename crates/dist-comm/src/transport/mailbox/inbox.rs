//! The receiving end of the messages from one peer.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::frame::{Channel, Header, Kind, TURN, malformed};
use super::transfer::{Label, Transfers};
use super::{EAGER_BYTES, charge};
use crate::Error;
use crate::backend::Envelope;
use crate::job::Job;
use crate::transport::link::Interest;

/// Where the data that is now arriving goes.
enum Target {
    Receive(u64),
    Early(Vec<u8>),
}

/// The link is read only while something here needs it. Otherwise a message waits in the link,
/// from where it can go straight to its buffer.
pub(super) struct Inbox {
    /// `None` until the peer first sends.
    pub(super) channel: Option<Channel>,
    /// Receives with no message yet, as (tag, transfer), oldest first.
    posted: VecDeque<(u32, u64)>,
    /// Messages and offers with no receive yet, oldest first.
    early: VecDeque<(Header, Vec<u8>)>,
    /// The receive for each offer that has been asked for.
    asked: BTreeMap<u64, u64>,
    arriving: Option<(Header, Target, usize)>,
    /// Credit that the peer has not been given back.
    owed: usize,
    window: usize,
    /// Read on, because a send to this peer is waiting.
    pub(super) listening: bool,
    told_stuck: Option<u64>,
}

impl Inbox {
    pub(super) fn new(window: usize) -> Self {
        let (posted, early, asked) = Default::default();
        let (channel, arriving, told_stuck) = (None, None, None);
        Self {
            channel,
            posted,
            early,
            asked,
            arriving,
            owed: 0,
            window,
            listening: false,
            told_stuck,
        }
    }

    pub(super) fn post(&mut self, id: u64, tag: u32, transfers: &mut Transfers, job: &Job) {
        let place = self.early.iter().position(|(header, _)| header.tag == tag);
        match place.and_then(|place| self.early.remove(place)) {
            // The only error is a mismatch, which has failed the job.
            Some((header, data)) => _ = self.deliver(header, &data, id, transfers, job),
            None => self.posted.push_back((tag, id)),
        }
    }

    pub(super) fn expects_data(&self) -> bool {
        !self.posted.is_empty() || !self.asked.is_empty() || self.arriving.is_some()
    }

    pub(super) fn interest(&self) -> Interest {
        let open = self.channel.as_ref().filter(|channel| channel.broken.is_none());
        open.map_or(Interest::default(), |channel| Interest {
            read: self.listening || self.expects_data(),
            write: !channel.queue.is_empty(),
        })
    }

    /// Says whether anything moved.
    pub(super) fn progress(&mut self, transfers: &mut Transfers, job: &Job) -> bool {
        let mut moved = Ok(false);
        for _ in 0..TURN {
            match self.interest().read.then(|| self.read(transfers, job)) {
                Some(Ok(true)) => moved = Ok(true),
                Some(Err(error)) => moved = Err(error),
                Some(Ok(false)) | None => break,
            }
            if moved.is_err() {
                break;
            }
        }
        let Some(channel) = &mut self.channel else { return false };
        // A peer that has gone needs no replies, and its last messages may still be unread.
        let replied = channel.flush(transfers).unwrap_or_else(|_| {
            channel.queue.clear();
            true
        });
        moved.map(|moved| moved || replied).unwrap_or_else(|error| {
            channel.broken = Some(error);
            true
        })
    }

    /// Whether the peer is in a blocking send that has no receive here. If so, it is told.
    pub(super) fn report_stuck(&mut self) -> bool {
        let offer = self.early.iter().rev().find(|(header, _)| header.kind == Kind::BlockingOffer);
        let Some(&(header, _)) = offer else { return false };
        if self.told_stuck.replace(header.id) != Some(header.id) {
            self.reply(Header { kind: Kind::Stuck, ..header });
        }
        true
    }

    fn read(&mut self, transfers: &mut Transfers, job: &Job) -> io::Result<bool> {
        let Some(channel) = &mut self.channel else { return Ok(false) };
        match &mut self.arriving {
            Some((_, target, done)) => {
                let data = match target {
                    Target::Receive(id) => transfers.get(*id)?.target(),
                    Target::Early(data) => data,
                };
                match channel.link.read(&mut data[*done..], None)? {
                    0 => return Ok(false),
                    count => *done += count,
                }
            }
            None => {
                let Some(header) = channel.read_header()? else { return Ok(false) };
                self.arriving = Some((header, self.choose_target(header, transfers, job)?, 0));
            }
        }
        let complete = |(header, _, done): &mut (Header, Target, usize)| {
            *done == header.len || !matches!(header.kind, Kind::Eager | Kind::Data)
        };
        match self.arriving.take_if(complete) {
            None => {}
            Some((header, Target::Receive(id), _)) => self.complete(header, id, transfers),
            // A receive may have been posted while the data was arriving.
            Some((header, Target::Early(data), _)) => match self.take_posted(header.tag) {
                Some(id) => self.deliver(header, &data, id, transfers, job)?,
                None => self.early.push_back((header, data)),
            },
        }
        Ok(true)
    }

    fn choose_target(
        &mut self,
        header: Header,
        transfers: &mut Transfers,
        job: &Job,
    ) -> io::Result<Target> {
        let receive = match header.kind {
            Kind::Offer | Kind::BlockingOffer => return Ok(Target::Early(Vec::new())),
            Kind::Eager if header.len <= EAGER_BYTES => self.take_posted(header.tag),
            Kind::Data => Some(self.asked.remove(&header.id).ok_or_else(malformed)?),
            _ => return Err(malformed()),
        };
        let Some(id) = receive else { return Ok(Target::Early(vec![0; header.len])) };
        check_match(header, transfers.get(id)?.label, job).map(|()| Target::Receive(id))
    }

    fn take_posted(&mut self, tag: u32) -> Option<u64> {
        let place = self.posted.iter().position(|&(wanted, _)| wanted == tag)?;
        self.posted.remove(place).map(|(_, id)| id)
    }

    /// Gives a message that has arrived, or an offer, to the receive `id`.
    fn deliver(
        &mut self,
        header: Header,
        data: &[u8],
        id: u64,
        transfers: &mut Transfers,
        job: &Job,
    ) -> io::Result<()> {
        let transfer = transfers.get(id)?;
        check_match(header, transfer.label, job)?;
        if header.kind == Kind::Eager {
            transfer.target().copy_from_slice(data);
            self.complete(header, id, transfers);
        } else {
            self.asked.insert(header.id, id);
            self.reply(Header { kind: Kind::Ask, ..header });
        }
        Ok(())
    }

    fn complete(&mut self, header: Header, id: u64, transfers: &mut Transfers) {
        transfers.finish(id);
        if header.kind == Kind::Eager {
            self.owed += charge(header.len);
        }
        if self.owed >= self.window / 4 {
            let len = std::mem::take(&mut self.owed);
            self.reply(Header { kind: Kind::Credit, len, ..header });
        }
    }

    fn reply(&mut self, header: Header) {
        if let Some(channel) = &mut self.channel {
            channel.push_bare(header);
        }
    }
}

fn check_match(header: Header, receive: Label, job: &Job) -> io::Result<()> {
    if (header.dtype, header.len) == (receive.envelope.dtype, receive.len) {
        return Ok(());
    }
    let envelope = Envelope::new(job.rank(), header.tag, header.dtype);
    let send = Label { sends: true, envelope, len: header.len };
    let error = Error::mismatch((receive.envelope.peer, send), (job.rank(), receive));
    Err(io::Error::other(job.health.fail(error)))
}
