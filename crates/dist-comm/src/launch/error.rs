use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Why a job did not succeed. Every launcher of a job gets the same one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// The job's settings cannot work. Nothing was started.
    #[error("{0}")]
    Invalid(String),
    /// The program could not be started, or the hosts did not meet.
    #[error("{0}")]
    Start(String),
    /// A rank failed. This is the root cause, not a rank that failed because another did.
    #[error("rank {rank} {what_happened}")]
    #[non_exhaustive]
    Rank {
        /// The rank that failed, by its number in the job's last attempt.
        rank: usize,
        /// The failed rank's exit code, or 128 plus the number of the signal that killed it.
        exit_code: u8,
        /// How the rank ended, in words, such as "exited with code 7".
        what_happened: String,
    },
    /// Another host's launcher died or fell silent.
    #[error("lost node {node}: {reason}")]
    #[non_exhaustive]
    HostLost {
        /// The node rank of the host that was lost.
        node: usize,
        /// How the loss of the host was noticed.
        reason: String,
    },
    /// A launcher got a signal, and the ranks ended by it.
    #[error("ended by {}", signal_name(*signal))]
    #[non_exhaustive]
    Interrupted {
        /// The number of the signal that the launcher got.
        signal: i32,
    },
}

impl LaunchError {
    /// Returns the code that the launcher should exit with, which is how a shell would report the
    /// root cause.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Invalid(_) => 2,
            Self::Start(_) | Self::HostLost { .. } => 1,
            Self::Rank { exit_code, .. } => *exit_code,
            Self::Interrupted { signal } => signal_exit_code(*signal),
        }
    }

    pub(super) fn cannot(action: impl Display, cause: impl Display) -> Self {
        Self::Start(format!("cannot {action}: {cause}"))
    }
}

pub(super) fn signal_exit_code(signal: i32) -> u8 {
    128 | signal as u8
}

pub(super) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
}
