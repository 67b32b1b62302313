//! Two handles on one back end, which no `Group` keeps from calling it at once.

use std::sync::Arc;

use dist_comm::backend::{Collective, Envelope, Payload, ProcessGroup, Request, Topology};
use dist_comm::{Error, Group, ReduceOp, Result};

use crate::conformance::{assert_same, sums, values};

struct Wrapper(Arc<dyn ProcessGroup>);

impl ProcessGroup for Wrapper {
    fn topology(&self) -> &Topology {
        self.0.topology()
    }

    fn start_send(&self, to: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.0.start_send(to, data)
    }

    fn start_recv(&self, from: Envelope, data: Box<dyn Payload>) -> Result<Box<dyn Request>> {
        self.0.start_recv(from, data)
    }

    fn split(&self, members: &[usize]) -> Result<Box<dyn ProcessGroup>> {
        self.0.split(members)
    }

    fn fail(&self, error: Error) {
        self.0.fail(error);
    }

    fn collective(&self, call: Collective<'_>) -> Result<()> {
        self.0.collective(call)
    }
}

/// Both threads make the same calls, so any order of whole calls gives the right sums.
pub(super) fn takes_one_call_at_a_time(group: &Group) -> Result<()> {
    const LEN: usize = 100_000;
    let expected = sums(0..group.size(), LEN);
    let repeat = || {
        let handle = Group::new(Wrapper(group.process_group()));
        for _ in 0..20 {
            let mut data = values(group.rank(), LEN);
            handle.all_reduce(&mut data, ReduceOp::Sum)?;
            assert_same("a sum beside another thread's", &data, &expected);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(repeat);
        repeat().and(other.join().unwrap())
    })
}
