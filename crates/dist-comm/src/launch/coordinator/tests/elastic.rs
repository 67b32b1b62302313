//! Ranks that can regroup.

use libc::{SIGINT, SIGKILL, SIGTERM};

use super::Simulation;
use crate::launch::protocol::{End, Message};

#[test]
fn survivors_regroup_once_they_all_wait_and_need_no_restart() {
    let mut job = Simulation::elastic(2, 3, 0);
    job.coordinator.lose(1, "silent".into(), false);
    job.wait(&[0], false);
    assert_eq!(job.after(0), "lost node 1: silent | 0 Interrupt | 2 Interrupt");
    job.wait(&[2], false);
    assert_eq!(job.after(0), "regrouping on nodes 0, 2 | start 0: [(0, 0), (2, 2)] of 4");
}

#[test]
fn a_newcomer_holds_nobody_up_until_its_ranks_are_ready_and_then_comes_last() {
    let mut job = Simulation::elastic(2, 3, 0);
    job.coordinator.lose(1, "silent".into(), false);
    job.join(1).unwrap();
    job.wait(&[0, 2], false);
    assert!(
        job.after(0)
            .ends_with("1 Prepare | regrouping on nodes 0, 2 | start 0: [(0, 0), (2, 2)] of 4")
    );
    assert_eq!(job.after(1000), "");
    job.wait(&[1], false);
    assert_eq!(job.after(0), "0 Yield | 2 Yield");
    job.wait(&[0, 2], false);
    assert!(job.after(0).ends_with("start 0: [(0, 0), (2, 2), (1, 4)] of 6"));
}

#[test]
fn a_minority_never_goes_on() {
    let mut job = Simulation::elastic(1, 3, 5);
    job.coordinator.lose(1, "silent".into(), false);
    job.coordinator.lose(2, "silent".into(), false);
    job.wait(&[0], false);
    assert!(job.after(299).ends_with("nodes 1, 2 did not answer so far; waiting up to 300s"));
    let error = "the job may be going on elsewhere: nodes 1, 2 did not answer in 300s";
    assert_eq!(job.after(1), format!("0 fails: {error}"));
}

#[test]
fn a_killed_rank_is_replaced_while_restarts_last_and_then_its_host_leaves() {
    let mut job = Simulation::elastic(1, 2, 1);
    job.damage(1, End::Killed(SIGKILL), false);
    assert!(job.after(0).starts_with("rank 2 was killed by SIGKILL; restart 1 of 1 | 1 Replace"));
    job.wait(&[0, 1], false);
    assert!(job.after(0).ends_with("start 1: [(0, 0), (1, 2)] of 4"));
    job.damage(1, End::Killed(SIGKILL), false);
    assert!(job.after(0).ends_with("1 fails: rank 2 was killed by SIGKILL | 0 Interrupt"));
    job.wait(&[0], false);
    assert!(job.after(0).ends_with("start 1: [(0, 0)] of 2"));
}

#[test]
fn the_programs_own_error_ends_the_job() {
    let mut job = Simulation::elastic(1, 2, 0);
    job.coordinator.receive(1, Message::Quit);
    job.wait(&[0], false);
    assert_eq!(job.after(0), "0 Disband | 1 Disband");
    job.exit(1, 2, 3);
    job.exit(0, 0, 1);
    assert!(job.after(0).ends_with("1 fails: rank 2 exited with code 3"));
}

#[test]
fn ranks_that_are_done_wait_for_rank_0_however_long_it_takes() {
    let mut job = Simulation::elastic(1, 3, 0);
    job.wait(&[1, 2], true);
    assert_eq!(job.after(1000), "");
    job.coordinator.lose(2, "silent".into(), false);
    assert!(job.after(0).ends_with("1 Interrupt"));
    assert_eq!(job.after(1000), "");
    job.wait(&[0], true);
    assert_eq!(job.after(0), "0 Disband | 1 Disband");
}

#[test]
fn a_signal_takes_only_its_host_away_but_ctrl_c_to_the_leader_ends_the_job() {
    let mut job = Simulation::elastic(1, 2, 0);
    job.coordinator.receive(1, Message::Signalled(SIGTERM));
    job.wait(&[0], true);
    assert!(job.after(0).ends_with("start 0: [(0, 0)] of 2"));

    let mut job = Simulation::elastic(1, 2, 0);
    job.coordinator.receive(0, Message::Signalled(SIGTERM));
    job.exit(0, 0, 143);
    assert!(job.after(0).ends_with("1 Interrupt | 0 Part"));

    let mut job = Simulation::elastic(1, 2, 0);
    job.coordinator.receive(0, Message::Signalled(SIGINT));
    assert!(job.after(0).ends_with("0 PassOn(2) | 1 PassOn(2)"));
}
