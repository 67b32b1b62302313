//! A disk that fills, or a reader that leaves, never costs the weights.

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::{Running, TRAIN, Workplace, signal, wait_until};

impl Workplace {
    /// Starts a run to which a limit on its files' size is what a full disk is: a failed write.
    fn start_on_a_small_disk(&self, words: &str) -> Running {
        self.shell(&format!("trap '' XFSZ; exec \"$0\" {TRAIN} --steps 1000000 {words}"))
    }
}

impl Running {
    fn limit_files(&self, bytes: Option<u64>) {
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Pid::from_raw(self.child.id() as i32), Resource::Fsize, limit).unwrap();
    }

    /// Ends the run with SIGTERM, and returns the step that it says it has saved.
    fn interrupt(self) -> u64 {
        signal(self.child.id(), Signal::TERM);
        let ended = self.wait();
        assert_eq!(ended.code, Some(143), "{}", ended.stderr);
        let (_, rest) = ended.stderr.split_once("interrupted after step ").unwrap();
        rest.split_once(": saved").unwrap().0.parse().unwrap()
    }
}

#[test]
fn a_failed_background_save_is_reported_and_the_last_save_is_still_made() {
    let place = Workplace::new();
    let running = place.start_on_a_small_disk("--ckpt run --ckpt-every 50");
    wait_until("it trains", || running.stderr().contains("training "));
    running.limit_files(Some(16 << 10));
    wait_until("it says so", || running.stderr().contains("File too large"));
    running.limit_files(None);
    let reached = running.interrupt();
    assert_eq!(place.saved("run").last(), Some(&reached));
}

#[test]
fn a_log_whose_disk_fills_keeps_whole_lines_and_the_run_goes_on() {
    let place = Workplace::new();
    let running = place.start_on_a_small_disk("--ckpt run --log log");
    wait_until("it trains", || place.logged() >= 20);
    running.limit_files(Some(place.path("log").metadata().unwrap().len() + 1001));
    wait_until("it says so", || running.stderr().contains("File too large"));
    running.limit_files(None);
    let logged = place.logged();
    wait_until("it logs again", || place.logged() > logged + 1);
    assert_eq!(running.stderr().matches("warning: ").count(), 1);
    let reached = running.interrupt();
    let steps = place.log("step");
    assert!(steps.is_sorted_by(|a, b| a < b) && steps.last() == Some(&(reached as f64)));
}

#[test]
fn a_log_and_a_trace_that_take_nothing_cost_only_themselves() {
    let place = Workplace::new();
    place.report("--steps 3 --export expected");
    let ended =
        place.start("--steps 3 --ranks 2 --log /dev/full --trace /dev/full --export out").wait();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    assert_eq!(ended.stderr.matches("warning: /dev/full: No space").count(), 2, "{}", ended.stderr);
    let weights = |folder| std::fs::read(place.path(folder).join("model.safetensors")).unwrap();
    assert!(weights("out") == weights("expected"));
}

#[test]
fn a_closed_standard_error_is_no_panic() {
    let place = Workplace::new();
    for (words, code) in [("--ckpt a", 0), ("--ckpt b --ranks 2", 0), ("--ckpt text.txt", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_distkit"));
        command.args(format!("{TRAIN} --steps 3 --json {words}").split_whitespace());
        let ended = command.current_dir(&place.0).stderr(writer).output().unwrap();
        assert_eq!(ended.status.code(), Some(code), "{words}");
    }
    assert_eq!([place.saved("a"), place.saved("b")], [[0, 3]; 2]);
}

#[test]
fn a_pipe_with_no_reader_is_refused_and_standard_output_takes_a_log() {
    let place = Workplace::new();
    place.shell("mkfifo pipe").wait();
    place.start("--log pipe").wait().assert_failed("pipe: nothing is reading from it");
    let ended = place.start("--steps 3 --json --log /dev/stdout").wait();
    assert_eq!(ended.stdout.lines().filter(|line| line.starts_with("{\"step\":")).count(), 3);
}
