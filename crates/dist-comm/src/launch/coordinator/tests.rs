//! The coordinator in virtual time.

use libc::SIGUSR1;

use super::*;

/// A job of two ranks a host.
struct Simulation {
    coordinator: Coordinator,
    now: Instant,
}

impl Simulation {
    fn new(min_hosts: usize, max_hosts: usize, max_restarts: usize) -> Self {
        let (last_call, join_timeout) = (Duration::from_secs(30), Duration::from_secs(300));
        let grace = Duration::from_secs(120);
        let rules = Rules {
            min_hosts,
            max_hosts,
            encryption: true,
            max_restarts,
            grace,
            last_call,
            join_timeout,
        };
        let now = Instant::now();
        Self { coordinator: Coordinator::new(rules, 2, now), now }
    }

    /// With all hosts there and the first attempt running.
    fn running(min_hosts: usize, max_hosts: usize, max_restarts: usize) -> Self {
        let mut job = Self::new(min_hosts, max_hosts, max_restarts);
        (1..max_hosts).for_each(|node| job.join(node).unwrap());
        assert!(job.after(0).starts_with("start 0:"));
        job
    }

    fn join(&mut self, node_rank: usize) -> Result<(), String> {
        let Rules { min_hosts, max_hosts, .. } = self.coordinator.rules;
        self.coordinator.join(&Join { node_rank, ranks: 2, min_hosts, max_hosts, encryption: true })
    }

    fn exit(&mut self, node: usize, first_rank: usize, code: u8) {
        for rank in [first_rank, first_rank + 1] {
            self.coordinator.receive(node, Message::Ended { rank, end: End::Exited(code) });
        }
        self.coordinator.receive(node, Message::Idle { blames: Vec::new() });
    }

    /// What the coordinator does once `seconds` have passed.
    fn after(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        let describe = |action| match action {
            Action::Notice(text) => text,
            Action::Send(node, Message::Finish(Err(error))) => format!("{node} fails: {error}"),
            Action::Send(node, message) => format!("{node} {message:?}"),
            Action::Start(hosts) => {
                let Placement { restarts, size, .. } = hosts[0].1;
                let firsts: Vec<_> = hosts.iter().map(|(node, at)| (node, at.first_rank)).collect();
                format!("start {restarts}: {firsts:?} of {size}")
            }
        };
        let actions = std::iter::from_fn(|| self.coordinator.poll(self.now));
        actions.map(describe).collect::<Vec<_>>().join(" | ")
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
    assert!(job.join(1).unwrap_err().contains("already joined as node 1"));
    let join = Join { node_rank: 2, ranks: 1, min_hosts: 3, max_hosts: 3, encryption: true };
    assert!(job.coordinator.join(&join).unwrap_err().contains("node 0 expects 2:2"));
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
    job.coordinator.lose(1, "silent".into());
    job.exit(0, 0, 1);
    job.exit(2, 4, 1);
    let expected = "lost node 1: silent; restart 1 of 2 | going on without node 1 | \
        start 1: [(0, 0), (2, 2)] of 4";
    assert!(job.after(0).ends_with(expected));

    job.coordinator.lose(2, "silent".into());
    job.exit(0, 0, 1);
    assert!(job.after(0).ends_with("restart 2 of 2 | waiting for nodes 1, 2"));
    job.join(1).unwrap();
    assert!(job.after(200).ends_with("start 2: [(0, 0), (1, 2)] of 4"));
}

#[test]
fn losing_a_host_whose_ranks_have_succeeded_is_no_failure() {
    let mut job = Simulation::running(2, 2, 0);
    job.exit(1, 2, 0);
    job.coordinator.lose(1, "closed".into());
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
