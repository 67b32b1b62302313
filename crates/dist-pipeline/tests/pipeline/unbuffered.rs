//! A back end with no buffering: a send is done only once its receive has been posted.

use std::sync::Arc;

use dist_comm::backend::{Collective, Envelope, Payload, Request, Topology};
use dist_comm::{Error, Group, ProcessGroup, Result};
use dist_core::DType;

const POSTED_TAG: u32 = 1;

struct Unbuffered(Arc<dyn ProcessGroup>);

pub(crate) fn unbuffered(group: &Group) -> Group {
    Group::new(Unbuffered(group.process_group()))
}

fn posted(peer: usize) -> Envelope {
    Envelope::new(peer, POSTED_TAG, DType::U8)
}

impl ProcessGroup for Unbuffered {
    fn topology(&self) -> &Topology {
        self.0.topology()
    }

    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        let notice = self.0.start_recv(posted(to.peer), Box::new([0u8]))?;
        Ok(Box::new(WithNotice { notice, message: self.0.start_send(to, data)? }))
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        let notice = self.0.start_send(posted(from.peer), Box::new([0u8]))?;
        Ok(Box::new(WithNotice { notice, message: self.0.start_recv(from, data)? }))
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        Ok(Box::new(Self(self.0.split(members)?.into())))
    }

    fn fail(&self, error: Error) {
        self.0.fail(error);
    }

    fn collective(&self, call: Collective<'_>) -> Result<()> {
        self.0.collective(call)
    }
}

struct WithNotice {
    notice: Box<dyn Request>,
    message: Box<dyn Request>,
}

impl Request for WithNotice {
    fn is_done(&mut self) -> bool {
        self.notice.is_done() && self.message.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Box<dyn Payload>> {
        self.notice.wait()?;
        self.message.wait()
    }
}
