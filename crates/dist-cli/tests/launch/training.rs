//! `distkit train` across hosts, on Gloo and under `mpirun` gives the weights of one process.

use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{DISTKIT, Finished, Running, distkit, finish, send, wait_until};
use crate::network::{ADDRESSES, Network};

pub(crate) const TRAIN: &str =
    "train --data text --layers 1 --width 32 --heads 2 --context 16 --batch 16 --threads 1 --json";

/// Writes the text into `folder`, and trains on it in one process.
pub(crate) fn undisturbed_hash(folder: &Path, steps: usize) -> Value {
    write_text(folder);
    let alone = finish(distkit(&format!("{TRAIN} --steps {steps}")).current_dir(folder));
    let hash = alone.succeeded().json()["weights_hash"].take();
    assert!(hash.is_string());
    hash
}

pub(crate) fn write_text(folder: &Path) {
    let text: String = (0..2000).map(|n| format!("{n} squared is {}.\n", n * n)).collect();
    std::fs::write(folder.join("text"), text).unwrap();
}

/// Two ranks on each host.
fn start(network: &Network, launch: &str, train: &str) -> [Running; 2] {
    [0, 1].map(|host| {
        let place = format!("-n 2 --no-prefix --node-rank {host} --master {}:29500", ADDRESSES[0]);
        let command =
            distkit(&format!("run {place} {launch} -- {DISTKIT} {TRAIN} --log log {train}"));
        Running::start(&mut network.on(host, &command))
    })
}

fn wait_for_steps(network: &Network, steps: usize) {
    let log = || std::fs::read_to_string(network.folder.path().join("log")).unwrap_or_default();
    wait_until(|| format!("{steps} steps"), || log().lines().count() >= steps);
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn two_hosts_give_the_weights_of_one_process() {
    let network = Network::new();
    let expected = undisturbed_hash(network.folder.path(), 20);
    let [first, _] =
        start(&network, "--nodes 2", "--steps 20").map(|host| host.finish().succeeded());
    assert_eq!(first.json()["weights_hash"], expected);
    // The model has over 20,000 weights of four bytes.
    assert!(network.bytes_to_second_host() > 20 * 80_000);
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_cut_link_gives_named_errors_on_both_hosts() {
    let network = Network::new();
    write_text(network.folder.path());
    // The ranks give up well before the launchers do, so that both get their say.
    let hosts = start(&network, "--nodes 2 --heartbeat 8", "--steps 100000 --heartbeat 3");
    wait_for_steps(&network, 5);
    network.cut();
    let [first, second] = hosts.map(Running::finish);
    let names = |host: Finished, ranks: [usize; 2]| {
        let is_named =
            |rank| host.stderr.contains(&format!("error: rank {rank} has sent no heartbeat"));
        assert!(ranks.into_iter().any(is_named), "{host:#?}");
    };
    names(first.failed(1, "lost node 1: its launcher sent no heartbeat"), [2, 3]);
    names(second.failed(1, "lost node 0: its launcher sent no heartbeat"), [0, 1]);
}

fn survives(lose_second_host: impl FnOnce(&Network, &Running)) {
    let network = Network::new();
    let expected = undisturbed_hash(network.folder.path(), 250);
    let launch = "--nodes 1:2 --heartbeat 4 --join-timeout 15";
    let [first, second] = start(&network, launch, "--steps 250 --ckpt saved --ckpt-every 10");
    wait_for_steps(&network, 25);
    lose_second_host(&network, &second);
    let first = first.finish().succeeded();
    assert!(first.stderr.contains("regrouping on node 0"), "{first:#?}");
    let report = first.json();
    assert_eq!((&report["weights_hash"], &report["restarts"]), (&expected, &0.into()));
    assert_ne!(second.finish().code, Some(0));
    let log = std::fs::read_to_string(network.folder.path().join("log")).unwrap();
    assert_eq!(log.lines().count(), 250);
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_run_whose_second_host_is_cut_off_ends_with_the_same_weights() {
    survives(|network, _| network.cut());
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_run_whose_second_host_is_killed_ends_with_the_same_weights() {
    survives(|_, launcher| send(launcher.pid(), Signal::KILL));
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_run_whose_second_host_is_told_to_leave_ends_with_the_same_weights() {
    survives(|_, launcher| send(launcher.pid(), Signal::TERM));
}

#[cfg(feature = "gloo")]
#[test]
#[ignore = "system: needs Gloo"]
fn the_gloo_back_end_gives_the_weights_of_one_process() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 20);
    for layout in ["--ranks 2", "--ranks 3 --zero 3", "--ranks 4 --stages 2"] {
        let mut command = distkit(&format!("{TRAIN} --steps 20 --backend gloo {layout}"));
        let report = finish(command.current_dir(folder.path())).succeeded().json();
        assert_eq!(report["weights_hash"], expected, "{layout}");
    }
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "system: needs Open MPI"]
fn the_mpi_back_end_gives_the_weights_of_one_process() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 20);
    for ranks in [2, 3] {
        let mut command =
            crate::launchers::mpirun(ranks, &format!("{TRAIN} --steps 20 --backend mpi"));
        let report = finish(command.current_dir(folder.path())).succeeded().json();
        assert_eq!(report["weights_hash"], expected, "{ranks} ranks");
    }
}
