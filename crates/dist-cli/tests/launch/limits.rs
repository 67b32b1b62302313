//! Jobs under `ulimit`.

use crate::harness::{DISTKIT, finish, run_script, shell};
use crate::training::{TRAIN, write_text};

#[test]
fn a_rank_with_no_room_for_shared_memory_says_that_memory_ran_out() {
    let script = format!(
        "test $RANK = 0 || ulimit -v 200000
        exec {DISTKIT} bench --bytes 256MiB --group-buffers --iterations 1"
    );
    let job = finish(&mut run_script("-n 2", &script)).failed(1, "rank 1 exited");
    let cause = job.stderr.lines().find(|line| line.starts_with("[rank 1] error"));
    assert!(cause.is_some_and(|line| line.contains("out of memory")), "{job:#?}");
}

#[test]
fn sixty_four_threads_save_and_resume_with_the_usual_limit_on_open_files() {
    let folder = tempfile::tempdir().unwrap();
    write_text(folder.path());
    let train = |options: &str| {
        let train = TRAIN.replace("--batch 16", "--batch 64");
        let mut command = shell(&format!("ulimit -n 1024; exec $0 {train} {options}"));
        finish(command.current_dir(folder.path())).succeeded()
    };
    let threads = "--backend memory --ranks 64 --ckpt saved";
    train(&format!("{threads} --zero 3 --steps 1"));
    let resumed = train(&format!("{threads} --steps 2"));
    assert!(!resumed.stderr.contains("step 1/2"), "{resumed:#?}");
    assert_eq!(resumed.json()["weights_hash"], train("--steps 2").json()["weights_hash"]);
}

#[test]
fn a_launcher_raises_a_limit_on_open_files_that_its_ranks_would_pass() {
    finish(&mut shell("ulimit -S -n 32; exec $0 run -n 24 -- sleep 1")).succeeded();
}
