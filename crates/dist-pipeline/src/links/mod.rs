//! Moves lists of tensors between stages.
//!
//! The schedule tells a rank which lists each peer will send, and in what order. It receives them
//! in that order, on one tag, and keeps those that come early. So a back end that matches messages
//! by order alone will do.

mod frame;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(all(test, not(fuzzing)))]
mod fuzzing;

use std::collections::{BTreeMap, HashMap, VecDeque};

use bytemuck::Zeroable;
use dist_comm::{Group, Pending};
use dist_core::{BufferPool, Error, Result, Tensor};

use self::frame::{Body, Header};
use crate::Schedule;
use crate::schedule::Handover;

/// Within the 32,767 that every MPI allows.
pub(crate) const TAG: u32 = 28777;

/// One rank's traffic for one step.
pub(crate) struct Links<'a> {
    group: &'a Group,
    schedule: &'a Schedule,
    buffers: &'a BufferPool,
    inboxes: BTreeMap<usize, Inbox>,
    /// Lists for this rank's stages that are here or on their way.
    arrivals: HashMap<Handover, Arrival>,
    sent_headers: Vec<Pending<Header>>,
    sent_bodies: Vec<Pending<Body>>,
}

enum Arrival {
    Local(Vec<Tensor>),
    Remote(Vec<Pending<Body>>),
}

/// What one peer has yet to send.
struct Inbox {
    due: VecDeque<Handover>,
    /// The receive of the next header, while anything is due.
    header: Option<Pending<Header>>,
    /// The receives posted so far for the first list that is due.
    bodies: Vec<Pending<Body>>,
}

impl<'a> Links<'a> {
    pub(crate) fn open(group: &'a Group, schedule: &'a Schedule, buffers: &'a BufferPool) -> Self {
        let (rank, stages) = (group.rank(), schedule.stages());
        let taken = schedule.actions(rank).iter().filter_map(|action| action.takes(stages));
        let mut inboxes = BTreeMap::new();
        for peer in taken.map(|it| schedule.rank_of(it.source())).filter(|&peer| peer != rank) {
            inboxes.entry(peer).or_insert_with(|| {
                let given = schedule.actions(peer).iter().filter_map(|action| action.gives(stages));
                Inbox {
                    due: given.filter(|it| schedule.rank_of(it.stage) == rank).collect(),
                    header: Some(group.start_recv(Header::zeroed(), peer, TAG)),
                    bodies: Vec::new(),
                }
            });
        }
        let (arrivals, sent_headers, sent_bodies) = Default::default();
        Self { group, schedule, buffers, inboxes, arrivals, sent_headers, sent_bodies }
    }

    /// Starts `tensors` on their way, and does not wait.
    pub(crate) fn give(&mut self, handover: Handover, tensors: Vec<Tensor>) -> Result<()> {
        let peer = self.schedule.rank_of(handover.stage);
        if peer == self.group.rank() {
            self.arrivals.insert(handover, Arrival::Local(tensors));
            return Ok(());
        }
        let (message, count) = (handover.index(self.schedule.stages()), tensors.len());
        if count == 0 {
            let header = Header::new(message, 0, None)?;
            self.sent_headers.push(self.group.start_send(header, peer, TAG));
        }
        for tensor in tensors {
            let header = Header::new(message, count, Some(&tensor))?;
            let body = Body::of(tensor, self.buffers)?;
            self.sent_headers.push(self.group.start_send(header, peer, TAG));
            self.sent_bodies.push(self.group.start_send(body, peer, TAG));
        }
        Ok(())
    }

    /// Waits for a list.
    pub(crate) fn take(&mut self, handover: Handover) -> Result<Vec<Tensor>> {
        let peer = self.schedule.rank_of(handover.source());
        loop {
            match self.arrivals.remove(&handover) {
                Some(Arrival::Local(tensors)) => return Ok(tensors),
                Some(Arrival::Remote(bodies)) => {
                    let arrive = |body: Pending<Body>| body.wait()?.into_tensor(self.buffers);
                    return bodies.into_iter().map(arrive).collect();
                }
                None => self.receive_header(peer)?,
            }
        }
    }

    /// Frees the tensors that have left, and posts receives for those that have been announced, so
    /// that they travel during the next action.
    pub(crate) fn poll(&mut self) -> Result<()> {
        reap(&mut self.sent_headers)?;
        reap(&mut self.sent_bodies)?;
        let announced = |(&peer, inbox): (&usize, &mut Inbox)| {
            inbox.header.as_mut().is_some_and(Pending::is_done).then_some(peer)
        };
        while let Some(peer) = self.inboxes.iter_mut().find_map(announced) {
            self.receive_header(peer)?;
        }
        Ok(())
    }

    /// Waits for the sends.
    pub(crate) fn close(self) -> Result<()> {
        self.sent_headers.into_iter().try_for_each(|send| send.wait().map(drop))?;
        Ok(self.sent_bodies.into_iter().try_for_each(|send| send.wait().map(drop))?)
    }

    /// Waits for the next header from `peer`, and posts the receives that follow it.
    fn receive_header(&mut self, peer: usize) -> Result<()> {
        let nothing_due = || Error::invalid("pipeline", format!("rank {peer} has nothing to send"));
        let inbox = self.inboxes.get_mut(&peer).ok_or_else(nothing_due)?;
        let (&handover, header) =
            inbox.due.front().zip(inbox.header.take()).ok_or_else(nothing_due)?;
        let header = header.wait()?;
        let count = header.tensors(handover.index(self.schedule.stages()))?;
        if count > 0 {
            let body = Body::after(&header, self.buffers)?;
            inbox.bodies.push(self.group.start_recv(body, peer, TAG));
        }
        if inbox.bodies.len() >= count {
            self.arrivals.insert(handover, Arrival::Remote(std::mem::take(&mut inbox.bodies)));
            inbox.due.pop_front();
        }
        if !inbox.due.is_empty() {
            inbox.header = Some(self.group.start_recv(Header::zeroed(), peer, TAG));
        }
        Ok(())
    }
}

fn reap<B>(sends: &mut Vec<Pending<B>>) -> Result<()> {
    Ok(sends.extract_if(.., Pending::is_done).try_for_each(|send| send.wait().map(drop))?)
}
