//! Links that are cut and mended, between network namespaces.

use rustix::process::Signal;

use super::cluster::{Cluster, Place, ranks_of};
use super::{paced, stop_and_compare};
use crate::harness::send;
use crate::network::Switch;

fn cluster(hosts: usize, launch: &str) -> Cluster {
    let launch = format!("-n 1 --nodes 1:{hosts} --heartbeat 2 {launch}");
    Cluster::new(Place::Namespaces(Switch::new(hosts)), &launch)
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_master_that_is_cut_off_takes_no_step_and_comes_back_by_itself() {
    let cluster = cluster(3, "");
    let program = paced::program("steps=1000000 ckpt=run ckpt-every=3");
    let [master, heir, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    let ranks = [&master, &heir, &other].map(ranks_of);
    cluster.switch().separate(&[0]);
    heir.wait_for(1, "regrouping on nodes 1, 2");
    cluster.wait_for_steps(&[&heir]);
    cluster.switch().mend(&[0]);
    heir.wait_for(1, "regrouping on nodes 1, 2, 0");
    cluster.wait_for_steps(&[&heir]);
    assert_eq!([&master, &heir, &other].map(ranks_of), ranks);
    assert!(!master.output().contains("regrouping"), "{}", master.output());
    stop_and_compare(&cluster, vec![master, heir, other], "");
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn of_two_hosts_that_are_split_the_first_goes_on_and_the_second_gives_up() {
    let cluster = cluster(2, "--join-timeout 6");
    let program = paced::program("steps=1000000");
    let [first, second] = [0, 1].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&first]);
    cluster.switch().separate(&[1]);
    second.finish().failed(1, "the job may be going on elsewhere: node 0 did not answer in 6s");
    cluster.wait_for_steps(&[&first]);
    stop_and_compare(&cluster, vec![first], "");
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_host_that_was_left_behind_does_not_go_on_when_it_finds_its_old_leader_dead() {
    let cluster = cluster(2, "--join-timeout 3");
    let program = paced::program("steps=1000000");
    let [first, second] = [0, 1].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&first]);
    send(second.pid(), Signal::STOP);
    first.wait_for(1, "regrouping on node 0");
    drop(first);
    send(second.pid(), Signal::CONT);
    second.finish().failed(1, "the job may be going on elsewhere");
}

#[test]
#[ignore = "system: needs root and iproute2"]
fn a_new_host_finds_the_job_at_any_host_once_the_master_is_gone() {
    let cluster = cluster(3, "");
    let program = paced::program("steps=1000000");
    let [master, heir, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    send(master.pid(), Signal::KILL);
    heir.wait_for(1, "regrouping on nodes 1, 2");
    drop(other);
    heir.wait_for(1, "lost node 2");
    let newcomer = cluster.start(2, &program);
    heir.wait_for(2, "regrouping on nodes 1, 2");
    cluster.wait_for_steps(&[&heir]);
    stop_and_compare(&cluster, vec![heir, newcomer], "");
}
