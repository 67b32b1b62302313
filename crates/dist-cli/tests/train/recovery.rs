//! However a run is stopped and resumed, it ends with the weights of one that never was.

use std::time::Duration;

use dist_core::RandomKey;
use rustix::process::{Pid, Signal, kill_process};

use crate::{Running, Workplace, wait_until};

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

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

impl Workplace {
    /// Steps logged so far, repeated ones too.
    fn logged(&self) -> usize {
        std::fs::read_to_string(self.path("log")).map_or(0, |log| log.lines().count())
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
    for kill in 0..KILLS {
        wait_until("new ranks start", || {
            running.ranks().iter().filter(|pid| !dead.contains(*pid)).count() == 3
        });
        // One kill comes while the ranks still start and resume.
        let logged =
            place.logged() + if kill == 2 { 0 } else { 1 + key.at(0).below(kill, 4) as usize };
        wait_until("they take a few steps", || place.logged() >= logged);
        std::thread::sleep(Duration::from_micros(key.at(1).below(kill, 5000)));
        dead = running.ranks();
        signal(dead[key.at(2).below(kill, 3) as usize], Signal::KILL);
    }
    let report = running.wait().report();
    assert_eq!(report["restarts"], KILLS);
    assert_eq!(report["weights_hash"], place.hash("--steps 200"));
    assert!(
        place.logged() <= 200 + 3 * KILLS as usize,
        "only the steps since a checkpoint are repeated"
    );
}

#[test]
fn a_rank_that_hangs_is_named_and_replaced() {
    let place = Workplace::new();
    let running = place.start("--json --steps 150 --ranks 2 --ckpt run --ckpt-every 2 --max-restarts 3 --heartbeat 2 --log log");
    wait_until("it trains", || place.logged() >= 3);
    signal(running.ranks()[1], Signal::STOP);
    let ended = running.wait();
    assert!(
        ended.stderr.contains("heartbeat") || ended.stderr.contains("stopped"),
        "{}",
        ended.stderr
    );
    assert!(ended.report()["restarts"].as_u64() >= Some(1));
    assert_eq!(ended.report()["weights_hash"], place.hash("--steps 150"));
}

#[test]
fn sigterm_and_ctrl_c_save_the_step_reached() {
    for (stop, ranks, code) in
        [(Signal::TERM, 2, 143), (Signal::INT, 2, 130), (Signal::INT, 1, 130)]
    {
        let place = Workplace::new();
        let running = place.start(&format!("--steps 1000000 --ranks {ranks} --ckpt run --log log"));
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
