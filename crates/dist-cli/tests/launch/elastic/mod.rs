//! Jobs that lose hosts and gain them, and must end as one process would have.

pub(crate) mod cluster;
mod cuts;
pub(crate) mod paced;

use rustix::process::Signal;

use self::cluster::{Cluster, ranks_of};
use crate::harness::{Running, distkit, finish, send};
use crate::training::TRAIN;

/// Stops a paced job, and checks its weights and its log against those of one process.
#[track_caller]
fn stop_and_compare(cluster: &Cluster, hosts: Vec<Running>, words: &str) -> serde_json::Value {
    std::fs::write(cluster.path("stop"), "").unwrap();
    let reports = Vec::from_iter(hosts.into_iter().map(|host| host.finish().succeeded().json()));
    let expected =
        paced::undisturbed_hash(cluster, &format!("{words} steps={}", reports[0]["steps"]));
    assert!(reports.iter().all(|report| report["weights_hash"] == expected));
    cluster.assert_same_log();
    reports[0].clone()
}

#[test]
fn with_no_checkpoint_a_host_is_killed_another_joins_and_the_master_is_killed() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 2:3");
    let train = distkit(&format!("{TRAIN} --steps 1000000 --log log"));
    let [master, lost, survivor] = [0, 1, 2].map(|node| cluster.start(node, &train));
    cluster.wait_for_steps(&[&master]);
    let rank = ranks_of(&survivor);

    send(lost.pid(), Signal::KILL);
    master.wait_for(1, "on 2 ranks");
    let newcomer = cluster.start(1, &train);
    master.wait_for(2, "going on after step");
    cluster.wait_for_steps(&[&master]);
    send(master.pid(), Signal::KILL);
    survivor.wait_for(1, "on 2 ranks");
    cluster.wait_for_steps(&[&survivor]);
    assert_eq!(ranks_of(&survivor), rank);

    send(survivor.pid(), Signal::INT);
    let report = survivor.finish().failed(130, "ended by SIGINT").json();
    newcomer.finish().failed(130, "ended by SIGINT");
    assert_eq!([&report["restarts"], &report["regroups"]], [0, 3]);
    let mut alone = distkit(&format!("{TRAIN} --steps {} --log straight", report["steps"]));
    let alone = finish(alone.current_dir(cluster.folder.path())).succeeded().json();
    assert_eq!(report["weights_hash"], alone["weights_hash"]);
    cluster.assert_same_log();
}

#[test]
fn when_rank_0_is_lost_at_the_very_end_another_exports_and_reports() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 1:3");
    let words = "steps=4 eval-every=2";
    let program = paced::program(&format!("{words} export=model ckpt=run keep-best=true"));
    std::fs::write(cluster.path("hold"), "").unwrap();
    let [master, heir, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    master.wait_for(1, "holding");
    std::fs::remove_dir_all(cluster.path("model")).unwrap();
    send(master.pid(), Signal::KILL);

    let report = heir.finish().succeeded().json();
    assert!(!other.finish().succeeded().stdout.contains("weights_hash"));
    assert_eq!(report["weights_hash"], paced::undisturbed_hash(&cluster, words));
    assert!(cluster.path("model/model.safetensors").is_file());
    cluster.assert_same_log();
}

#[test]
fn the_last_of_two_hosts_goes_on_when_it_sees_the_other_exit() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 1:2");
    let program = paced::program("steps=1000000");
    let [master, heir] = [0, 1].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    // A launcher that is stopped leaves heartbeats unread, so its kernel will reset the link.
    send(master.pid(), Signal::STOP);
    std::thread::sleep(std::time::Duration::from_millis(1500));
    send(master.pid(), Signal::KILL);
    heir.wait_for(1, "regrouping on node 1");
    cluster.wait_for_steps(&[&heir]);
    stop_and_compare(&cluster, vec![heir], "");
}

#[test]
fn a_new_node_0_joins_the_job_and_starts_no_second_one() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 1:3");
    let program = paced::program("steps=1000000");
    let [master, heir, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    send(master.pid(), Signal::TERM);
    master.finish();
    heir.wait_for(1, "regrouping on nodes 1, 2");
    let newcomer = cluster.start(0, &program);
    heir.wait_for(1, "regrouping on nodes 1, 2, 0");
    cluster.wait_for_steps(&[&heir]);
    stop_and_compare(&cluster, vec![heir, other, newcomer], "");
}

#[test]
fn shards_move_to_a_newcomer_and_a_lost_one_comes_from_the_checkpoint() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 2:3");
    let program = paced::program("steps=1000000 zero=3 ckpt=run ckpt-every=4");
    let [master, lost, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    cluster.wait_for_steps(&[&master]);
    let ranks = [&master, &other].map(ranks_of);
    send(lost.pid(), Signal::KILL);
    master.wait_for(1, "goes back to its last checkpoint");
    let newcomer = cluster.start(1, &program);
    master.wait_for(1, "regrouping on nodes 0, 2, 1");
    cluster.wait_for_steps(&[&master]);
    assert_eq!([&master, &other].map(ranks_of), ranks);
    assert_eq!(master.output().matches("goes back").count(), 1);
    stop_and_compare(&cluster, vec![master, other, newcomer], "");
    // It did not go back to the start.
    assert_eq!(cluster.lines("witness").iter().filter(|line| line[1] == 1).count(), 1);
}

#[test]
fn a_host_that_is_stopped_as_a_whole_wakes_and_joins_again() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 2:3 --heartbeat 2");
    let program = paced::program("steps=1000000 tensorboard=curves ckpt=run ckpt-every=2");
    let [master, heir, other] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    let processes = [master.pid(), ranks_of(&master)[0]];
    processes.into_iter().for_each(|pid| send(pid, Signal::STOP));
    heir.wait_for(1, "regrouping on nodes 1, 2");
    cluster.wait_for_steps(&[&heir]);
    processes.into_iter().rev().for_each(|pid| send(pid, Signal::CONT));
    heir.wait_for(1, "regrouping on nodes 1, 2, 0");
    cluster.wait_for_steps(&[&heir]);
    assert_eq!(ranks_of(&master), processes[1..]);
    stop_and_compare(&cluster, vec![master, heir, other], "");
}

#[test]
fn the_programs_own_error_ends_the_job() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 1:2");
    let mut program = paced::program("steps=1000000");
    program.env(paced::FAIL_AT, "2");
    let hosts = [0, 1].map(|node| cluster.start(node, &program));
    let [first, second] = hosts.map(|host| host.finish().failed(1, "rank 1 exited with code 1"));
    assert!(second.stderr.contains("it has a mistake") && !first.stderr.contains("regrouping"));
}

#[test]
fn a_newcomer_with_other_settings_is_turned_away_and_the_job_goes_on() {
    let cluster = Cluster::on_loopback("-n 1 --nodes 1:3");
    let program = paced::program("steps=1000000");
    let [master, other, lost] = [0, 1, 2].map(|node| cluster.start(node, &program));
    cluster.wait_for_steps(&[&master]);
    drop(lost);
    let mistakes =
        [("seed=1", "`seed` is 0"), ("data=absent", "absent"), ("", "cannot read its data")];
    for (words, reason) in mistakes {
        let mut program = paced::program(&format!("steps=1000000 {words}"));
        let newcomer = cluster.start(2, program.env(paced::FAIL_AT, "joining"));
        let newcomer = newcomer.finish().failed(1, "rank 2 exited with code 1");
        assert!(newcomer.stderr.contains(reason), "{newcomer:#?}");
        cluster.wait_for_steps(&[&master]);
    }
    stop_and_compare(&cluster, vec![master, other], "");
}
