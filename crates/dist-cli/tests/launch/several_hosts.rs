//! Several launchers on loopback, with shell scripts for ranks.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::net;
use rustix::process::Signal;

use crate::harness::{Running, finish, run_script, send, state, wait_until};

/// An address for node 0, held so that no other test is given its port.
pub(crate) struct Master {
    address: SocketAddr,
    _held: OwnedFd,
}

impl Master {
    pub(crate) fn new() -> Self {
        #[cfg(target_os = "linux")]
        let flags = net::SocketFlags::CLOEXEC;
        #[cfg(not(target_os = "linux"))]
        let flags = net::SocketFlags::empty();
        let held = net::socket_with(net::AddressFamily::INET, net::SocketType::STREAM, flags, None)
            .unwrap();
        net::sockopt::set_socket_reuseaddr(&held, true).unwrap();
        net::bind(&held, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        Self { address: net::getsockname(&held).unwrap().try_into().unwrap(), _held: held }
    }

    pub(crate) fn port(&self) -> u16 {
        self.address.port()
    }

    pub(crate) fn options(&self, node: usize) -> String {
        format!("--node-rank {node} --master {}", self.address)
    }

    fn command(&self, node: usize, options: &str, script: &str) -> Command {
        let mut command = run_script(&format!("{options} {}", self.options(node)), script);
        command.env("DISTKIT_SECRET", "open sesame");
        command
    }

    pub(crate) fn start(&self, node: usize, options: &str, script: &str) -> Running {
        Running::start(&mut self.command(node, options, script))
    }
}

/// Waits in the first attempt, and ends in the second.
const WAIT_THEN_REPORT: &str =
    "test $DISTKIT_GENERATION = 1 && echo again as $RANK/$WORLD_SIZE && exit
    echo pid $$; exec sleep 1000";

#[test]
fn hosts_with_different_numbers_of_ranks_make_one_job() {
    let master = Master::new();
    let script =
        "echo $WORLD_SIZE $LOCAL_RANK $GROUP_RANK; echo key $MASTER_PORT $DISTKIT_SECRET >&2";
    let hosts = [(2, 1), (0, 2), (1, 1)]
        .map(|(node, ranks)| master.start(node, &format!("-n {ranks} --nodes 3"), script));
    let keys = hosts.each_ref().map(|host| host.wait_for(1, "key ").remove(0));
    assert!(keys.iter().all(|key| *key == keys[0] && !key.contains("sesame")), "{keys:?}");
    let [last, first, second] = hosts.map(|host| host.finish().succeeded());
    assert_eq!(first.sorted_lines(), ["[rank 0] 4 0 0", "[rank 1] 4 1 0"]);
    assert_eq!([second.stdout, last.stdout], ["[rank 2] 4 0 1\n", "[rank 3] 4 0 2\n"]);
}

#[test]
fn every_host_restarts_and_reports_the_same_failure() {
    let master = Master::new();
    let script = "echo attempt $DISTKIT_GENERATION; test $RANK = 0 || exit 6";
    let hosts = [0, 1].map(|node| master.start(node, "-n 1 --nodes 2 --max-restarts 1", script));
    for host in hosts {
        assert!(host.finish().failed(6, "rank 1 exited with code 6").stdout.contains("attempt 1"));
    }
}

#[test]
fn the_job_goes_on_without_a_host_whose_launcher_is_killed_or_signalled() {
    for (signal, reason) in [(Signal::KILL, "lost node 1"), (Signal::TERM, "node 1 has left")] {
        let master = Master::new();
        let options = "-n 1 --nodes 2:3 --max-restarts 1 --last-call 1000";
        let [first, lost, last] =
            [0, 1, 2].map(|node| master.start(node, options, WAIT_THEN_REPORT));
        let pids = [&first, &lost, &last].map(|host| host.pids(1)[0]);
        send(lost.pid(), signal);
        let (first, last) = (first.finish().succeeded(), last.finish().succeeded());
        assert!(first.stderr.contains(reason), "{first:?}");
        assert!(first.stdout.ends_with("as 0/2\n") && last.stdout.ends_with("as 1/2\n"));
        assert_ne!(lost.finish().code, Some(0));
        wait_until(|| "the ranks to end".into(), || pids.map(state) == [None; 3]);
    }
}

#[test]
fn a_silent_host_is_named() {
    let master = Master::new();
    let options = "-n 1 --nodes 2 --heartbeat 3";
    let [first, silent] = [0, 1].map(|node| master.start(node, options, WAIT_THEN_REPORT));
    silent.pids(1);
    send(silent.pid(), Signal::STOP);
    first.finish().failed(1, "lost node 1: its launcher sent no heartbeat for 3s");
    send(silent.pid(), Signal::CONT);
    silent.finish().failed(1, "lost node");
}

#[test]
fn with_no_restart_left_no_host_outlives_node_zero() {
    let master = Master::new();
    let options = "-n 1 --nodes 1:2 --last-call 1000";
    let [first, second] = [0, 1].map(|node| master.start(node, options, WAIT_THEN_REPORT));
    let rank = second.pids(1)[0];
    send(first.pid(), Signal::KILL);
    second.finish().failed(1, "lost node 0: its launcher has ended");
    assert_eq!(state(rank), None);
}

#[test]
fn a_program_that_cannot_regroup_is_restarted_without_node_zero() {
    let master = Master::new();
    let options = "-n 1 --nodes 2:3 --max-restarts 1 --last-call 1000";
    let [first, second, third] =
        [0, 1, 2].map(|node| master.start(node, options, WAIT_THEN_REPORT));
    let pids = [&first, &second, &third].map(|host| host.pids(1)[0]);
    send(first.pid(), Signal::KILL);
    let [second, third] = [second, third].map(|host| host.finish().succeeded());
    assert!(second.stdout.ends_with("as 0/2\n") && third.stdout.ends_with("as 1/2\n"));
    assert_eq!(pids.map(state), [None; 3]);
}

#[test]
fn strangers_and_mistaken_launchers_are_turned_away_and_the_job_goes_on() {
    let master = Master::new();
    let first = master.start(0, "-n 1 --nodes 2", "true");
    wait_until(|| "node 0 to listen".into(), || TcpStream::connect(master.address).is_ok());
    let _silent = TcpStream::connect(master.address).unwrap();
    TcpStream::connect(master.address)
        .unwrap()
        .write_all(&b"GET / HTTP/1.1\r\n".repeat(9))
        .unwrap();
    let mut wrong_secret = master.command(1, "-n 1 --nodes 2", "true");
    finish(wrong_secret.env("DISTKIT_SECRET", "guess")).failed(1, "secret");
    finish(&mut master.command(1, "-n 1 --nodes 3", "true")).failed(1, "node 0 expects 2:2");
    finish(&mut master.command(1, "-n 1 --nodes 2", "true")).succeeded();
    first.finish().succeeded();
}

#[test]
fn hosts_must_agree_on_encryption_and_their_ranks_inherit_the_choice() {
    let script = "echo encryption ${DISTKIT_ENCRYPTION:-unset}";
    let master = Master::new();
    let first = master.start(0, "-n 1 --nodes 2 --no-encryption", script);
    finish(&mut master.command(1, "-n 1 --nodes 2", script))
        .failed(1, "node 1 has encryption on, but node 0 has it off");
    let mut by_variable = master.command(1, "-n 1 --nodes 2", script);
    let second = finish(by_variable.env("DISTKIT_ENCRYPTION", "0"));
    assert_eq!(first.finish().succeeded().stdout, "[rank 0] encryption 0\n");
    assert_eq!(second.succeeded().stdout, "[rank 1] encryption 0\n");
}

#[test]
fn waiting_for_other_hosts_has_a_deadline() {
    let master = Master::new();
    let options = "-n 1 --nodes 3 --join-timeout 0.2";
    finish(&mut master.command(0, options, "true")).failed(1, "nodes 1, 2 did not join in 200ms");
    finish(&mut master.command(1, options, "true")).failed(1, "no answer in 200ms");
    let alone =
        finish(&mut master.command(0, "-n 1 --nodes 1:2 --last-call 0", "echo $WORLD_SIZE"));
    assert_eq!(alone.succeeded().stdout, "[rank 0] 1\n");

    let _another_program = TcpListener::bind(master.address).unwrap();
    finish(&mut master.command(0, options, "true")).failed(1, "cannot listen on 127.0.0.1:");
}

#[test]
fn impossible_settings_are_wrong_usage() {
    let master = Master::new();
    finish(&mut master.command(0, "-n 1 --nodes 3:2", "true")).failed(2, "3:2 is not a range");
    finish(&mut master.command(2, "-n 1 --nodes 2", "true")).failed(2, "below 2, not 2");
    finish(&mut run_script("-n 1 --nodes 1 --master localhost", "true")).failed(2, "HOST:PORT");
}
