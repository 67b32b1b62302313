//! A running command whose output a test can wait for.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub(crate) const DISTKIT: &str = env!("CARGO_BIN_EXE_distkit");
/// Far more than anything takes: passing it means a hang.
const DEADLINE: Duration = Duration::from_secs(120);

/// `distkit` with arguments that hold no spaces.
pub(crate) fn distkit(words: &str) -> Command {
    let mut command = Command::new(DISTKIT);
    command.args(words.split_whitespace());
    command
}

/// `distkit run OPTIONS -- sh -c SCRIPT`.
pub(crate) fn run_script(options: &str, script: &str) -> Command {
    let mut command = distkit(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// A shell that runs `script`, in which `$0` is `distkit`.
pub(crate) fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, DISTKIT]);
    command
}

/// Sets the variables in `words`, each of which is `NAME=value`.
pub(crate) fn with_variables(mut command: Command, words: &str) -> Command {
    command.envs(words.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command
}

pub(crate) fn wait_until(what: impl Fn() -> String, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {}", what());
        thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn send(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// The state letter in `/proc`, unless the process has ended.
pub(crate) fn state(pid: i32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit(") ").next()?.chars().next().filter(|&state| state != 'Z')
}

pub(crate) struct Running {
    child: Child,
    streams: [Arc<Mutex<String>>; 2],
    readers: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
pub(crate) struct Finished {
    /// `None` after death by a signal.
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let streams = [Arc::default(), Arc::default()];
        let readers = vec![
            collect(child.stdout.take().unwrap(), &streams[0]),
            collect(child.stderr.take().unwrap(), &streams[1]),
        ];
        Self { child, streams, readers }
    }

    pub(crate) fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub(crate) fn output(&self) -> String {
        self.streams.iter().map(|stream| stream.lock().unwrap().clone()).collect()
    }

    /// Waits for `count` lines that contain `marker`, and gives what follows it in each.
    pub(crate) fn wait_for(&self, count: usize, marker: &str) -> Vec<String> {
        let found = || -> Vec<String> {
            let output = self.output();
            output.lines().filter_map(|line| Some(line.split_once(marker)?.1.into())).collect()
        };
        let what = || format!("{count} lines with {marker:?} in:\n{}", self.output());
        wait_until(what, || found().len() >= count);
        found()
    }

    /// Waits for `count` lines that end in `pid N`.
    pub(crate) fn pids(&self, count: usize) -> Vec<i32> {
        self.wait_for(count, "pid ").iter().map(|pid| pid.parse().unwrap()).collect()
    }

    /// Waits for the exit, and for every process that holds the output to let go of it.
    pub(crate) fn finish(mut self) -> Finished {
        let streams = self.streams.clone();
        wait_until(
            || format!("the exit, after {streams:?}"),
            || {
                self.child.try_wait().unwrap().is_some()
                    && self.readers.iter().all(JoinHandle::is_finished)
            },
        );
        let [stdout, stderr] = streams.map(|stream| stream.lock().unwrap().clone());
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn collect(source: impl Read + Send + 'static, text: &Arc<Mutex<String>>) -> JoinHandle<()> {
    let text = Arc::clone(text);
    thread::spawn(move || {
        for line in BufReader::new(source).lines().map_while(Result::ok) {
            text.lock().unwrap().push_str(&(line + "\n"));
        }
    })
}

pub(crate) fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

impl Finished {
    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Checks the exit code, and that the last line of standard error is an error with `message`.
    #[track_caller]
    pub(crate) fn failed(self, code: i32, message: &str) -> Self {
        let last = self.stderr.lines().last().unwrap_or_default();
        let is_expected = last.starts_with("error: ") && last.contains(message);
        assert!(self.code == Some(code) && is_expected, "expected {code}, {message:?}: {self:#?}");
        self
    }

    /// The last line of standard output.
    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        let last = self.stdout.lines().last().unwrap_or_default();
        serde_json::from_str(last).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    pub(crate) fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}
