//! Signals to the launcher.

use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Running, run_script, send, state, wait_until};

/// Prints a line for each signal, and takes a while to "save" after the first.
const SAVER: &str = "trap 'echo got TERM; asked=1' TERM; trap 'echo got INT; asked=1' INT
    trap 'echo got USR1' USR1
    echo pid $$
    until [ $asked ]; do sleep 0.05; done
    for step in 1 2 3 4 5; do sleep 0.1; done
    echo saved";

#[test]
fn a_signal_reaches_each_rank_once_and_allows_no_restart() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT")] {
        let mut command =
            run_script("-n 2 --max-restarts 3 --grace 60", &format!("{SAVER}; exit 5"));
        let job = Running::start(command.process_group(0));
        job.pids(2);
        // To the whole group, as a terminal or `timeout` sends it.
        kill_process_group(Pid::from_raw(job.pid()).unwrap(), signal).unwrap();
        job.wait_for(2, "got");
        send(job.pid(), Signal::TERM);
        let stdout = job.finish().failed(5, "exited with code 5").stdout;
        let count = |text: &str| stdout.matches(text).count();
        assert_eq!([count("got"), count(name), count("saved"), count("pid")], [2; 4], "{stdout}");
    }
}

#[test]
fn a_rank_under_a_shell_keeps_its_grace_period_when_the_shell_dies() {
    let mut command = run_script("-n 1 --grace 60", "sh -c \"$SAVER\"; echo unreachable");
    let job = Running::start(command.env("SAVER", SAVER));
    job.pids(1);
    send(job.pid(), Signal::TERM);
    assert!(job.finish().failed(143, "ended by SIGTERM").stdout.ends_with("saved\n"));
}

#[test]
fn a_user_signal_is_passed_on_and_ranks_that_save_succeed() {
    let job = Running::start(&mut run_script("-n 2 --grace 60", SAVER));
    job.pids(2);
    send(job.pid(), Signal::USR1);
    job.wait_for(2, "got USR1");
    send(job.pid(), Signal::TERM);
    job.finish().succeeded();
}

const STUBBORN: &str = "trap '' TERM INT; sleep 1000 & echo pid $!; echo pid $$; wait";

#[test]
fn a_rank_that_ignores_the_signal_is_killed_after_the_grace_period() {
    let job = Running::start(&mut run_script("-n 2 --grace 0.3", STUBBORN));
    let pids = job.pids(4);
    send(job.pid(), Signal::TERM);
    assert!(job.finish().failed(143, "SIGTERM").stderr.contains("did not end within 300ms"));
    assert!(pids.into_iter().all(|pid| state(pid).is_none()));
}

#[test]
fn a_second_ctrl_c_does_not_wait() {
    let job = Running::start(&mut run_script("-n 1 --grace 1000", STUBBORN));
    job.pids(2);
    wait_until(
        || "the launcher to exit".into(),
        || {
            send(job.pid(), Signal::INT);
            state(job.pid()).is_none()
        },
    );
    job.finish().failed(130, "ended by SIGINT");
}

#[test]
fn a_killed_launcher_leaves_no_orphans() {
    let script = "trap '' TERM HUP
        env -i sleep 1000 & echo pid $!
        setsid sh -c 'sleep 1000 & echo pid $!' &
        echo pid $$; wait";
    let job = Running::start(run_script("-n 2", script).process_group(0));
    let pids = job.pids(6);
    kill_process_group(Pid::from_raw(job.pid()).unwrap(), Signal::KILL).unwrap();
    wait_until(|| format!("{pids:?} to end"), || pids.iter().all(|&pid| state(pid).is_none()));
}

#[test]
fn the_ranks_stop_and_continue_with_the_launcher() {
    let job = Running::start(&mut run_script("-n 1", "echo pid $$; exec sleep 1000"));
    let rank = job.pids(1)[0];
    send(job.pid(), Signal::TSTP);
    wait_until(|| "both to stop".into(), || [rank, job.pid()].map(state) == [Some('T'); 2]);
    send(job.pid(), Signal::CONT);
    wait_until(|| "the rank to continue".into(), || state(rank) == Some('S'));
}
