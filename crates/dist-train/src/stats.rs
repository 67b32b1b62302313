use std::time::{Duration, Instant};

use dist_core::Profiler;

/// What one rank's training steps have cost. Set-up, evaluation and checkpoints are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Steps taken by this process.
    pub steps: u64,
    /// Collectives and messages.
    pub calls: u64,
    /// Bytes that went to other ranks.
    pub bytes_sent: u64,
    /// Bytes that came from other ranks.
    pub bytes_received: u64,
    /// Bytes that came to the host from a device such as a GPU, besides each micro-batch's loss
    /// and what the first step's gradient check reads.
    pub bytes_from_device: u64,
    /// Time in steps.
    pub step_time: Duration,
    /// The part of that spent on the model, its gradients and its update.
    pub compute_time: Duration,
    /// Time in communication, what overlapped compute and waiting for other ranks included.
    pub communication_time: Duration,
    /// The most bytes of activations that were kept for backward passes at one time.
    pub peak_activation_bytes: usize,
}

impl Stats {
    /// The share of the steps' time that was compute: 1 if communication held nothing up.
    pub fn efficiency(&self) -> f64 {
        per_second(self.compute_time.as_secs_f64(), self.step_time)
    }

    /// Bytes sent per second of communication.
    pub fn bandwidth(&self) -> f64 {
        per_second(self.bytes_sent as f64, self.communication_time)
    }

    /// Adds a step, given the counts of the mesh's groups around it. The last is the tensor group.
    pub(crate) fn add_step(
        &mut self,
        time: Duration,
        before: [dist_comm::Stats; 5],
        after: [dist_comm::Stats; 5],
    ) {
        for (before, after) in before.iter().zip(&after) {
            self.calls += after.calls - before.calls;
            self.bytes_sent += after.bytes_sent - before.bytes_sent;
            self.bytes_received += after.bytes_received - before.bytes_received;
            self.communication_time += after.time - before.time;
        }
        // Split layers talk in the middle of their passes, which were timed as compute.
        self.compute_time = self.compute_time.saturating_sub(after[4].time - before[4].time);
        self.step_time += time;
        self.steps += 1;
    }
}

fn per_second(amount: f64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { amount / time.as_secs_f64() }
}

/// Times the parts of a step, for the profiler and for [`Stats`].
#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub(crate) profiler: Profiler,
    pub(crate) stats: Stats,
}

impl Meter {
    pub(crate) fn compute<R>(&mut self, name: &'static str, work: impl FnOnce() -> R) -> R {
        let _scope = self.profiler.scope(name);
        let start = Instant::now();
        let result = work();
        self.stats.compute_time += start.elapsed();
        result
    }

    pub(crate) fn wait<R>(&self, name: &'static str, work: impl FnOnce() -> R) -> R {
        let _scope = self.profiler.scope(name);
        work()
    }
}
