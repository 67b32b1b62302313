//! Background threads that end with their owner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use rustix::event::PollFd;

use crate::os::Bell;
use crate::{Error, Result};

/// A thread that is told to stop, and joined, when this is dropped.
pub(crate) struct Service {
    stop: Arc<Stop>,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct Stop {
    requested: AtomicBool,
    bell: Bell,
}

impl Service {
    pub(crate) fn start(name: &str, serve: impl FnOnce(&Stop) + Send + 'static) -> Result<Self> {
        let operation = format!("starting the thread {name}");
        let bell = Bell::new().map_err(|error| Error::system(&operation, error))?;
        let stop = Arc::new(Stop { requested: false.into(), bell });
        let theirs = stop.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || serve(&theirs));
        let thread = thread.map_err(|error| Error::no_thread(&operation, error))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop.requested.store(true, Relaxed);
        self.stop.bell.ring();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

impl Stop {
    pub(crate) fn is_requested(&self) -> bool {
        self.requested.load(Relaxed)
    }

    /// Ready once the thread should stop.
    pub(crate) fn watched(&self) -> PollFd<'_> {
        self.bell.watched()
    }
}
