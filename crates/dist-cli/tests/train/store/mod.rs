//! Checkpoints and exports on an object store.

mod faults;
mod mistakes;
mod relay;
mod runs;
mod seaweed;

use std::process::Command;

use crate::{Running, TRAIN, Workplace};

const KEY_ID: &str = "AKIDOFTHETEST";
const SECRET_KEY: &str = "secret-of-the-test";

/// Runs commands whose store is at one port of loopback.
struct User {
    place: Workplace,
    port: u16,
    /// They override the usual ones, and an empty one counts as unset.
    variables: Vec<(&'static str, String)>,
}

impl User {
    fn at(port: u16) -> Self {
        Self { place: Workplace::new(), port, variables: Vec::new() }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn start(&self, words: &str) -> Running {
        let url = format!("http://127.0.0.1:{}", self.port);
        let mut command = Command::new(env!("CARGO_BIN_EXE_distkit"));
        // No credentials or proxy of whoever runs the tests, and no default that leaves this host.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("DISTKIT_CACHE", self.place.path(".cache"));
        command.env("AWS_ENDPOINT_URL", &url).env("AWS_METADATA_ENDPOINT", &url);
        command.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
        self.place.spawn(command.envs(self.variables.clone()).args(words.split_whitespace()))
    }

    fn train(&self, words: &str) -> Running {
        self.start(&format!("{TRAIN} --json {words}"))
    }

    /// What a command that must succeed prints.
    #[track_caller]
    fn output(&self, words: &str) -> String {
        let ended = self.start(words).wait();
        assert_eq!(ended.code, Some(0), "{words}: {}", ended.stderr);
        ended.stdout
    }

    /// The committed steps, each of which is checked to be whole.
    #[track_caller]
    fn sound_steps(&self, url: &str) -> Vec<u64> {
        self.output(&format!("ckpt verify {url}"));
        let listing: serde_json::Value =
            self.output(&format!("ckpt inspect --json {url}")).parse().unwrap();
        serde_json::from_value(listing["steps"].clone()).unwrap()
    }
}
