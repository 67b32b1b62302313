//! `distkit bench`, which also serves as a program whose ranks talk to each other.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{DISTKIT, Running, distkit, finish, run_script, send, state};
use crate::several_hosts::Master;

/// Prints a line once the ranks have met, and then keeps them busy for many seconds.
pub(crate) const LONG_BENCH: &str =
    "bench --json --iterations 2000 --bytes 4,4MiB,4MiB,4MiB,4MiB,4MiB,4MiB,4MiB,4MiB";

const COLLECTIVES: [&str; 11] = [
    "allreduce",
    "orderedsum",
    "reduce",
    "broadcast",
    "allgather",
    "reducescatter",
    "gather",
    "scatter",
    "alltoall",
    "sendrecv",
    "barrier",
];

#[test]
fn every_collective_reports_its_figures_as_json() {
    let backends = ["auto", "memory", "shm", "tcp"].into_iter().cycle();
    for (operation, backend) in COLLECTIVES.into_iter().zip(backends) {
        let options = format!("--ranks 3 --backend {backend} --bytes 300KiB --iterations 3 --json");
        let report =
            finish(&mut distkit(&format!("bench {operation} {options}"))).succeeded().json();
        let number = |name| report[name].as_f64().unwrap();
        assert_eq!(report["ranks"], Value::from(3));
        let bytes = if operation == "barrier" { 0.0 } else { 307_200.0 };
        assert!((number("algbw_gbs") * number("median_us") * 1e3 - bytes).abs() < 1.0, "{report}");
        assert_eq!(number("busbw_gbs") > 0.0, bytes > 0.0, "{report}");
    }
}

#[test]
fn the_default_is_a_table_of_sizes() {
    let table = finish(&mut distkit("bench --iterations 1 --group-buffers")).succeeded().stdout;
    let sizes: Vec<usize> =
        table.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    assert!(sizes.len() > 4 && sizes.is_sorted() && table.contains("ranks: 2"), "{table}");
}

#[test]
fn impossible_requests_get_a_clear_error() {
    for words in ["bench allredux", "bench --ranks 0", "bench --bytes 4XB", "bench --backend mpi"] {
        assert_eq!(finish(&mut distkit(words)).code, Some(2), "{words}");
    }
    finish(&mut distkit("bench --ranks 1 --bytes 16000000000GiB")).failed(1, "out of memory");
    let launched = finish(&mut distkit(&format!("run -n 2 -- {DISTKIT} bench --ranks 3")));
    assert!(launched.failed(2, "code 2").stderr.contains("the launcher started 2"));
}

#[test]
fn the_ranks_of_several_launchers_meet() {
    let master = Master::new();
    let hosts = [0, 1].map(|node| {
        let options = format!("-n 2 --no-prefix --nodes 2 {}", master.options(node));
        let bench = "bench --bytes 64KiB --iterations 3 --json";
        Running::start(&mut distkit(&format!("run {options} -- {DISTKIT} {bench}")))
    });
    let [first, _] = hosts.map(|host| host.finish().succeeded());
    assert_eq!(first.json()["ranks"], Value::from(4));
}

/// Rank 2 runs under a shell that outlasts it, so its peers exit first.
#[test]
fn the_root_cause_is_reported_even_if_it_exits_last() {
    let script = format!(
        "test $RANK = 2 || {{ echo peer $$; exec {DISTKIT} {LONG_BENCH}; }}
        trap 'exit 42' TERM
        {DISTKIT} {LONG_BENCH} & echo pid $!
        sleep 1000 & wait"
    );
    let job = Running::start(&mut run_script("-n 3", &script));
    job.wait_for(1, "median_us");
    send(job.pids(1)[0], Signal::KILL);
    assert!(job.finish().failed(42, "rank 2 exited with code 42").stderr.contains("lost rank 2"));
}

#[test]
fn a_stopped_rank_is_cleared_away_and_the_job_restarts() {
    let script = format!(
        "test $DISTKIT_GENERATION = 1 && exec {DISTKIT} bench --bytes 4 --iterations 1
        test $RANK = 1 && echo pid $$
        DISTKIT_HEARTBEAT=3 exec {DISTKIT} {LONG_BENCH}"
    );
    let job = Running::start(&mut run_script("-n 2 --max-restarts 1 --heartbeat 1000", &script));
    job.wait_for(1, "median_us");
    let stopped = job.pids(1)[0];
    send(stopped, Signal::STOP);
    let job = job.finish().succeeded();
    assert!(job.stderr.contains("[rank 0] error: rank 1 has sent no heartbeat"), "{job:?}");
    assert!(job.stderr.contains("distkit: rank 1 was stopped") && job.stdout.contains("verified"));
    assert_eq!(state(stopped), None);
}
