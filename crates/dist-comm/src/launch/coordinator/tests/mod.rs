//! The coordinator in virtual time.

use std::net::{IpAddr, Ipv4Addr};

use libc::{SIGTERM, SIGUSR1};

use super::*;
use crate::launch::error::signal_exit_code;
use crate::launch::protocol::Casualty;

const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

fn card(node_rank: usize, rules: &Rules) -> Join {
    Join {
        id: node_rank as HostId,
        node_rank,
        ranks: 2,
        min_hosts: rules.min_hosts,
        max_hosts: rules.max_hosts,
        encryption: true,
        port: 1,
        state: State::Idle,
        record: Record::default(),
    }
}

/// A job of two ranks a host.
struct Simulation {
    coordinator: Coordinator,
    now: Instant,
}

impl Simulation {
    fn new(min_hosts: usize, max_hosts: usize, max_restarts: usize) -> Self {
        let (last_call, join_timeout) = (Duration::from_secs(30), Duration::from_secs(300));
        let grace = Duration::from_secs(120);
        let heartbeat = Duration::from_secs(30);
        let rules = Rules {
            min_hosts,
            max_hosts,
            encryption: true,
            grace,
            heartbeat,
            last_call,
            join_timeout,
        };
        let now = Instant::now();
        let mut own = card(0, &rules);
        own.record.max_restarts = max_restarts;
        Self { coordinator: Coordinator::new(rules, own, ADDRESS, now), now }
    }

    /// With all hosts there and the first attempt running.
    fn running(min_hosts: usize, max_hosts: usize, max_restarts: usize) -> Self {
        let mut job = Self::new(min_hosts, max_hosts, max_restarts);
        (1..max_hosts).for_each(|node| job.join(node).unwrap());
        assert!(job.after(0).starts_with("start 0:"));
        job
    }

    /// With ranks that can regroup.
    fn elastic(min_hosts: usize, max_hosts: usize, max_restarts: usize) -> Self {
        let mut job = Self::running(min_hosts, max_hosts, max_restarts);
        job.coordinator.receive(0, Message::Elastic);
        job
    }

    fn join(&mut self, node_rank: usize) -> Result<(), Refusal> {
        self.coordinator.join(card(node_rank, &self.coordinator.rules), ADDRESS)
    }

    fn wait(&mut self, nodes: &[usize], is_done: bool) {
        for &node in nodes {
            self.coordinator.receive(node, Message::State(State::Waiting { is_done }));
        }
    }

    fn damage(&mut self, node: usize, end: End, is_unfit: bool) {
        let casualty = Casualty { rank: 2 * node, end, is_unfit };
        self.coordinator.receive(node, Message::State(State::Damaged(casualty)));
    }

    fn exit(&mut self, node: usize, first_rank: usize, code: u8) {
        for rank in [first_rank, first_rank + 1] {
            self.coordinator.receive(node, Message::Ended { rank, end: End::Exited(code) });
        }
        self.coordinator.receive(node, Message::State(State::Idle));
    }

    /// What the coordinator does once `seconds` have passed.
    fn after(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        let mut said = Vec::new();
        while let Some(action) = self.coordinator.poll(self.now) {
            said.push(match action {
                Action::Notice(text) => text,
                Action::Send(_, Message::Record(_)) => continue,
                Action::Send(node, Message::Prepare(_)) => format!("{node} Prepare"),
                Action::Send(node, Message::Finish(Err(error))) => format!("{node} fails: {error}"),
                Action::Send(node, message) => format!("{node} {message:?}"),
                Action::Start(hosts) => {
                    let Placement { generation, size, .. } = &hosts[0].1;
                    for (node, _) in &hosts {
                        self.coordinator.receive(*node, Message::Accepted(generation.number));
                    }
                    let firsts =
                        Vec::from_iter(hosts.iter().map(|(node, at)| (node, at.first_rank)));
                    format!("start {}: {firsts:?} of {size}", generation.restarts)
                }
            });
        }
        said.join(" | ")
    }
}

#[test]
fn ranks_follow_the_node_ranks_and_not_the_order_of_arrival() {
    let mut job = Simulation::new(3, 3, 0);
    job.join(2).unwrap();
    assert_eq!(job.after(100), "");
    job.join(1).unwrap();
    assert_eq!(job.after(0), "start 0: [(0, 0), (1, 2), (2, 4)] of 6");
    (0..3).for_each(|node| job.exit(node, 2 * node, 0));
    assert_eq!(job.after(0), "0 Finish(Ok(())) | 1 Finish(Ok(())) | 2 Finish(Ok(()))");
}

#[test]
fn the_timeout_lists_the_missing_hosts() {
    let mut job = Simulation::new(4, 4, 0);
    job.join(2).unwrap();
    assert_eq!(job.after(299), "");
    let error = "fails: nodes 1, 3 did not join in 300s";
    assert_eq!(job.after(1), format!("0 {error} | 2 {error}"));
}

#[test]
fn a_taken_node_rank_and_another_host_count_are_refused() {
    let mut job = Simulation::running(2, 2, 0);
    let is_final =
        |refusal, part| matches!(refusal, Err(Refusal::Final(why)) if why.contains(part));
    assert!(is_final(job.join(1), "already joined as node 1"));
    let join = Join { min_hosts: 3, max_hosts: 3, ..card(2, &job.coordinator.rules) };
    assert!(is_final(job.coordinator.join(join, ADDRESS), "node 0 expects 2:2"));
}

#[test]
fn a_latecomer_joins_at_the_next_restart() {
    let mut job = Simulation::new(1, 2, 1);
    assert_eq!(job.after(0) + &job.after(29), "");
    assert_eq!(job.after(1), "going on without node 1 | start 0: [(0, 0)] of 2");
    job.join(1).unwrap();
    assert_eq!(job.after(5), "node 1 will join at the next restart");
    job.exit(0, 0, 3);
    assert_eq!(
        job.after(0),
        "0 Abort | rank 0 exited with code 3; restart 1 of 1 | start 1: [(0, 0), (1, 2)] of 4"
    );
}

#[test]
fn a_restart_waits_until_every_host_is_idle_and_the_budget_ends_it() {
    let mut job = Simulation::running(2, 2, 1);
    job.exit(1, 2, 3);
    assert_eq!(job.after(1000), "0 Abort | 1 Abort");
    job.exit(0, 0, 1);
    assert!(job.after(0).ends_with("start 1: [(0, 0), (1, 2)] of 4"));
    job.exit(0, 0, 5);
    job.exit(1, 2, 1);
    assert!(job.after(0).ends_with("1 fails: rank 0 exited with code 5"));
}

#[test]
fn the_hosts_that_are_left_go_on() {
    let mut job = Simulation::running(2, 3, 2);
    job.coordinator.lose(1, "silent".into(), false);
    job.exit(0, 0, 1);
    job.exit(2, 4, 1);
    let expected = "lost node 1: silent; restart 1 of 2 | going on without node 1 | \
        start 1: [(0, 0), (2, 2)] of 4";
    assert!(job.after(0).ends_with(expected));

    job.coordinator.lose(2, "silent".into(), false);
    job.exit(0, 0, 1);
    assert!(job.after(0).ends_with("restart 2 of 2 | waiting for nodes 1, 2"));
    job.join(1).unwrap();
    assert!(job.after(200).ends_with("start 2: [(0, 0), (1, 2)] of 4"));
}

#[test]
fn losing_a_host_whose_ranks_have_succeeded_is_no_failure() {
    let mut job = Simulation::running(2, 2, 0);
    job.exit(1, 2, 0);
    job.coordinator.lose(1, "closed".into(), false);
    job.exit(0, 0, 0);
    assert_eq!(job.after(0), "0 Finish(Ok(()))");
}

#[test]
fn a_signal_on_node_zero_reaches_every_host_and_allows_no_restart() {
    let mut job = Simulation::running(1, 2, 5);
    job.coordinator.receive(0, Message::Signalled(SIGTERM));
    job.exit(0, 0, 143);
    job.exit(1, 2, 143);
    assert_eq!(
        job.after(0),
        "0 PassOn(15) | 1 PassOn(15) | 0 fails: ended by SIGTERM | 1 fails: ended by SIGTERM"
    );
}

#[test]
fn a_signal_on_another_host_lets_all_ranks_save_and_the_rest_go_on_if_they_can() {
    for (min_hosts, expected) in [(1, "start 1: [(0, 0)] of 2"), (2, "0 Finish(Ok(()))")] {
        let mut job = Simulation::running(min_hosts, 2, 5);
        job.coordinator.receive(1, Message::Signalled(SIGTERM));
        assert_eq!(job.after(0), "node 1 got SIGTERM and leaves | 0 PassOn(15) | 1 PassOn(15)");
        job.exit(0, 0, 0);
        job.exit(1, 2, 0);
        assert!(job.after(0).ends_with(expected));
    }
}

#[test]
fn ranks_that_end_on_a_warning_are_not_restarted_but_a_later_failure_is() {
    let after_warning = |seconds, code| {
        let mut job = Simulation::running(2, 2, 5);
        job.coordinator.receive(1, Message::Warned(SIGUSR1));
        assert_eq!(job.after(seconds), "");
        job.exit(0, 0, code);
        job.exit(1, 2, code);
        job.after(0)
    };
    let passed_on = format!("0 PassOn({SIGUSR1}) | 1 PassOn({SIGUSR1})");
    let ended = format!("{passed_on} | 0 fails: ended by SIGUSR1 | 1 fails: ended by SIGUSR1");
    assert_eq!(after_warning(1000, signal_exit_code(SIGUSR1)), ended);
    assert!(after_warning(100, 5).ends_with("1 fails: rank 0 exited with code 5"));
    assert!(after_warning(121, 5).ends_with("start 1: [(0, 0), (1, 2)] of 4"));
    let out_of_memory = 137;
    assert!(after_warning(1, out_of_memory).ends_with("start 1: [(0, 0), (1, 2)] of 4"));
}

mod elastic;
