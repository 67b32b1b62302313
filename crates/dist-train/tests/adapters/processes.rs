//! Runs the present test again as the ranks of a real job.

use std::process::{Command, Output, Stdio};

use dist_comm::{Group, Options};
use serde_json::{Value, json};

const VARIABLE: &str = "ADAPTER_WORKER";
const REPORT: &str = "report of a rank: ";

/// In one of those ranks, its group and its orders. The orders may name a back end.
pub(crate) fn as_a_rank() -> Option<(Group, Value)> {
    let (rank, ranks, master, orders): (usize, usize, String, Value) =
        serde_json::from_str(&std::env::var(VARIABLE).ok()?).unwrap();
    let mut options: Options = crate::suite::options();
    options.backend = orders["backend"].as_str().unwrap_or("auto").parse().unwrap();
    Some((Group::connect(rank, ranks, &master, &options).unwrap(), orders))
}

pub(crate) fn job(ranks: usize, orders: Value) -> Vec<Output> {
    let test = std::thread::current().name().unwrap().to_owned();
    let master = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let children = Vec::from_iter((0..ranks).map(|rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--include-ignored", "--show-output"]);
        command.env(VARIABLE, json!([rank, ranks, master, orders]).to_string());
        // No bit may depend on the threads, and ranks may have to share a GPU.
        command.env("RAYON_NUM_THREADS", ranks.to_string()).env("NCCL_MULTI_RANK_GPU_ENABLE", "1");
        command.stdout(Stdio::piped()).spawn().unwrap()
    }));
    Vec::from_iter(children.into_iter().map(|child| child.wait_with_output().unwrap()))
}

pub(crate) fn report(value: Value) {
    println!("{REPORT}{value}");
}

/// What each rank of a job that must succeed has reported.
pub(crate) fn reports(ranks: usize, orders: Value) -> Vec<Value> {
    let read = |ended: Output| {
        let text = String::from_utf8_lossy(&ended.stdout);
        assert!(ended.status.success(), "{orders}: {text}");
        serde_json::from_str(text.lines().find_map(|it| it.strip_prefix(REPORT)).unwrap()).unwrap()
    };
    job(ranks, orders.clone()).into_iter().map(read).collect()
}
