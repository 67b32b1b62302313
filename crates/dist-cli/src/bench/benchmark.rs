//! Times one collective at one size, and verifies its results.
//!
//! The data is `f32`, reductions are sums, and the root is rank 0. Sizes and bandwidths follow
//! NCCL's tests. The size is that of the larger buffer, and *algorithm bandwidth* is the size over
//! the time. *Bus bandwidth* is that times the share of it that the busiest rank must send or
//! receive, so that it can be held against a link's speed for any number of ranks W:
//!
//! | operation | factor |
//! |---|---|
//! | all-reduce, ordered sum | 2(W − 1) ÷ W |
//! | all-gather, reduce-scatter, gather, scatter, all-to-all | (W − 1) ÷ W |
//! | broadcast, reduce, send-receive | 1 |

use std::time::{Duration, Instant};

use dist_comm::{Error, Group, ReduceOp, Result};

use super::operation::Operation;
use super::workload::Workload;

/// About how long the timed calls take, unless their number is given.
const TARGET: Duration = Duration::from_millis(250);
const MIN_ITERATIONS: usize = 5;
const MAX_CHOSEN_ITERATIONS: usize = 20_000;
const MAX_ITERATIONS: usize = 10_000_000;

/// One operation at one size.
#[derive(Clone, Debug)]
pub(super) struct Benchmark {
    /// What to time.
    pub(super) operation: Operation,
    /// The size, which is rounded up to whole elements and equal shares.
    pub(super) bytes: usize,
    /// How many calls to time. By default, as many as take about a quarter of a second.
    pub(super) iterations: Option<usize>,
    /// Whether the data lies in buffers from [`Group::alloc`]. By default it does not.
    pub(super) group_buffers: bool,
}

/// What a [`Benchmark`] found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Measurement {
    /// The size after rounding.
    pub(super) bytes: usize,
    /// How many calls were timed.
    pub(super) iterations: usize,
    /// The median time of a call, on the rank where that is longest.
    pub(super) median: Duration,
    /// In bytes per second.
    pub(super) algorithm_bandwidth: f64,
    /// In bytes per second.
    pub(super) bus_bandwidth: f64,
}

impl Benchmark {
    /// `operation` on `bytes`, with the defaults.
    pub(super) fn new(operation: Operation, bytes: usize) -> Self {
        Self { operation, bytes, iterations: None, group_buffers: false }
    }

    /// Collective: times calls made back to back. One call before them and one after them have
    /// every element checked, on every rank; a wrong one is an error that ends the job.
    pub(super) fn run(&self, group: &Group) -> Result<Measurement> {
        self.measure(group).inspect_err(|error| group.abort(error))
    }

    fn measure(&self, group: &Group) -> Result<Measurement> {
        if self.iterations.is_some_and(|count| !(1..=MAX_ITERATIONS).contains(&count)) {
            let reason = format_args!("the iterations must be 1 to {MAX_ITERATIONS}");
            return Err(Error::invalid(self.operation, reason));
        }
        let mut workload = Workload::new(group, self)?;
        workload.verify(0)?;
        let iterations = match self.iterations {
            Some(iterations) => iterations,
            None => {
                let estimate = median_time(group, &mut workload, 3)?;
                let fitting = TARGET.div_duration_f64(estimate) as usize;
                fitting.clamp(MIN_ITERATIONS, MAX_CHOSEN_ITERATIONS)
            }
        };
        let median = median_time(group, &mut workload, iterations)?;
        workload.verify(1)?;
        // No rank may report a figure that another's check refutes.
        group.barrier()?;

        let bytes = workload.bytes();
        let algorithm_bandwidth = bytes as f64 / median.as_secs_f64();
        let bus_bandwidth = algorithm_bandwidth * self.operation.bus_factor(group.size());
        Ok(Measurement { bytes, iterations, median, algorithm_bandwidth, bus_bandwidth })
    }
}

fn median_time(group: &Group, workload: &mut Workload<'_>, iterations: usize) -> Result<Duration> {
    let mut times = Vec::with_capacity(iterations);
    group.barrier()?;
    let mut last = Instant::now();
    for _ in 0..iterations {
        workload.call()?;
        let now = Instant::now();
        times.push((now - last).as_nanos() as u64);
        last = now;
    }
    let mut nanos = [*times.select_nth_unstable(iterations / 2).1];
    group.all_reduce(&mut nanos, ReduceOp::Max)?;
    Ok(Duration::from_nanos(nanos[0].max(1)))
}
