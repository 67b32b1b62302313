//! Runs a test's ranks as processes: the test binary starts itself once per rank, on that test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use dist_comm::{Backend, Group, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::Port;

const BACKEND_VARIABLE: &str = "TEST_RANK_BACKEND";
const MARK: &str = "rank says: ";

/// Tells the test something, from a rank.
pub(super) fn say(text: impl std::fmt::Display) {
    println!("{MARK}{text}");
}

/// The ranks of one test.
pub(super) struct Script {
    test: &'static str,
}

impl Script {
    /// Call it first in a test. In a rank's process it runs `work`, says "ok" or the error, and exits.
    pub(super) fn new<W: Fn(Group) -> Result<()>>(work: W) -> Self {
        let (_crate, closure) = std::any::type_name::<W>().split_once("::").unwrap();
        Self::of_test(closure.trim_end_matches("::{{closure}}"), work)
    }

    /// For work that is written outside the test whose full name is `test`.
    pub(super) fn of_test(test: &'static str, work: impl Fn(Group) -> Result<()>) -> Self {
        if let Ok(backend) = std::env::var(BACKEND_VARIABLE) {
            let backend: Backend = backend.parse().unwrap();
            match Group::from_env(&backend.into()).and_then(work) {
                Ok(()) => say("ok"),
                Err(error) => say(error),
            }
            std::process::exit(0);
        }
        Self { test }
    }

    pub(super) fn start(&self, size: usize, backend: Backend) -> Ranks {
        self.start_with(size, backend, |_| Some((Vec::new(), Vec::new())))
    }

    /// `setup` gives a rank's wrapping command and further variables, or `None` to leave it out.
    pub(super) fn start_with(
        &self,
        size: usize,
        backend: Backend,
        setup: impl Fn(usize) -> Option<(Vec<String>, Vec<(&'static str, &'static str)>)>,
    ) -> Ranks {
        let port = Port::new();
        let start = |rank: usize| {
            let (mut words, variables) = setup(rank)?;
            words.push(std::env::current_exe().unwrap().to_str().unwrap().to_owned());
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).args([
                self.test,
                "--exact",
                "--include-ignored",
                "--nocapture",
            ]);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
            command
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", port.address.port().to_string());
            command.env(BACKEND_VARIABLE, backend.to_string()).env("DISTKIT_TIMEOUT", "60");
            let mut child = command.envs(variables).stdout(Stdio::piped()).spawn().unwrap();
            let (output, (sender, said)) =
                (BufReader::new(child.stdout.take().unwrap()), channel());
            std::thread::spawn(move || {
                for line in output.lines().map_while(std::io::Result::ok) {
                    _ = line.split_once(MARK).map(|(_, text)| sender.send(text.to_owned()));
                }
            });
            Some((child, said))
        };
        Ranks { ranks: (0..size).map(start).collect(), _port: port }
    }
}

/// Kills what is left when it is dropped.
pub(super) struct Ranks {
    ranks: Vec<Option<(Child, Receiver<String>)>>,
    _port: Port,
}

impl Ranks {
    /// The next thing that `rank` says.
    pub(super) fn hear(&self, rank: usize) -> String {
        let (_, said) = self.ranks[rank].as_ref().unwrap();
        said.recv_timeout(Duration::from_secs(90))
            .unwrap_or_else(|error| panic!("rank {rank}: {error}"))
    }

    /// Hears one line from every rank that was started, but `except`.
    #[track_caller]
    pub(super) fn expect(&self, except: Option<usize>, start: &str) {
        for rank in
            (0..self.ranks.len()).filter(|&rank| Some(rank) != except && self.ranks[rank].is_some())
        {
            let line = self.hear(rank);
            assert!(line.starts_with(start), "rank {rank} says {line:?}, not {start:?}");
        }
    }

    /// How `rank` ends, which it must do without saying more.
    #[cfg(feature = "nccl")]
    pub(super) fn await_silent_exit(&mut self, rank: usize) -> std::process::ExitStatus {
        let (child, said) = self.ranks[rank].as_mut().unwrap();
        let heard = said.recv_timeout(Duration::from_secs(90));
        assert_eq!(heard, Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
        child.wait().unwrap()
    }

    pub(super) fn id(&self, rank: usize) -> u32 {
        self.ranks[rank].as_ref().unwrap().0.id()
    }

    pub(super) fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.ranks[rank].as_ref().unwrap().0), signal).unwrap();
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for (child, _) in self.ranks.iter_mut().flatten() {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
