//! What encryption costs an in-place f32 sum on two ranks that count as two hosts.

use std::time::Instant;

use anyhow::{Result, ensure};
use dist_benches::{Rounds, Section, median, rounds};
use dist_comm::{Backend, Group, Options, ReduceOp, run_ranks};

/// A size's name and bytes, and the calls in one sample.
const CASES: [(&str, usize, usize); 4] =
    [("4 B", 4, 200), ("256 KiB", 256 << 10, 20), ("4 MiB", 4 << 20, 1), ("25 MiB", 25 << 20, 1)];
const SIDES: [(&str, bool); 2] = [("plain", false), ("encrypted", true)];
const WARM_UP_SAMPLES: usize = 2;
const SAMPLES: usize = 11;

fn main() -> Result<()> {
    let mut section = Section::new(rounds(11));
    let mut figures = Rounds::default();
    for _ in 0..section.rounds() {
        for (side, encryption) in SIDES {
            let mut options = Options::from(Backend::Tcp);
            options.ranks_per_host = Some(1);
            options.encryption = encryption;
            let times = run_ranks(2, &options, |group| -> Result<Vec<f64>> {
                CASES.iter().map(|&(_, bytes, calls)| time(&group, bytes, calls)).collect()
            })?;
            for ((size, ..), seconds) in CASES.iter().zip(&times[0]) {
                figures.record(format!("{side} {size}"), seconds * 1e6);
            }
        }
    }
    section.table("size | plain, µs | encrypted, µs | encrypted speed ÷ plain");
    for (size, ..) in CASES {
        let [plain, encrypted] = SIDES.map(|(side, _)| format!("{side} {size}"));
        let ratio = figures.ratio(&plain, &encrypted);
        let [plain, encrypted] = [plain, encrypted].map(|name| figures.median(&name));
        section.row(format!("{size} | {plain:.0} | {encrypted:.0} | {ratio}"));
    }
    section.publish()
}

/// The median seconds per call. The first call, on values that differ, is checked instead.
fn time(group: &Group, bytes: usize, calls: usize) -> Result<f64> {
    let rank = group.rank();
    let term = |rank: usize, index: usize| (index % 1_000 * (rank + 1) + rank) as f32;
    let indices = 0..bytes / size_of::<f32>();
    let mut data: Vec<f32> = indices.clone().map(|index| term(rank, index)).collect();
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    let sums = indices.map(|index| term(0, index) + term(1, index));
    ensure!(data.iter().copied().eq(sums), "a wrong sum of {bytes} bytes");

    data.fill(0.0);
    let mut times = Vec::new();
    for _ in 0..WARM_UP_SAMPLES + SAMPLES {
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            group.all_reduce(&mut data, ReduceOp::Sum)?;
        }
        times.push(start.elapsed().as_secs_f64() / calls as f64);
    }
    Ok(median(&times[WARM_UP_SAMPLES..]))
}
