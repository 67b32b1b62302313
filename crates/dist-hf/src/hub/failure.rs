//! Failures, told apart by whether another try could help.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::time::Duration;

const ATTEMPTS: u32 = 4;

pub(super) type Outcome<T> = Result<T, Failure>;

#[derive(Debug)]
pub(super) enum Failure {
    /// The network or the server failed, and may work in a moment.
    Transient(String),
    /// Another try would end the same way.
    Permanent(String),
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Transient(reason) | Self::Permanent(reason)) = self;
        // A reason may quote a server, which must not add lines or send codes to the terminal.
        formatter.write_str(&reason.replace(char::is_control, " "))
    }
}

/// Fails for good.
pub(super) fn refuse<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Failure::Permanent(reason.into()))
}

/// Gives an error of the disk the path that it is about.
pub(super) fn at_path(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Permanent(format!("{}: {error}", path.display()))
}

/// Repeats `attempt` a few times while it fails transiently, with a `pause` that doubles.
pub(super) fn retry<T>(mut pause: Duration, mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(Failure::Transient(_)) => std::thread::sleep(pause),
            outcome => return outcome,
        }
        pause = pause.saturating_mul(2);
    }
    attempt()
}
