use std::time::{Duration, Instant};

use dist_core::Profiler;

/// What one rank's training steps have cost. Set-up, evaluation and checkpoints are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of steps that this process has taken, without those before a resume.
    pub steps: u64,
    /// The number of collectives and point-to-point messages in this rank's steps.
    pub calls: u64,
    /// The bytes that this rank's steps sent to other ranks.
    pub bytes_sent: u64,
    /// The bytes that this rank's steps received from other ranks.
    pub bytes_received: u64,
    /// Bytes that came to the host from a device such as a GPU, besides each micro-batch's loss
    /// and what the first step's gradient check reads.
    pub bytes_from_device: u64,
    /// The total wall-clock time of this rank's steps.
    pub step_time: Duration,
    /// The part of `step_time` that was spent computing the model, its gradients and its update.
    pub compute_time: Duration,
    /// The time spent in communication. It includes waiting for other ranks, and communication that
    /// overlapped with compute.
    pub communication_time: Duration,
    /// The most bytes of activations that were kept for backward passes at one time.
    pub peak_activation_bytes: usize,
}

impl Stats {
    /// Returns `compute_time` ÷ `step_time`, which is 1 if communication held nothing up, and 0
    /// before the first step.
    pub fn efficiency(&self) -> f64 {
        per_second(self.compute_time.as_secs_f64(), self.step_time)
    }

    /// Returns the bytes sent per second of `communication_time`, or 0 if there has been none.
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
