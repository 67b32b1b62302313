//! Timed, verified collectives, for checking a cluster.
//!
//! ```
//! use dist_comm::bench::{Benchmark, Operation};
//! use dist_comm::{Options, run_ranks};
//!
//! let mut benchmark = Benchmark::new(Operation::AllReduce, 4096);
//! benchmark.iterations = Some(10);
//! let measured = &run_ranks(2, &Options::default(), |group| benchmark.run(&group))?[0];
//! println!("{:?}, {:.3} GB/s", measured.median, measured.bus_bandwidth / 1e9);
//! # dist_comm::Result::<()>::Ok(())
//! ```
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

#[cfg(test)]
mod tests;
mod workload;

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use self::workload::Workload;
use crate::{Error, Group, ReduceOp, Result};

/// About how long the timed calls take, unless their number is given.
const TARGET: Duration = Duration::from_millis(250);
const MIN_ITERATIONS: usize = 5;
const MAX_CHOSEN_ITERATIONS: usize = 20_000;
const MAX_ITERATIONS: usize = 10_000_000;

/// What to time: the [`Group`] method of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are described at those methods")]
pub enum Operation {
    AllReduce,
    /// With one leaf per rank.
    OrderedSum,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next.
    SendRecv,
    Barrier,
}

impl Operation {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::OrderedSum,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
        Self::SendRecv,
        Self::Barrier,
    ];

    fn has_shares(self) -> bool {
        use Operation::{AllGather, AllToAll, Gather, ReduceScatter, Scatter};
        matches!(self, AllGather | ReduceScatter | Gather | Scatter | AllToAll)
    }

    fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce | Self::OrderedSum => 2.0 * others,
            _ if self.has_shares() || ranks == 1 => others,
            _ => 1.0,
        }
    }
}

/// One lower-case word, such as `allreduce`.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// In any letter case, with or without hyphens and underscores.
impl FromStr for Operation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = text.replace(['-', '_'], "").to_lowercase();
        let words: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found = words.iter().position(|known| *known == word).map(|index| Self::ALL[index]);
        let expected = || format!("expected one of {}", words.join(", "));
        found.ok_or_else(|| Error::invalid(format_args!("collective {text:?}"), expected()))
    }
}

/// One operation at one size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    /// What to time.
    pub operation: Operation,
    /// The size, which is rounded up to whole elements and equal shares.
    pub bytes: usize,
    /// How many calls to time. By default, as many as take about a quarter of a second.
    pub iterations: Option<usize>,
    /// Whether the data lies in buffers from [`Group::alloc`]. By default it does not.
    pub group_buffers: bool,
}

/// What a [`Benchmark`] found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The size after rounding.
    pub bytes: usize,
    /// How many calls were timed.
    pub iterations: usize,
    /// The median time of a call, on the rank where that is longest.
    pub median: Duration,
    /// In bytes per second.
    pub algorithm_bandwidth: f64,
    /// In bytes per second.
    pub bus_bandwidth: f64,
}

impl Benchmark {
    /// `operation` on `bytes`, with the defaults.
    pub fn new(operation: Operation, bytes: usize) -> Self {
        Self { operation, bytes, iterations: None, group_buffers: false }
    }

    /// Collective: times calls made back to back. One call before them and one after them have
    /// every element checked, on every rank; a wrong one is an error that ends the job.
    pub fn run(&self, group: &Group) -> Result<Measurement> {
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
