//! `distkit train`, as real processes.

mod chat;
mod data;
mod divergence;
mod groups;
mod layouts;
mod mistakes;
mod ownership;
mod paths;
mod recovery;
mod released;
mod sampling;
mod schedule;
#[cfg(target_os = "linux")]
mod side_outputs;
mod store;

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(120);
/// A small GPT with dropout, on batches whose last micro-batch is short.
const TRAIN: &str =
    "train --data text.txt --layers 2 --width 16 --context 8 --dropout 0.1 --batch 14 --timeout 60";

/// A folder with `text.txt` in it, in which commands run.
struct Workplace(tempfile::TempDir);

struct Running {
    child: Child,
    outputs: [tempfile::NamedTempFile; 2],
}

struct Ended {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

impl Workplace {
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        let text: String = (0..300).map(|n| format!("{n} squared is {}.\n", n * n)).collect();
        std::fs::write(place.path("text.txt"), text).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn start_exactly(&self, words: &str) -> Running {
        self.spawn(Command::new(env!("CARGO_BIN_EXE_distkit")).args(words.split_whitespace()))
    }

    /// Runs a shell script, in which `$0` is `distkit`.
    fn shell(&self, script: &str) -> Running {
        self.spawn(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_distkit")]))
    }

    fn spawn(&self, command: &mut Command) -> Running {
        let outputs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [stdout, stderr] =
            [0, 1].map(|index| File::options().append(true).open(&outputs[index]).unwrap());
        command.env("HF_HUB_OFFLINE", "1").current_dir(&self.0).stdin(Stdio::null());
        Running { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), outputs }
    }

    fn start(&self, words: &str) -> Running {
        self.start_exactly(&format!("{TRAIN} {words}"))
    }

    /// The steps that are committed in a folder of checkpoints.
    fn saved(&self, folder: &str) -> Vec<u64> {
        dist_ckpt::Directory::new(self.path(folder)).steps().unwrap()
    }

    /// The lines of the file `log` so far.
    fn logged(&self) -> usize {
        std::fs::read_to_string(self.path("log")).map_or(0, |log| log.lines().count())
    }

    /// A field of each of those lines.
    fn log(&self, field: &str) -> Vec<f64> {
        let log = std::fs::read_to_string(self.path("log")).unwrap();
        log.lines()
            .map(|line| line.parse::<Value>().expect(line)[field].as_f64().unwrap())
            .collect()
    }

    /// Every file under a path, with its bytes.
    fn contents(&self, name: &str) -> Vec<(String, Vec<u8>)> {
        let Ok(entries) = self.path(name).read_dir() else {
            return Vec::from_iter(std::fs::read(self.path(name)).map(|it| (name.to_owned(), it)));
        };
        let names = entries.map(|entry| format!("{name}/{}", entry.unwrap().file_name().display()));
        let mut all: Vec<_> = names.flat_map(|name| self.contents(&name)).collect();
        all.sort();
        all
    }

    #[track_caller]
    fn report(&self, words: &str) -> Value {
        self.start(&format!("--json {words}")).wait().report()
    }

    #[track_caller]
    fn assert_mistake(&self, words: &str, code: i32, expected: &str) {
        let ended = self.start_exactly(words).wait();
        let line = ended.stderr.trim_end();
        assert!(
            line.starts_with("error: ") && line.contains(expected) && !line.contains('\n'),
            "{words}: {line}"
        );
        assert_eq!((ended.code, &ended.stdout[..]), (Some(code), ""), "{words}");
    }

    #[track_caller]
    fn hash(&self, words: &str) -> Value {
        self.report(words)["weights_hash"].take()
    }
}

impl Running {
    #[cfg(target_os = "linux")]
    fn stderr(&self) -> String {
        std::fs::read_to_string(&self.outputs[1]).unwrap()
    }

    fn wait(mut self) -> Ended {
        wait_until("distkit ends", || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] =
            [0, 1].map(|index| std::fs::read_to_string(&self.outputs[index]).unwrap());
        Ended { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    fn assert_failed(&self, expected: &str) {
        assert!(self.code == Some(1) && self.stderr.contains(expected), "{}", self.stderr);
    }

    #[track_caller]
    fn report(&self) -> Value {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        let report: Value = serde_json::from_str(self.stdout.lines().last().unwrap()).unwrap();
        assert_eq!(report["weights_hash"].as_str().map(str::len), Some(64));
        report
    }
}
