//! Collectives that run beside the passes.

use dist_comm::{Group, Pending};
use dist_core::Result;

use crate::device::Device;

/// Work on a group's background thread, which owns its buffers `B` until it is done.
pub(crate) struct Background<B>(Pending<(B, Result<()>)>);

impl<B: Send + 'static> Background<B> {
    /// An error from `work` ends the job, since other ranks would wait for its collectives.
    pub(crate) fn start<D: Device>(
        device: &D,
        group: &Group,
        buffers: B,
        work: impl FnOnce(&D, &Group, &mut B) -> Result<()> + Send + 'static,
    ) -> Self {
        let device = device.clone();
        let handed_over = device.fence();
        Self(group.start((buffers, Ok(())), move |group, (buffers, outcome)| {
            let done = handed_over.and_then(|()| work(&device, group, buffers));
            *outcome = done.and_then(|()| device.fence()).inspect_err(|error| group.abort(error));
            Ok(())
        }))
    }

    pub(crate) fn is_done(&mut self) -> bool {
        self.0.is_done()
    }

    pub(crate) fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.wait_for_buffers()?;
        outcome.map(|()| buffers)
    }

    /// [`Background::wait`] that gives the buffers back even if the work failed.
    pub(crate) fn wait_for_buffers(self) -> Result<(B, Result<()>)> {
        Ok(self.0.wait()?)
    }
}
