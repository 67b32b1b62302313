//! The threads on which requests run. They are the crate's own, so its callers need no runtime, and
//! one of theirs is never used.

use std::io;
use std::sync::LazyLock;

use crossbeam_channel::Receiver;
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

/// Besides waiting, they hash and encrypt what is sent.
const THREADS: usize = 4;

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(THREADS).thread_name("distkit-ckpt-store").enable_all().build()
});

/// Work that is under way. Dropping it cancels the work.
pub(super) struct Task<T> {
    result: Receiver<io::Result<T>>,
    handle: AbortHandle,
}

impl<T: Send + 'static> Task<T> {
    pub(super) fn start(
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<Self> {
        let no_threads = |error| io::Error::other(format!("no threads for the store: {error}"));
        let runtime = RUNTIME.as_ref().map_err(no_threads)?;
        let (sender, result) = crossbeam_channel::bounded(1);
        let handle = runtime.spawn(async move { sender.send(work.await).ok() }).abort_handle();
        Ok(Self { result, handle })
    }

    /// Not tokio's `block_on`, which panics on a thread that belongs to the caller's own runtime.
    pub(super) fn wait(self) -> io::Result<T> {
        self.result.recv().map_err(|_| io::Error::other("the store's client panicked"))?
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.handle.abort();
    }
}
