use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The first failure ends the job: it reaches every rank, and every later call
/// on any of the job's groups returns it. Ranks are numbered as in the whole job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// An argument, option or variable that the operation cannot work with.
    #[error("{operation}: {reason}")]
    Invalid {
        /// What was being done.
        operation: String,
        /// Why it cannot be done.
        reason: String,
    },
    /// Two ranks made calls that do not belong together.
    #[error("calls do not match: rank {} called {}, but rank {} called {}",
            ranks[0], calls[0], ranks[1], calls[1])]
    Mismatch {
        /// The two ranks, the lower first.
        ranks: [usize; 2],
        /// What each of them called.
        calls: [String; 2],
    },
    /// A rank died, or left while another still needed it.
    #[error("lost rank {rank}: {reason}")]
    Lost {
        /// The rank that is gone.
        rank: usize,
        /// How that showed.
        reason: String,
    },
    /// A rank's heartbeats stopped.
    #[error("rank {rank} has sent no heartbeat for {limit:?}: it is stopped or its link is cut")]
    Unresponsive {
        /// The silent rank.
        rank: usize,
        /// The heartbeat limit.
        limit: Duration,
    },
    /// A rank gave up, by [`Group::abort`](crate::Group::abort), a bad argument or a panic.
    #[error("rank {rank} aborted: {reason}")]
    Aborted {
        /// The rank that gave up.
        rank: usize,
        /// What it said.
        reason: String,
    },
    /// An operation made no progress for its whole timeout.
    #[error("{operation} timed out after {limit:?} waiting for {}", list(ranks))]
    Timeout {
        /// What was being done.
        operation: String,
        /// The ranks that did not do their part.
        ranks: Vec<usize>,
        /// The timeout.
        limit: Duration,
    },
    /// Two blocking sends face each other.
    #[error("deadlock: ranks {} and {} each wait in a blocking send to the other; \
             use send_recv or start_send", ranks[0], ranks[1])]
    Deadlock {
        /// The two ranks, the lower first.
        ranks: [usize; 2],
    },
    /// The operating system or a back end's library refused.
    #[error("{operation}: {reason}")]
    System {
        /// What was being done.
        operation: String,
        /// What the system said.
        reason: String,
    },
    /// The ranks of an elastic job are leaving this group for a new one, since some were lost or
    /// others are to join. See [`Membership`](crate::Membership).
    #[error("the group has ended, since the job has lost ranks or is taking in new ones")]
    Regrouping,
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(operation: impl Display, reason: impl Display) -> Self {
        Self::Invalid { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::System`].
    pub fn system(operation: impl Display, reason: impl Display) -> Self {
        Self::System { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// The system says "try again" when a new thread's stack does not fit, which misleads.
    pub(crate) fn no_thread(operation: impl Display, error: std::io::Error) -> Self {
        Self::system(operation, format_args!("out of memory, or too many threads: {error}"))
    }

    /// An [`Error::Mismatch`] between two (rank, call) pairs.
    pub fn mismatch(one: (usize, impl Display), other: (usize, impl Display)) -> Self {
        let mut sides = [(one.0, one.1.to_string()), (other.0, other.1.to_string())];
        sides.sort();
        Self::Mismatch { ranks: [sides[0].0, sides[1].0], calls: sides.map(|(_, call)| call) }
    }
}

impl From<Error> for dist_core::Error {
    fn from(error: Error) -> Self {
        Self::external(error)
    }
}

/// "rank 3" or "ranks 1, 4-9": short even when a thousand are missing.
fn list(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|&left, &right| left.wrapping_add(1) == right).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}
