//! However a run is stopped and resumed, it ends with the weights of one that never was.

use std::time::Duration;

use dist_core::RandomKey;
use rustix::process::Signal;

use crate::{Running, TRAIN, Workplace, signal, wait_until};

impl Running {
    /// The launcher's children that are ranks.
    fn ranks(&self) -> Vec<u32> {
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        let children = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
        let is_rank = |pid: &u32| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment
                .split(|&byte| byte == 0)
                .any(|variable| variable.starts_with(b"LOCAL_RANK="))
        };
        children
            .collect::<String>()
            .split_whitespace()
            .map(|pid| pid.parse().unwrap())
            .filter(is_rank)
            .collect()
    }
}

#[test]
fn fifteen_steps_on_two_ranks_ten_on_three_and_fifteen_on_one_are_forty() {
    let place = Workplace::new();
    let straight = place.report("--steps 40");
    place.report("--ckpt run --steps 15 --ranks 2");
    place.report("--ckpt run --steps 25 --ranks 3 --zero 3");
    let resumed = place.report("--ckpt run --steps 40 --log log");
    assert_eq!(place.logged(), 15);
    let again = place.report("--ckpt run --steps 40 --ranks 2 --stages 2");
    for field in ["weights_hash", "loss", "val_loss", "steps"] {
        assert_eq!([&resumed[field], &again[field]], [&straight[field]; 2], "{field}");
    }
}

#[test]
fn ranks_killed_at_random_moments_lose_nothing() {
    const KILLS: u64 = 6;
    let (place, key) = (Workplace::new(), RandomKey::new(4));
    // With a save at every step, nearly every kill lands inside one.
    let running = place.start("--json --steps 200 --ranks 3 --zero 1 --ckpt run --ckpt-every 1 --max-restarts 20 --log log");
    let mut dead = Vec::new();
    let mut reached = Vec::new();
    for kill in 0..KILLS {
        wait_until("a new rank starts", || {
            running.ranks().iter().filter(|pid| !dead.contains(*pid)).count() == 3
        });
        // One kill comes while the ranks still regroup and resume.
        let logged =
            place.logged() + if kill == 2 { 0 } else { 1 + key.at(0).below(kill, 4) as usize };
        wait_until("they take a few steps", || place.logged() >= logged);
        std::thread::sleep(Duration::from_micros(key.at(1).below(kill, 5000)));
        let victim = running.ranks()[key.at(2).below(kill, 3) as usize];
        signal(victim, Signal::KILL);
        dead.push(victim);
        reached.push(place.logged());
    }
    let ended = running.wait();
    let mut resumes =
        ended.stderr.lines().filter_map(|line| line.split_once("resuming after step "));
    let last_resume: usize = resumes.next_back().unwrap().1.parse().unwrap();
    assert!(
        last_resume + 3 >= reached[KILLS as usize - 1],
        "only the steps since a checkpoint are repeated"
    );
    let report = ended.report();
    assert_eq!(report["restarts"], KILLS);
    assert_eq!(report["weights_hash"], place.hash("--steps 200"));
    assert_eq!(place.log("step"), Vec::from_iter((1..=200).map(f64::from)));
}

#[test]
fn a_resume_from_an_earlier_step_logs_each_step_once() {
    let place = Workplace::new();
    place.report("--steps 3 --seed 5 --log log");
    place.report("--steps 20 --ckpt run --ckpt-every 10 --log log");
    let losses = place.log("loss");
    std::fs::remove_dir_all(place.path("run/step-00000020")).unwrap();
    let log = std::fs::read(place.path("log")).unwrap();
    std::fs::write(place.path("log"), [&log[..], b"{\"step\":21,\"sec"].concat()).unwrap();
    place.report("--steps 22 --ckpt run --log log --ranks 2");
    assert_eq!(place.log("step"), Vec::from_iter((1..=3).chain(1..=22).map(f64::from)));
    assert_eq!(place.log("loss")[..23], losses);
}

#[test]
fn a_resume_leaves_the_lines_of_another_run() {
    let place = Workplace::new();
    place.report("--steps 2 --ckpt run");
    place.report("--steps 5 --seed 5 --log log");
    place.report("--steps 3 --ckpt run --log log");
    assert_eq!(place.log("step"), [1.0, 2.0, 3.0, 4.0, 5.0, 3.0]);
}

#[test]
fn the_ranks_that_it_starts_go_by_the_variable_for_the_heartbeat() {
    let place = Workplace::new();
    let words = "--steps 1000000 --ranks 2 --log log";
    let running = place.shell(&format!("DISTKIT_HEARTBEAT=600 exec \"$0\" {TRAIN} {words}"));
    wait_until("it trains", || place.logged() >= 1);
    let variables = std::fs::read(format!("/proc/{}/environ", running.ranks()[1])).unwrap();
    signal(running.child.id(), Signal::TERM);
    running.wait();
    assert!(variables.split(|&byte| byte == 0).any(|it| it == b"DISTKIT_HEARTBEAT=600"));
}

#[test]
fn a_rank_that_hangs_is_named_and_replaced_with_no_checkpoint() {
    let place = Workplace::new();
    let running =
        place.start("--json --steps 150 --ranks 2 --max-restarts 3 --heartbeat 2 --log log");
    wait_until("it trains", || place.logged() >= 3);
    signal(running.ranks()[1], Signal::STOP);
    let ended = running.wait();
    assert!(
        ended.stderr.contains("heartbeat") || ended.stderr.contains("stopped"),
        "{}",
        ended.stderr
    );
    assert!(ended.report()["restarts"].as_u64() >= Some(1));
    assert!(ended.stderr.contains("going on after step"), "{}", ended.stderr);
    assert_eq!(ended.report()["weights_hash"], place.hash("--steps 150"));
}

#[test]
fn nohup_keeps_a_run_going_and_a_second_warning_does_not_cut_its_save_short() {
    let place = Workplace::new();
    let running =
        place.shell(&format!("exec nohup \"$0\" {TRAIN} --steps 1000000 --ckpt run --log log"));
    wait_until("it trains", || place.logged() >= 3);
    signal(running.child.id(), Signal::HUP);
    let logged = place.logged();
    wait_until("it goes on", || place.logged() >= logged + 5);
    [Signal::USR1, Signal::TERM].into_iter().for_each(|it| signal(running.child.id(), it));
    running.wait();
    assert_eq!(place.saved("run"), [0, place.logged() as u64]);
}

#[test]
fn every_signal_that_asks_for_an_end_saves_the_step_reached() {
    for (stop, layout, code) in [
        (Signal::TERM, "--ranks 2", 143),
        (Signal::INT, "--ranks 2", 130),
        (Signal::INT, "", 130),
        (Signal::HUP, "", 129),
        (Signal::HUP, "--ranks 2", 129),
        (Signal::QUIT, "--ranks 2", 131),
        (Signal::USR1, "--ranks 2 --backend memory", 138),
        (Signal::USR1, "--ranks 2 --max-restarts 3", 138),
        (Signal::USR2, "", 140),
        (Signal::XCPU, "--ranks 2", 152),
    ] {
        let place = Workplace::new();
        let running = place.start(&format!("--steps 1000000 {layout} --ckpt run --log log"));
        wait_until("it trains", || place.logged() >= 3);
        signal(running.child.id(), stop);
        let (ended, reached) = (running.wait(), place.logged());
        assert!(
            ended.stderr.contains(&format!("interrupted after step {reached}: saved in run")),
            "{}",
            ended.stderr
        );
        assert_eq!(ended.code, Some(code));
        let steps = format!("--steps {}", reached + 2);
        assert_eq!(place.hash(&format!("{steps} --ckpt run --log log")), place.hash(&steps));
        assert_eq!(place.logged(), reached + 2);
    }
}

#[test]
fn a_damaged_checkpoint_is_passed_over_with_a_warning() {
    let place = Workplace::new();
    place.report("--steps 6 --ranks 2 --ckpt run --ckpt-every 3");
    let entries = |folder| std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
    let newest = entries(place.path("run")).filter(|path| path.is_dir()).max().unwrap();
    let shard = entries(newest).max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let mut bytes = std::fs::read(&shard).unwrap();
    bytes[1000] ^= 1;
    std::fs::write(shard, bytes).unwrap();
    let ended = place.start("--json --steps 8 --ranks 3 --ckpt run").wait();
    assert!(
        ended.stderr.contains("warning: ") && ended.stderr.contains("resuming after step 3"),
        "{}",
        ended.stderr
    );
    assert_eq!(ended.report()["weights_hash"], place.hash("--steps 8"));
}

#[test]
fn another_model_or_other_data_is_refused_by_name() {
    let place = Workplace::new();
    let saved = place.hash("--steps 2 --ckpt run");
    let refused = |words: &str, expected: &str| {
        let ended = place.start(&format!("--steps 4 --ckpt run {words}")).wait();
        assert!(ended.code == Some(1) && ended.stderr.contains(expected), "{}", ended.stderr);
    };
    refused("--heads 2", "the checkpoint is of another run: `heads` is 4 there and 2 here");
    refused("--seed 1 --ranks 2", "`seed` is 0 there and 1 here");
    let text = std::fs::read_to_string(place.path("text.txt")).unwrap();
    std::fs::write(place.path("text.txt"), text.replacen("is", "IS", 1)).unwrap();
    refused("", "`data` is");
    std::fs::write(place.path("text.txt"), text).unwrap();
    assert_eq!(place.hash("--steps 2 --ckpt run"), saved);
}
