//! Ranks and launchers in containers, which here are namespaces from `unshare`.

use std::process::Command;

use crate::harness::{DISTKIT, Running, finish};
use crate::launchers::{BENCH, hydra, met};
use crate::several_hosts::Master;
use crate::training::{TRAIN, undisturbed_hash, write_text};

const OWN_PROCESS_IDS: &str = "--pid --fork --kill-child";

fn unshare(words: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(words.split_whitespace());
    command
}

#[test]
#[ignore = "system: needs root and MPICH"]
fn ranks_with_process_ids_of_their_own_train_together() {
    let folder = tempfile::tempdir().unwrap();
    let expected = undisturbed_hash(folder.path(), 2);
    // With another host name too, they are hosts of their own.
    for (name, backend) in [("same", "shm"), ("box$PMI_RANK", "tcp")] {
        let mut command =
            hydra(&format!("-n 2 unshare {OWN_PROCESS_IDS} --mount-proc --uts sh -c"));
        command.args([&format!("hostname {name} && $0 {TRAIN} --steps 2"), DISTKIT]);
        let job = finish(command.current_dir(folder.path())).succeeded();
        assert!(job.stderr.contains(&format!("on 2 ranks over {backend}")), "{job:#?}");
        assert_eq!(job.json()["weights_hash"], expected);
    }
}

#[test]
#[ignore = "system: needs root"]
fn launchers_with_process_ids_of_their_own_start_one_job() {
    for view_of_proc in ["--mount-proc", ""] {
        let master = Master::new();
        let [first, second] = [0, 1].map(|node| {
            let run = format!("run -n 1 --no-prefix --nodes 2 {}", master.options(node));
            let words =
                format!("{OWN_PROCESS_IDS} {view_of_proc} {DISTKIT} {run} -- {DISTKIT} {BENCH}");
            Running::start(&mut unshare(&words))
        });
        met(first.finish(), 2, "shm");
        second.finish().succeeded();
    }
}

/// The cgroup's files are made up, in a mount that only the command sees.
#[test]
#[ignore = "system: needs root"]
fn a_model_that_exceeds_the_cgroups_memory_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    write_text(folder.path());
    let version_2 = ("", "memory.max", "memory.current", "max");
    let version_1 =
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "9223372036854771712");
    for (controller, limit, usage, no_limit) in [version_2, version_1] {
        // As under Slurm, the limit is that of a cgroup further up. The host's swap is hidden.
        let script = format!(
            "set -e
            mount -t tmpfs none /sys/fs/cgroup
            sed '/^Swap/s/[0-9][0-9]*/0/' /proc/meminfo >meminfo
            mount --bind meminfo /proc/meminfo
            top=/sys/fs/cgroup/{controller}
            own=$top$(grep -m 1 -E ':memory:|^0::' /proc/self/cgroup | cut -d : -f 3)
            mkdir -p $own
            printf 'anon 0\\ntotal_rss 0\\n' >$own/memory.stat
            echo 0 | tee $own/{usage} >$top/{usage}
            echo {no_limit} >$own/{limit}
            echo 100000000 >$top/{limit}
            $0 train --data text --layers 4 --width 512 --context 16 --batch 1 --steps 1 --json"
        );
        let mut command = unshare("--mount sh -c");
        finish(command.args([&script, DISTKIT]).current_dir(folder.path()))
            .failed(1, "it may use 0.1 GB");
    }
}
