//! The launcher and whole runs, in the forms that macOS uses.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{
    DISTKIT, Running, distkit, finish, run_script, send, state, wait_until, with_variables,
};
use crate::training::{TRAIN, undisturbed_hash, write_text};

fn portable(command: Command) -> Command {
    with_variables(command, "DISTKIT_TEST_PORTABLE=1")
}

/// The files of the Unix sockets that `pid` holds.
fn socket_files(pid: i32) -> Vec<PathBuf> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let held: Vec<_> = files.flat_map(|file| fs::read_link(file.path())).collect();
    let table = fs::read_to_string("/proc/net/unix").unwrap();
    let file = |line: &str| {
        let [inode, path] = line.split_whitespace().skip(6).collect::<Vec<_>>()[..] else {
            return None;
        };
        let is_held = held.contains(&format!("socket:[{inode}]").into());
        (is_held && path.starts_with('/')).then(|| path.into())
    };
    table.lines().filter_map(file).collect()
}

#[test]
fn the_launchers_own_tests_pass() {
    let tests = [
        "one_host::a_job_that_succeeds_leaves_nothing_running",
        "one_host::the_first_failure_is_reported_and_the_rest_are_ended",
        "signals::a_killed_launcher_leaves_no_orphans",
        "signals::a_signal_reaches_each_rank_once_and_allows_no_restart",
        "signals::the_ranks_stop_and_continue_with_the_launcher",
    ];
    let mut again = portable(Command::new(std::env::current_exe().unwrap()));
    let ended = finish(again.arg("--exact").args(tests)).succeeded();
    assert!(ended.stdout.contains(&format!("ok. {} passed", tests.len())), "{ended:?}");
}

#[test]
fn a_stopped_rank_is_not_taken_for_one_that_has_ended() {
    let script = "test $DISTKIT_GENERATION = 1 || kill -s STOP $$";
    let mut command = portable(run_script("-n 1 --max-restarts 1 --heartbeat 0.5", script));
    assert!(finish(&mut command).succeeded().stderr.contains("rank 0 was stopped"));
}

#[test]
fn two_ranks_give_the_weights_of_one_process_with_or_without_our_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 5);
    let start = |options: &str, variables: &str| {
        let command = portable(distkit(&format!("{TRAIN} --steps 5 {options}")));
        Running::start(with_variables(command, variables).current_dir(folder.path()))
    };
    // With restarts, the ranks also connect to their launcher.
    let launched = start("--ranks 2 --max-restarts 1 --ckpt ckpt", "").finish().succeeded();
    assert_eq!(launched.json()["weights_hash"], expected);

    let job = folder.path().display();
    let as_under_mpirun = |rank| {
        format!(
            "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_SIZE=2 \
             OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={job}"
        )
    };
    let ranks = [0, 1].map(|rank| start("", &as_under_mpirun(rank)));
    let [first, _] = ranks.map(|rank| rank.finish().succeeded());
    assert_eq!(first.json()["weights_hash"], expected);
}

#[test]
fn a_job_that_is_killed_leaves_no_rank_and_no_file() {
    let folder = tempfile::tempdir().unwrap();
    write_text(folder.path());
    let script = format!("echo pid $$; exec {DISTKIT} {TRAIN} --steps 1000000 --log log");
    let job = Running::start(portable(run_script("-n 2", &script)).current_dir(folder.path()));
    let ranks = job.pids(2);
    let has_stepped = || folder.path().join("log").metadata().is_ok_and(|log| log.len() > 0);
    wait_until(|| job.output(), has_stepped);

    let files = [job.pid(), ranks[0], ranks[1]].map(socket_files);
    for own in &files {
        let parent = own.first().expect("a socket that is a file").parent().unwrap();
        assert_eq!(parent.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    }
    let maps = fs::read_to_string(format!("/proc/{}/maps", ranks[1])).unwrap();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    let is_unlinked = |line: &&str| line.contains("/distkit-") && line.ends_with("(deleted)");
    assert!(!shared.is_empty() && shared.iter().all(is_unlinked), "{maps}");

    send(job.pid(), Signal::KILL);
    wait_until(|| format!("{ranks:?} to end"), || ranks.iter().all(|&pid| state(pid).is_none()));
    wait_until(|| format!("{files:?} to go"), || !files.iter().flatten().any(|it| it.exists()));
}
