use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rayon::iter::{IntoParallelIterator, ParallelIterator};

use crate::{Error, Result};

const MAX_THREADS: usize = 1024;

/// The counters of a [`ThreadPool`], as [`ThreadPool::stats`] returns them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThreadPoolStats {
    /// The number of finished calls of the pool's `run`, `for_each` and `try_for_each`.
    pub calls: u64,
    /// The number of tasks given to the pool: one per `run`, and one per item of a `for_each` or
    /// `try_for_each`.
    pub tasks: u64,
    /// The time from the start of each call on the pool to its end, summed. A nested call counts
    /// again.
    pub busy: Duration,
}

#[derive(Debug)]
struct Shared {
    pool: rayon::ThreadPool,
    calls: AtomicU64,
    tasks: AtomicU64,
    busy_nanos: AtomicU64,
}

/// A rayon pool of a chosen size. Clones share the threads.
#[derive(Clone, Debug)]
pub struct ThreadPool(Arc<Shared>);

impl ThreadPool {
    /// Starts a pool of `threads` threads. It fails unless that is from 1 to 1,024.
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::mismatch("threads", format_args!("1 to {MAX_THREADS}"), threads));
        }
        // Kernels cannot fail, and whatever runs them makes a pool first.
        crate::simd::check_choice()?;
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("distkit-compute-{index}"))
            .build()
            .map_err(|error| Error::invalid(format_args!("starting {threads} threads"), error))?;
        let zero = AtomicU64::default;
        Ok(Self(Arc::new(Shared { pool, calls: zero(), tasks: zero(), busy_nanos: zero() })))
    }

    /// Returns the number of threads in the pool.
    pub fn threads(&self) -> usize {
        self.0.pool.current_num_threads()
    }

    /// Runs `job` on one of the threads, so that the rayon calls inside it use this pool.
    pub fn run<R: Send>(&self, job: impl FnOnce() -> R + Send) -> R {
        let start = Instant::now();
        let result = self.0.pool.install(job);
        self.record(start, 1);
        result
    }

    /// Calls `task` on every item in parallel, in no fixed order. A pool of one thread runs them on
    /// the caller's thread. Cut the work by shape, never by [`ThreadPool::threads`], so that the
    /// result has the same bits on any number of threads.
    pub fn for_each<I: Send>(&self, items: impl IntoIterator<Item = I>, task: impl Fn(I) + Sync) {
        _ = self.try_for_each(items, |item| {
            task(item);
            Ok(())
        });
    }

    /// Calls `task` on the items in parallel, as [`ThreadPool::for_each`] does. If a task fails, it
    /// returns an error of one, and the other items may not all be run.
    pub fn try_for_each<I: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        task: impl Fn(I) -> Result<()> + Sync,
    ) -> Result<()> {
        let (start, mut tasks) = (Instant::now(), 0);
        let mut items = items.into_iter().inspect(|_| tasks += 1);
        let result = if self.threads() == 1 || items.size_hint().1.is_some_and(|most| most <= 1) {
            items.try_for_each(task)
        } else {
            let items: Vec<I> = items.collect();
            self.0.pool.install(|| items.into_par_iter().try_for_each(&task))
        };
        self.record(start, tasks);
        result
    }

    /// Returns the pool's counts of calls, tasks and time so far.
    pub fn stats(&self) -> ThreadPoolStats {
        ThreadPoolStats {
            calls: self.0.calls.load(Relaxed),
            tasks: self.0.tasks.load(Relaxed),
            busy: Duration::from_nanos(self.0.busy_nanos.load(Relaxed)),
        }
    }

    fn record(&self, start: Instant, tasks: usize) {
        self.0.calls.fetch_add(1, Relaxed);
        self.0.tasks.fetch_add(tasks as u64, Relaxed);
        self.0.busy_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    }
}
