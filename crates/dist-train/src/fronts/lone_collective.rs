//! A collective call in the user's closure, in a round that some rank does not run. That rank is
//! already waiting for the end of the step, so the call can never be answered.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use dist_comm::Group;
use dist_core::{Error, Result};

use crate::assignment::Assignment;
use crate::mesh::Mesh;

const POLL: Duration = Duration::from_millis(200);

const REASON: &str = "the step's closure made a collective call, which cannot match, since the \
    ranks have unequal numbers of micro-batches. For a loss that needs the whole batch, use \
    `DataParallel::gather_rows`, or dist-candle's `step_on_whole_batch`";

/// Watches the user's group during the micro-batches of one call.
pub(super) struct Watch {
    group: Group,
    /// How many more micro-batches every rank has.
    matched: usize,
}

impl Watch {
    pub(super) fn new(mesh: &Mesh, samples: usize) -> Self {
        let matched = Assignment::new(mesh, samples).fewest_rounds(mesh.config.servers > 0);
        Self { group: mesh.given.clone(), matched }
    }

    /// The calls that this rank has begun on the group.
    pub(super) fn calls(&self) -> u64 {
        self.group.stats().calls
    }

    /// Runs the closure of this rank's next micro-batch, and ends the job if it waits in vain.
    pub(super) fn run<R>(&mut self, closure: impl FnOnce() -> Result<R>) -> Result<R> {
        if let Some(left) = self.matched.checked_sub(1) {
            self.matched = left;
            return closure();
        }
        let group = &self.group;
        let before = group.stats();
        let (running, ended) = channel::<()>();
        std::thread::scope(|scope| {
            let watch = move || {
                let mut last = before;
                while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    // A call counts when it begins, and its time when it ends.
                    let now = group.stats();
                    if last.calls > before.calls && now.time == before.time {
                        return group.abort(REASON);
                    }
                    last = now;
                }
            };
            let watcher = std::thread::Builder::new().spawn_scoped(scope, watch);
            let result = watcher.map_err(Error::external).and_then(|_| closure());
            drop(running);
            result
        })
    }
}
