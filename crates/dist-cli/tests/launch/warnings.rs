//! A scheduler's warnings, signals that were ignored at the start, and output that nobody reads.

use rustix::process::Signal;

use crate::harness::{Running, finish, run_script, send, shell};
use crate::several_hosts::Master;

/// Rank 0 is done at once. The others save for longer than they would be given after a failure.
const SAVES_AND_EXITS: &str = "trap 'asked=1' USR1
    test $DISTKIT_GENERATION = 0 || exit 99
    echo pid $$
    until [ $asked ]; do sleep 0.05; done
    trap '' USR1
    test $RANK = 0 || sleep 6
    echo saved
    exit 138";

#[test]
fn ranks_that_end_on_a_warning_finish_their_save_on_every_host_and_do_not_restart() {
    let master = Master::new();
    let options = "-n 2 --nodes 2 --max-restarts 1";
    let hosts = [0, 1].map(|node| master.start(node, options, SAVES_AND_EXITS));
    hosts.iter().for_each(|host| drop(host.pids(2)));
    send(hosts[0].pid(), Signal::USR1);
    for host in hosts {
        let host = host.finish().failed(138, "ended by SIGUSR1");
        assert_eq!(host.stdout.matches("saved").count(), 2, "{host:#?}");
    }
}

#[test]
fn a_rank_under_a_shell_that_dies_of_the_warning_finishes_its_save() {
    let mut command = run_script("-n 1 --max-restarts 1", "RANK=1 sh -c \"$SAVER\"; true");
    let job = Running::start(command.env("SAVER", SAVES_AND_EXITS));
    job.pids(1);
    send(job.pid(), Signal::USR1);
    assert!(job.finish().failed(138, "ended by SIGUSR1").stdout.ends_with("saved\n"));
}

#[test]
fn a_rank_that_goes_on_after_a_warning_outlasts_the_grace_and_is_restarted_if_killed() {
    let script = "test $DISTKIT_GENERATION = 1 && echo again && exit
        trap 'asked=1' USR2
        echo pid $$
        until [ $asked ]; do sleep 0.05; done
        sleep 1; echo still here; kill -s KILL $$";
    let job = Running::start(&mut run_script("-n 1 --max-restarts 1 --grace 0.2", script));
    job.pids(1);
    send(job.pid(), Signal::USR2);
    assert!(job.finish().succeeded().stdout.ends_with("still here\n[rank 0] again\n"));
}

#[test]
fn a_limit_on_processor_time_leaves_over_ten_seconds_to_save() {
    let script = "trap 'asked=1' XCPU; ulimit -c 0; echo pid $$
        until [ $asked ]; do sleep 0.05; done
        sleep 11; echo saved; exit 152";
    let job = Running::start(&mut run_script("-n 1 --max-restarts 1", script));
    job.pids(1);
    send(job.pid(), Signal::XCPU);
    assert!(job.finish().failed(152, "ended by SIGXCPU").stdout.ends_with("saved\n"));
}

#[test]
fn a_signal_that_was_ignored_at_the_start_stays_ignored() {
    for name in ["HUP", "INT", "QUIT", "USR1"] {
        let rank = format!("kill -s {name} $PPID $$; sleep 0.3; echo alive");
        let job =
            finish(&mut shell(&format!("trap '' {name}; exec $0 run -n 1 -- sh -c '{rank}'")));
        assert_eq!(job.succeeded().stdout, "[rank 0] alive\n", "{name}");
    }
}

#[test]
fn ranks_go_on_when_the_launchers_output_has_lost_its_reader() {
    for options in ["", "--no-prefix"] {
        let rank = "seq 100000 && seq 100000 >&2";
        let run = format!("$0 run -n 2 {options} -- sh -c '{rank}' 2>&1");
        let job = finish(&mut shell(&format!("{{ {run}; echo code $? >&2; }} | true")));
        assert_eq!(job.stderr, "code 0\n", "{options}");
    }
}
