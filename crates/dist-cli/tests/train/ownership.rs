//! A folder of checkpoints belongs to one living job, and one step of it to none.

use rustix::process::Signal;

use crate::{Workplace, signal, wait_until};

#[test]
fn a_second_job_is_refused_at_its_start_and_a_dead_jobs_folder_is_free() {
    let place = Workplace::new();
    let first = place.start("--steps 1000000 --ckpt run --log log");
    wait_until("it trains", || place.logged() >= 3);
    // Stopped, it still lives, and its log stands still for the comparison.
    signal(first.child.id(), Signal::STOP);
    for layout in ["", "--ranks 2"] {
        let second = place.start(&format!("--steps 2 --lr 0.01 --ckpt run --log log {layout}"));
        second.wait().assert_failed("another job is saving there");
        assert!(place.saved("run") == [0] && place.logged() >= 3);
    }
    place.start("--steps 2 --log log").wait().assert_failed("another job is writing to it");

    drop(first);
    assert_eq!(place.hash("--steps 2 --ckpt run --log log"), place.hash("--steps 2"));
    assert_eq!(place.log("step"), [1.0, 2.0]);
}

#[test]
fn one_step_or_a_copy_of_it_is_refused_as_the_folder_and_left_untouched() {
    let place = Workplace::new();
    place.report("--steps 20 --ckpt run");
    place.shell("cp -r run/step-00000020 best").wait();
    let before = place.contents(".");
    for folder in ["run/step-00000020", "best", "best/inner"] {
        place
            .start(&format!("--steps 30 --ckpt {folder}"))
            .wait()
            .assert_failed("one step of a run");
    }
    assert!(place.contents(".") == before);
}
