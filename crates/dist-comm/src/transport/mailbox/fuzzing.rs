//! Both ends of the tagged messages, facing a peer that sends given bytes.

use std::io::Write;
use std::sync::Arc;

use dist_core::DType;

use super::frame::{Channel, Header, Kind};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::transfer::{Buffer, Transfers};
use crate::Options;
use crate::backend::Envelope;
use crate::job::{Contact, Endpoint, Job, Lane};
use crate::net::Connection;
use crate::transport::Site;
use crate::transport::link::Link;

/// The bytes of the message with each tag.
const LENGTHS: [usize; 4] = [0, 4, 16, 256];
/// Small enough that the last message has to be offered.
const WINDOW: usize = 256;

/// A link on which `bytes` wait, its job, and the peer's end.
fn link(bytes: &[u8]) -> (Link, Arc<Job>, Connection) {
    let job = Arc::new(Job::of_threads(2, &Options::default()).unwrap().remove(0));
    let (topology, (path, traffic)) = (job.topology.clone(), Default::default());
    let site = Site { job: job.clone(), path, topology, near_ranks: 2, traffic };
    let [connection, peer] = Connection::pair().unwrap();
    peer.until(&|| true).write_all(bytes).unwrap();
    let contact = Contact { endpoint: Endpoint::Socket(connection), shared: None };
    (Link::new(&site, &Lane::Messages(Vec::new()), contact, false), job, peer)
}

fn message(tag: u32) -> (Envelope, Buffer) {
    let data = vec![0u8; LENGTHS[tag as usize]];
    (Envelope::new(1, tag, DType::F32), Buffer::Owned(Box::new(data)))
}

pub(crate) fn receive(bytes: &[u8]) {
    let ((link, job, _peer), mut transfers) = (link(bytes), Transfers::default());
    let mut inbox = Inbox::new(WINDOW);
    inbox.channel = Some(Channel::new(link));
    for tag in [3, 1, 0, 2, 3, 1] {
        let (envelope, buffer) = message(tag);
        inbox.post(transfers.add(false, envelope, buffer).0, tag, &mut transfers, &job);
        inbox.progress(&mut transfers, &job);
        inbox.report_stuck();
    }
    while inbox.progress(&mut transfers, &job) {}
}

pub(crate) fn hear_replies(bytes: &[u8]) {
    let ((link, _, _peer), mut transfers) = (link(bytes), Transfers::default());
    let mut outbox = Outbox::new(link, WINDOW);
    for tag in [3, 0, 1, 2, 3] {
        let (envelope, buffer) = message(tag);
        let (id, label) = transfers.add(true, envelope, buffer);
        outbox.post(id, label, tag == 3, &mut transfers);
    }
    while outbox.progress(&mut transfers) {}
}

/// What a sender sends, and what a receiver replies.
pub(crate) fn every_frame() -> (Vec<u8>, Vec<u8>) {
    let frame = |(kind, tag): (Kind, u32)| {
        let len = LENGTHS[tag as usize];
        let body = vec![0; if matches!(kind, Kind::Eager | Kind::Data) { len } else { 0 }];
        [&Header { kind, dtype: DType::F32, tag, len, id: 1 }.encode()[..], &body].concat()
    };
    let sent = [(Kind::Eager, 1), (Kind::Offer, 3), (Kind::Data, 3), (Kind::BlockingOffer, 2)];
    let replies = [(Kind::Stuck, 3), (Kind::Ask, 3), (Kind::Credit, 2)];
    (sent.map(frame).concat(), replies.map(frame).concat())
}

#[test]
fn a_frame_past_the_limit_is_refused_by_its_header() {
    for (kind, len) in [(Kind::Eager, super::EAGER_BYTES + 1), (Kind::Data, usize::MAX)] {
        let (link, job, _peer) =
            link(&Header { kind, dtype: DType::U8, tag: 0, len, id: 1 }.encode());
        let mut inbox = Inbox::new(WINDOW);
        (inbox.channel, inbox.listening) = (Some(Channel::new(link)), true);
        inbox.progress(&mut Transfers::default(), &job);
        assert_eq!(inbox.channel.unwrap().broken.unwrap().to_string(), "it sent a malformed frame");
    }
}
