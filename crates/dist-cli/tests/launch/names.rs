//! A master whose name comes late, or means loopback on its own host.

use std::process::Command;
use std::time::Duration;

use crate::harness::{DISTKIT, Running, distkit, with_variables};
use crate::launchers::{BENCH, met};
use crate::network::{ADDRESSES, Network};

/// A rank as a script starts it, which says nothing of the hosts.
fn rank(network: &Network, host: usize) -> Command {
    let variables = format!("RANK={host} WORLD_SIZE=2 MASTER_ADDR=head DISTKIT_TIMEOUT=60");
    with_variables(network.on(host, &distkit(BENCH)), &variables)
}

fn launcher(network: &Network, host: usize) -> Command {
    let options = format!("--nodes 2 --node-rank {host} --master head:29501 --join-timeout 60");
    network.on(host, &distkit(&format!("run -n 1 --no-prefix {options} -- {DISTKIT} {BENCH}")))
}

fn all_meet(jobs: [[Running; 2]; 2]) {
    for [first, second] in jobs {
        met(first.finish(), 2, "tcp");
        second.finish().succeeded();
    }
}

fn start_ranks_and_launchers(network: &Network) -> [[Running; 2]; 2] {
    [rank, launcher].map(|command| [0, 1].map(|host| Running::start(&mut command(network, host))))
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn ranks_and_launchers_wait_for_the_masters_name() {
    let network = Network::new();
    let jobs = start_ranks_and_launchers(&network);
    std::thread::sleep(Duration::from_secs(8));
    (0..2).for_each(|host| network.add_name(host, &format!("{} head", ADDRESSES[0])));
    all_meet(jobs);
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_master_whose_name_means_loopback_there_is_reached_or_says_why_not() {
    let network = Network::new();
    network.add_name(0, "127.0.1.1 head");
    network.add_name(1, &format!("{} head", ADDRESSES[0]));
    all_meet(start_ranks_and_launchers(&network));

    let [first, second] = [0, 1].map(|host| {
        Running::start(
            rank(&network, host).env_remove("DISTKIT_SECRET").env("DISTKIT_TIMEOUT", "2"),
        )
    });
    first.finish().failed(1, "head means 127.0.1.1 here");
    second.finish().failed(1, "set DISTKIT_SECRET");
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn node_0_waits_for_its_own_name_when_another_in_the_list_comes_first() {
    let network = Network::new();
    let hosts = [0, 1].map(|host| {
        let options =
            format!("--nodes 2 --max-restarts 1 --node-rank {host} --master head:29501,n02:29501");
        let run = distkit(&format!("run -n 1 --no-prefix {options} -- {DISTKIT} {BENCH}"));
        Running::start(&mut network.on(host, &run))
    });
    std::thread::sleep(Duration::from_secs(2));
    (0..2).for_each(|host| network.add_name(host, &format!("{} head", ADDRESSES[0])));
    let [first, second] = hosts;
    met(first.finish(), 2, "tcp");
    second.finish().succeeded();
}
