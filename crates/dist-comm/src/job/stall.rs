use std::fmt::Display;
use std::time::Instant;

use super::Job;
use super::health::Notice;
use crate::{Error, Result};

/// Attempts between two looks at the clock.
const SPINS_PER_LOOK: u32 = 16;

/// A wait in which nothing has moved. It spins first, since waking a thread takes far longer than
/// most waits, and then sleeps until the timeout.
pub(crate) struct Stall<'a> {
    job: &'a Job,
    spins: u32,
    since: Option<Instant>,
    spun_out: bool,
    announced: bool,
}

impl<'a> Stall<'a> {
    #[inline]
    pub(crate) fn new(job: &'a Job) -> Self {
        Self { job, spins: 0, since: None, spun_out: false, announced: false }
    }

    /// Whether to try again at once.
    #[inline]
    pub(crate) fn spin(&mut self) -> bool {
        self.spins = self.spins.wrapping_add(1);
        if !self.spun_out && self.spins.is_multiple_of(SPINS_PER_LOOK) {
            self.spun_out = self.since.get_or_insert_with(Instant::now).elapsed() >= self.job.spin;
        }
        std::hint::spin_loop();
        !self.spun_out
    }

    /// Fails if the job has, or if the wait for the job's rank `peer` has lasted too long.
    pub(crate) fn check(&mut self, peer: usize, operation: &dyn Display) -> Result<()> {
        let (health, limit) = (&self.job.health, self.job.options.timeout);
        health.check()?;
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited >= limit {
            let (operation, ranks) = (operation.to_string(), vec![health.laggard(peer)]);
            return Err(health.fail(Error::Timeout { operation, ranks, limit }));
        }
        // So that whoever times out names the rank that everyone waits for, not its neighbour.
        if !self.announced && waited >= limit / 4 {
            self.announced = true;
            health.announce(Notice::Waiting { rank: self.job.rank(), on: Some(peer) });
        }
        Ok(())
    }
}

impl Drop for Stall<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.announced {
            self.job.health.announce(Notice::Waiting { rank: self.job.rank(), on: None });
        }
    }
}
