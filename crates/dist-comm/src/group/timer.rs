//! Adds up the time that a group's calls take.
//!
//! Reading the precise clock twice is a fifth of the shortest call in shared memory. So a short
//! call that follows a brief one is mostly timed with the coarse clock, which is cheap and moves
//! only every few milliseconds. That is right on average, and to within a tick for a long wait.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use crate::os::coarse_time;

/// A call of at most this many bytes is short.
const SHORT_BYTES: usize = 4 << 10;
/// A call that takes less is brief.
const BRIEF: Duration = Duration::from_micros(2);
/// How many short calls after a brief one are timed coarsely.
const COARSE_CALLS: u32 = 31;

enum Start {
    Precise(Instant),
    Coarse(Duration),
}

#[derive(Default)]
pub(super) struct Timer {
    nanos: AtomicU64,
    coarse_calls_left: AtomicU32,
}

impl Timer {
    pub(super) fn total(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    /// Runs `call`, which moves `bytes` if that is known, and adds its time.
    #[inline(always)]
    pub(super) fn time<R>(&self, bytes: Option<usize>, call: impl FnOnce() -> R) -> R {
        let is_short = bytes.is_some_and(|bytes| bytes <= SHORT_BYTES);
        let left = if is_short { self.coarse_calls_left.load(Relaxed) } else { 0 };
        let start =
            if left == 0 { Start::Precise(Instant::now()) } else { Start::Coarse(coarse_time()) };
        let result = call();
        let (elapsed, left) = match start {
            Start::Precise(start) => (start.elapsed(), COARSE_CALLS),
            Start::Coarse(start) => (coarse_time().saturating_sub(start), left - 1),
        };
        self.coarse_calls_left.store(if elapsed < BRIEF { left } else { 0 }, Relaxed);
        // Every call moves the total, by which another thread can tell that it has ended.
        self.nanos.fetch_add((elapsed.as_nanos() as u64).max(1), Relaxed);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_among_brief_calls_is_counted() {
        let timer = Timer::default();
        timer.coarse_calls_left.store(COARSE_CALLS, Relaxed);
        timer.time(Some(4), || std::thread::sleep(Duration::from_millis(60)));
        assert!(timer.total() >= Duration::from_millis(40), "{:?}", timer.total());
        assert_eq!(timer.coarse_calls_left.load(Relaxed), 0);
    }
}
