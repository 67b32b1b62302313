//! What all of a rank's communicators share: the device, one order for their kernels, and the
//! watchdog that aborts them when the job fails.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};
use parking_lot::Mutex;

use super::api::{Api, Handle, unavailable};
use super::messages::Message;
use super::settings;
use crate::collective::signature::Signature;
use crate::job::Job;
use crate::net::{self, TICK};
use crate::service::Stop;
use crate::{Error, Result};

/// An aborted kernel may hand its peers garbage, so the news of the failure gets a head start.
const ABORT_DELAY: Duration = Duration::from_millis(100);
/// A rank whose stream is late knows that it is the cause, so the others time out after it.
const LAGGARD_GRACE: Duration = Duration::from_secs(1);
/// How long a rank waits for NCCL to flush a communicator, and again to free it.
pub(super) const CLOSING_LIMIT: Duration = Duration::from_secs(5);
/// A wait polls without a pause for this long, and then sleeps between polls.
const EAGER: Duration = Duration::from_millis(5);
const PAUSE: Duration = Duration::from_micros(100);

/// What errors call a launch.
#[derive(Clone, Copy)]
pub(super) enum Call {
    Collective(Signature),
    Message(Message),
}

impl Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(signature) => signature.fmt(f),
            Self::Message(message) => message.fmt(f),
        }
    }
}

/// A call that is on a stream, between two events.
pub(super) struct Launch {
    pub(super) call: Call,
    /// The other ranks in it, as the job numbers them.
    pub(super) peers: Arc<[usize]>,
    pub(super) handle: Handle,
    pub(super) reached: CudaEvent,
    pub(super) done: CudaEvent,
}

/// Disconnects once NCCL has freed some communicators.
type Freeing = Receiver<()>;

pub(super) struct Gpu {
    pub(super) job: Arc<Job>,
    pub(super) api: Api,
    pub(super) stream: Arc<CudaStream>,
    /// Every call on a communicator is made under this lock, so none overlaps its abort.
    alive: Mutex<Vec<Handle>>,
    /// Held for the length of an abort, so that a second one returns only after the first. It
    /// keeps what tells when an abort that outlasted its wait has ended.
    aborting: Mutex<Option<Freeing>>,
    /// Oldest first. Each waits for the one before it.
    pub(super) launches: Mutex<VecDeque<Arc<Launch>>>,
}

pub(super) fn cuda_error(error: DriverError) -> Error {
    Error::system("CUDA", describe(error))
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map(|text| text.to_string_lossy().into_owned());
    text.unwrap_or_else(|_| format!("{:?}", error.0))
}

impl Gpu {
    pub(super) fn open(job: Arc<Job>) -> Result<Self> {
        settings::check()?;
        let api = Api::load()?;
        let no_gpu = |reason| unavailable(format_args!("it found no GPU: {reason}"));
        let count = CudaContext::device_count().map_err(|error| no_gpu(describe(error)))?;
        // A launcher may show each rank only its own.
        let ordinal = job.topology.local_rank().checked_rem(count as usize);
        let ordinal = ordinal.ok_or_else(|| no_gpu("the driver lists none".into()))?;
        let stream =
            CudaContext::new(ordinal).and_then(|it| it.new_stream()).map_err(cuda_error)?;
        let (alive, aborting, launches) = Default::default();
        Ok(Self { job, api, stream, alive, aborting, launches })
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// Keeps the communicator that `start` makes, to abort it if the job fails.
    pub(super) fn adopt(&self, start: impl FnOnce(&Api) -> Result<Handle>) -> Result<Handle> {
        let mut alive = self.alive.lock();
        self.job.health.check()?;
        self.context().bind_to_thread().map_err(cuda_error)?;
        start(&self.api).inspect(|&handle| alive.push(handle))
    }

    /// Calls `work` while `handle` is alive and no other thread uses it.
    pub(super) fn with<R>(
        &self,
        handle: Handle,
        work: impl FnOnce(&Api) -> Result<R>,
    ) -> Result<R> {
        let alive = self.alive.lock();
        self.job.health.check()?;
        if alive.contains(&handle) { work(&self.api) } else { Err(unavailable("it has closed")) }
    }

    pub(super) fn is_done(&self, handle: Handle) -> Result<bool> {
        // SAFETY: `with` is what the call asks for.
        self.with(handle, |api| unsafe { api.is_done(handle) })
    }

    /// Whether `is_done` came true within `limit`, with the job still sound after it.
    pub(super) fn poll(
        &self,
        limit: Duration,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let start = Instant::now();
        loop {
            let done = is_done()?;
            self.job.health.check()?;
            match start.elapsed() {
                waited if done || waited >= limit => return Ok(done),
                waited if waited < EAGER => thread::yield_now(),
                _ => thread::sleep(PAUSE),
            }
        }
    }

    pub(super) fn last_launch(&self) -> Option<Arc<Launch>> {
        self.launches.lock().back().cloned()
    }

    /// Waits for every launch so far.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.await_launches(self.last_launch())
    }

    /// Waits for the launches up to `last`. The watchdog keeps their deadlines.
    pub(super) fn await_launches(&self, last: Option<Arc<Launch>>) -> Result<()> {
        let is_done = || last.as_ref().map_or(Ok(true), |last| self.has_passed(&last.done));
        self.poll(Duration::MAX, is_done).map(drop)
    }

    pub(super) fn has_passed(&self, event: &CudaEvent) -> Result<bool> {
        self.context().bind_to_thread().and_then(|()| event.try_is_complete()).map_err(cuda_error)
    }

    /// Fails the job. NCCL's own complaint is often only the effect of a peer's death.
    pub(super) fn fail(&self, error: Error) -> Error {
        if !matches!(error, Error::System { .. }) {
            return self.job.health.fail(error);
        }
        self.job.health.await_verdict().err().unwrap_or_else(|| {
            self.job.fail_locally(error.clone());
            error
        })
    }

    /// The watchdog's thread.
    pub(super) fn watch(&self, stop: &Stop) {
        let mut since = None;
        while !stop.is_requested() {
            if let Err(error) = self.job.health.check().and_then(|()| self.inspect(&mut since)) {
                self.fail(error);
                return self.abort();
            }
            net::poll(&mut [stop.watched()], TICK);
        }
    }

    /// Forgets finished launches. `since` is when the oldest of the rest became the oldest.
    fn inspect(&self, since: &mut Option<Instant>) -> Result<()> {
        let oldest = loop {
            let Some(oldest) = self.launches.lock().front().cloned() else { return Ok(()) };
            if !self.has_passed(&oldest.done)? {
                break oldest;
            }
            self.launches.lock().pop_front();
            *since = None;
        };
        // A communicator closes as soon as its last launch is done, which may be just now.
        if let Err(error) = self.is_done(oldest.handle) {
            return if self.has_passed(&oldest.done)? { Ok(()) } else { Err(error) };
        }
        let (waited, limit) =
            (since.get_or_insert_with(Instant::now).elapsed(), self.job.options.timeout);
        let (place, ranks) = match self.has_passed(&oldest.reached)? {
            false if waited >= limit => ("behind other work on its stream", vec![self.job.rank()]),
            true if waited >= limit + LAGGARD_GRACE => ("inside NCCL", oldest.peers.to_vec()),
            _ => return Ok(()),
        };
        Err(Error::Timeout { operation: format!("{}, {place},", oldest.call), ranks, limit })
    }

    /// Aborts every communicator of a job that has failed. It may go on after this returns.
    pub(super) fn abort(&self) {
        let mut aborting = self.aborting.lock();
        let handles = std::mem::take(&mut *self.alive.lock());
        if !handles.is_empty() {
            thread::sleep(ABORT_DELAY);
            *aborting = Some(self.free(handles, false));
        }
    }

    /// After [`Gpu::abort`]: whether it has ended, or does so within `limit`.
    pub(super) fn await_abort(&self, limit: Duration) -> bool {
        let freeing = self.aborting.lock().clone();
        freeing.is_none_or(|it| it.recv_timeout(limit) == Err(RecvTimeoutError::Disconnected))
    }

    /// Frees a communicator unless it has been aborted.
    pub(super) fn close(&self, handle: Handle, is_finalized: bool) {
        let handles = self.alive.lock().extract_if(.., |alive| *alive == handle).collect();
        self.free(handles, is_finalized);
    }

    /// Each on a thread of its own: freeing one waits for the whole GPU, and so for the kernels
    /// that only the abort of another ends, and for a caller's kernel that may never end.
    fn free(&self, handles: Vec<Handle>, is_finalized: bool) -> Freeing {
        let (working, freeing) = crossbeam_channel::bounded::<()>(0);
        for handle in handles {
            let api = self.api.clone();
            // NCCL may yet launch on it.
            let stream = self.stream.clone();
            let still_working = working.clone();
            let started = thread::Builder::new().name("dist-nccl-close".into()).spawn(move || {
                _ = stream.context().bind_to_thread();
                // SAFETY: the handle has left `alive`, so nothing else will use it.
                unsafe { api.free(handle, is_finalized) };
                drop((stream, still_working));
            });
            if started.is_err() {
                // It is never freed, and nobody may think that it was.
                std::mem::forget(working.clone());
            }
        }
        drop(working);
        _ = freeing.recv_timeout(CLOSING_LIMIT);
        freeing
    }
}
