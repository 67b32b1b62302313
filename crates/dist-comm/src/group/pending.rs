use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crossbeam_channel::{Receiver, bounded};

use super::Group;
use crate::backend::{Payload, Request};
use crate::{Error, Result};

/// A call that is under way, like PyTorch's `Work`. It owns its buffers `B` until [`Pending::wait`]
/// gives them back. Dropping it does not stop the call, whose failure would still end the job.
#[must_use = "`wait` gives back the buffers, or the error"]
pub struct Pending<B>(State<B>);

enum State<B> {
    Failed(Error),
    Queued(Receiver<std::thread::Result<Result<B>>>),
    Message { request: Box<dyn Request>, unwrap: fn(Box<dyn Any>) -> Option<B>, group: Group },
}

impl<B> Pending<B> {
    pub(super) fn message(
        request: Result<Box<dyn Request>>,
        unwrap: fn(Box<dyn Any>) -> Option<B>,
        group: &Group,
    ) -> Self {
        Self(match request {
            Ok(request) => State::Message { request, unwrap, group: group.clone() },
            Err(error) => State::Failed(error),
        })
    }

    /// Whether [`Pending::wait`] would return at once.
    pub fn is_done(&mut self) -> bool {
        match &mut self.0 {
            State::Failed(_) => true,
            State::Queued(outcome) => !outcome.is_empty(),
            State::Message { request, .. } => request.is_done(),
        }
    }

    /// Waits until the call is done, and gives back its buffers.
    ///
    /// # Panics
    /// If the closure given to [`Group::start`] did.
    pub fn wait(self) -> Result<B> {
        match self.0 {
            State::Failed(error) => Err(error),
            State::Queued(outcome) => {
                let outcome = outcome.recv().map_err(|error| Error::system("waiting", error))?;
                outcome.unwrap_or_else(|panic| resume_unwind(panic))
            }
            State::Message { request, unwrap, group } => {
                let payload: Box<dyn Payload> = group.timed(|_| request.wait())?;
                let other = || Error::system("waiting", "the back end returned another buffer");
                unwrap(payload).ok_or_else(other)
            }
        }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Non-blocking collectives. They run in the order of their calls on a background thread, and a
/// blocking collective runs after those started before it.
impl Group {
    /// Runs `work`, which may make any collective calls, on `buffers` on the group's background
    /// thread, and returns at once. It takes the place of PyTorch's `async_op=True`. Such work runs
    /// in the order in which it was started, and before any later blocking collective.
    ///
    /// ```
    /// # use dist_comm::{Options, Result, run_ranks};
    /// run_ranks(2, &Options::default(), |group| -> Result<()> {
    ///     let buffers = ([group.rank() as u32], vec![0; 2]);
    ///     let pending = group.start(buffers, |group, (mine, all)| group.all_gather(mine, all));
    ///     // Compute here.
    ///     assert_eq!(pending.wait()?.1, [0, 1]);
    ///     Ok(())
    /// })?;
    /// # Result::<()>::Ok(())
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        mut buffers: B,
        work: impl FnOnce(&Group, &mut B) -> Result<()> + Send + 'static,
    ) -> Pending<B> {
        let (report, outcome) = bounded(1);
        let job = move |group: &Group, finished: &dyn Fn()| {
            let result = catch_unwind(AssertUnwindSafe(|| work(group, &mut buffers)));
            if result.is_err() {
                group.abort("it panicked in a non-blocking call");
            }
            let result = result.map(|result| result.map_err(|error| group.failed(error)));
            finished();
            _ = report.send(result.map(|result| result.map(|()| buffers)));
        };
        match &self.queue {
            None => job(self, &|| ()),
            Some(queue) => {
                if let Err(error) = queue.push(Box::new(job)) {
                    return Pending(State::Failed(self.failed(error)));
                }
            }
        }
        Pending(State::Queued(outcome))
    }
}
