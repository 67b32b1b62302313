//! The thread that runs non-blocking collectives in the order of their calls.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::Group;
use crate::{Error, Result};

/// Work that calls its second argument once it has no more use for the group, before it reports.
pub(super) type Job = Box<dyn FnOnce(&Group, &dyn Fn()) + Send>;

pub(super) struct Queue {
    direct: Group,
    unfinished: Arc<AtomicUsize>,
    /// Started by the first job.
    worker: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
}

impl Queue {
    pub(super) fn new(direct: Group) -> Self {
        Self { direct, unfinished: Arc::default(), worker: Mutex::new(None) }
    }

    pub(super) fn push(&self, job: Job) -> Result<()> {
        let mut worker = self.worker.lock();
        let (jobs, thread) = match &mut *worker {
            Some(started) => started,
            empty => empty.insert(self.spawn()?),
        };
        if thread.thread().id() == thread::current().id() {
            // Work that queues more, through a handle that it captured, is already in turn.
            drop(worker);
            job(&self.direct, &|| ());
            return Ok(());
        }
        self.unfinished.fetch_add(1, Relaxed);
        jobs.send(job).map_err(|_| Error::system("queueing a collective", "the thread has ended"))
    }

    /// Waits for the jobs queued so far. Each has a deadline of its own.
    #[inline]
    pub(super) fn drain(&self) {
        if self.unfinished.load(Acquire) > 0 {
            self.wait_for_marker();
        }
    }

    fn wait_for_marker(&self) {
        let (marker, reached) = bounded::<()>(0);
        let queued = self.push(Box::new(move |_, finished| {
            finished();
            drop(marker);
        }));
        if queued.is_ok() {
            _ = reached.recv();
        }
    }

    fn spawn(&self) -> Result<(Sender<Job>, JoinHandle<()>)> {
        let (sender, jobs) = unbounded::<Job>();
        let (group, unfinished) = (self.direct.clone(), self.unfinished.clone());
        let finished = move || _ = unfinished.fetch_sub(1, Release);
        let thread = thread::Builder::new()
            .name("dist-collective".into())
            .spawn(move || jobs.iter().for_each(|job| job(&group, &finished)))
            .map_err(|error| Error::no_thread("starting the thread for collectives", error))?;
        Ok((sender, thread))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if thread::panicking() {
            self.direct.abort("it panicked");
        }
        if let Some((jobs, thread)) = self.worker.get_mut().take() {
            drop(jobs);
            if thread.thread().id() != thread::current().id() {
                _ = thread.join();
            }
        }
    }
}
