//! A run that diverges fails, keeps what was sound, and says how to go on.

use crate::{Ended, Workplace};

impl Workplace {
    /// Runs the command that a diverged run has suggested.
    fn follow(&self, failed: &Ended, more: &str) -> Ended {
        let mut lines = failed.stderr.lines().skip_while(|line| !line.contains("has diverged"));
        let command = lines.nth(1).unwrap_or_else(|| panic!("no command in {}", failed.stderr));
        self.shell(&format!("{command} {more}")).wait()
    }
}

#[test]
fn a_diverged_run_fails_and_the_command_that_it_suggests_trains_on() {
    for (precision, rest) in [
        ("f32", "--steps 200 --ckpt-every 10"),
        ("f32", "--steps 40 --ckpt-every 1 --ranks 2"),
        ("f32", "--steps 21 --ckpt-every 1 --ckpt-keep 1"),
        ("f32", "--steps 23"),
        ("f16", "--steps 200 --ckpt-every 1 --ckpt-keep 1"),
        ("f16", "--steps 30 --ckpt-every 3 --ranks 2 --stages 2"),
        ("bf16", "--steps 30 --ckpt-every 7 --ranks 2 --backend memory --zero 3"),
    ] {
        let place = Workplace::new();
        let common = format!("--optimizer sgd --precision {precision} --ckpt run --export out");
        let good = place.report(&format!("{common} --lr 0.1 --steps 20"));
        let exported = place.contents("out");

        let failed = place.start(&format!("{common} --clip 0 --lr 1000 --json {rest}")).wait();
        failed.assert_failed("step 20 in run is sound");
        assert_eq!(failed.stderr.matches("error: training has diverged").count(), 1, "{rest}");
        assert_eq!(place.saved("run").last(), Some(&20), "{rest}");
        assert!(place.contents("out") == exported, "{rest}");

        let ended = place.follow(&failed, "");
        assert!(ended.stderr.contains("resuming after step 20"), "{}", ended.stderr);
        let loss = |report: serde_json::Value| report["val_loss"].as_f64().unwrap();
        assert!(loss(ended.report()) < loss(good), "{rest}");
    }
}

#[test]
fn a_loss_that_explodes_and_stays_finite_is_a_divergence_too() {
    let place = Workplace::new();
    let failed = place.start("--lr=10 --steps 1000 --ckpt run --ckpt-every 2 --export out").wait();
    failed
        .assert_failed("the loss was not below 11.1 in 51 steps in a row; step 0 in run is sound");
    assert!(place.contents("out").is_empty());

    let failed = place.start("--lr=10 --steps 10 --ckpt run").wait();
    let followed = place.follow(&failed, "--json").report();
    assert_eq!(followed["weights_hash"], place.hash("--steps 10"));
}

#[test]
fn workers_that_run_ahead_of_their_servers_agree_that_they_have_diverged() {
    let words = "--ranks 3 --sync server --staleness 2 --lr 1e30 --optimizer sgd --clip 0";
    Workplace::new().start(words).wait().assert_failed("training has diverged");
}

#[test]
fn steps_that_only_the_loss_scale_skips_are_no_divergence() {
    let place = Workplace::new();
    std::fs::write(place.path("high.toml"), "scaler.initial-scale = 4294967296").unwrap();
    let report = place.report("--precision f16 --config high.toml --steps 6 --ckpt run");
    assert_eq!(report["skipped_steps"], 6);
    assert_eq!(place.saved("run"), [0, 6]);
}
