//! `distkit run` with shell scripts for ranks: variables, output, failures and restarts.

use std::collections::HashSet;
use std::net::TcpListener;

use rustix::process::Signal;

use crate::harness::{Running, distkit, finish, run_script, send, state};

#[test]
fn ranks_get_torchruns_variables_and_a_prefix() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR
        printf 'no newline' >&2";
    let job = finish(&mut run_script("-n 2", script)).succeeded();
    assert_eq!(
        job.sorted_lines(),
        ["[rank 0] 0 0 2 2 0 127.0.0.1", "[rank 1] 1 1 2 2 0 127.0.0.1"]
    );
    assert!(job.stderr.contains("[rank 1] no newline\n"), "{job:?}");
    let plain = finish(&mut run_script("-n 2 --no-prefix", "echo $RANK")).succeeded();
    assert_eq!(plain.sorted_lines(), ["0", "1"]);
}

#[test]
fn ranks_share_the_cores_unless_told_otherwise() {
    let mut job = run_script("-n 2 --no-prefix", "echo $OMP_NUM_THREADS $RAYON_NUM_THREADS");
    job.env_remove("OMP_NUM_THREADS").env_remove("RAYON_NUM_THREADS");
    let half = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
    assert_eq!(finish(&mut job).succeeded().sorted_lines(), [&format!("1 {half}"); 2]);
    assert_eq!(finish(job.env("RAYON_NUM_THREADS", "77")).succeeded().sorted_lines(), ["1 77"; 2]);
}

#[test]
fn lines_are_neither_mixed_nor_lost() {
    let job = finish(&mut run_script("-n 3", "seq -f \"$RANK %g\" 50000")).succeeded();
    for rank in 0..3 {
        let prefix = format!("[rank {rank}] {rank} ");
        let numbers = job.stdout.lines().filter_map(|line| line.strip_prefix(&prefix));
        assert!(numbers.map(|number| number.parse::<u32>().unwrap()).eq(1..=50_000));
    }
}

#[test]
fn rank_zero_can_listen_on_the_port_that_the_launcher_holds() {
    let job = Running::start(&mut run_script("-n 1", "echo port $MASTER_PORT; sleep 100"));
    let port: u16 = job.wait_for(1, "port ")[0].parse().unwrap();
    let sockets = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::STREAM,
        None,
    );
    let address = std::net::SocketAddr::from(([127, 0, 0, 1], port));
    assert_eq!(rustix::net::bind(sockets.unwrap(), &address), Err(rustix::io::Errno::ADDRINUSE));
    TcpListener::bind(address).unwrap();
}

#[test]
fn the_first_failure_is_reported_and_the_rest_are_ended() {
    let script = "case $RANK in
        0) trap '' TERM; sleep 100 & echo pid $!; wait ;;
        1) sleep 0.3; exit 7 ;;
        2) trap 'exit 9' TERM; sleep 100 & echo pid $!; wait ;;
    esac";
    let job = Running::start(&mut run_script("-n 3 --grace 0.2", script));
    let grandchildren = job.pids(2);
    job.finish().failed(7, "rank 1 exited with code 7");
    assert!(grandchildren.into_iter().all(|pid| state(pid).is_none()));
    finish(&mut run_script("-n 1", "kill -s SEGV $$")).failed(139, "rank 0 was killed by SIGSEGV");
}

#[test]
fn a_job_that_succeeds_leaves_nothing_running() {
    let job = Running::start(&mut run_script("-n 1", "setsid sleep 100 & echo pid $!"));
    let daemon = job.pids(1)[0];
    job.finish().succeeded();
    assert_eq!(state(daemon), None);
}

#[test]
fn each_attempt_has_its_own_generation_port_and_secret() {
    let script = "echo $DISTKIT_GENERATION $MASTER_PORT $DISTKIT_SECRET
        test $RANK = 0 -o $TORCHELASTIC_RESTART_COUNT = 2";
    let job = finish(&mut run_script("-n 2 --max-restarts 5 --no-prefix", script)).succeeded();
    assert!(job.stderr.contains("rank 1 exited with code 1; restart 2 of 5"), "{job:?}");
    let lines: Vec<Vec<_>> = job.stdout.lines().map(|line| line.split(' ').collect()).collect();
    let distinct = |column: usize| lines.iter().map(|line| line[column]).collect::<HashSet<_>>();
    assert_eq!((lines.len(), distinct(0).len(), distinct(2).len()), (6, 3, 3));
    assert!(lines[0] == lines[1] && lines[1][1] != lines[2][1], "{lines:?}");

    let job = finish(&mut run_script("-n 1 --max-restarts 2", "echo tried; exit 3"));
    assert_eq!(job.failed(3, "rank 0 exited with code 3").stdout.lines().count(), 3);
}

#[test]
fn a_lone_rank_that_stays_stopped_is_killed_and_restarted() {
    let script = "test $DISTKIT_GENERATION = 1 && exit; sleep 100 & echo pid $!; wait";
    let job = Running::start(&mut run_script("-n 1 --max-restarts 1 --heartbeat 0.5", script));
    let under_the_shell = job.pids(1)[0];
    send(under_the_shell, Signal::STOP);
    assert!(job.finish().succeeded().stderr.contains("rank 0 was stopped"));
    assert_eq!(state(under_the_shell), None);
}

#[test]
fn mistakes_get_one_line_and_no_restart() {
    for (words, code, message) in [
        ("run -n 0 -- true", 2, "1 to 4096 ranks, not 0"),
        ("run -n 2 --max-restarts 3 -- ./absent", 1, "cannot start ./absent as rank 0"),
    ] {
        let job = finish(&mut distkit(words)).failed(code, message);
        assert_eq!(job.stderr.lines().count(), 1, "{job:?}");
    }
    assert_eq!(finish(&mut distkit("run -n 1 --grace nan -- true")).code, Some(2));
}
