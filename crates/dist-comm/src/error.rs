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
    /// An operation was given an argument, option or variable that it cannot work with.
    #[error("{operation}: {reason}")]
    Invalid {
        /// The call or step that was refused, in words.
        operation: String,
        /// What is wrong with the argument, option or variable.
        reason: String,
    },
    /// Two ranks made calls that do not belong together.
    #[error("calls do not match: rank {} called {}, but rank {} called {}",
            ranks[0], calls[0], ranks[1], calls[1])]
    Mismatch {
        /// The two ranks whose calls differ, the lower first.
        ranks: [usize; 2],
        /// The call that each of the two ranks made, in the order of `ranks`.
        calls: [String; 2],
    },
    /// A rank died, or left while another still needed it.
    #[error("lost rank {rank}: {reason}")]
    Lost {
        /// The rank that died or left, by its number in the whole job.
        rank: usize,
        /// How the loss was noticed, such as by a closed connection.
        reason: String,
    },
    /// A rank sent no heartbeat within the limit, as when its process is stopped or its host is cut
    /// off.
    #[error("rank {rank} has sent no heartbeat for {limit:?}: it is stopped or its link is cut")]
    Unresponsive {
        /// The rank that fell silent, by its number in the whole job.
        rank: usize,
        /// How long a rank may go without a heartbeat:
        /// [`Options::heartbeat`](crate::Options::heartbeat).
        limit: Duration,
    },
    /// A rank gave up, by [`Group::abort`](crate::Group::abort), a bad argument or a panic.
    #[error("rank {rank} aborted: {reason}")]
    Aborted {
        /// The rank that gave up, by its number in the whole job.
        rank: usize,
        /// The reason that the rank gave for ending the job.
        reason: String,
    },
    /// An operation made no progress for its whole timeout.
    #[error("{operation} timed out after {limit:?} waiting for {}", list(ranks))]
    Timeout {
        /// The call or step that timed out, in words.
        operation: String,
        /// The ranks that the operation was still waiting for, by their numbers in the whole job.
        ranks: Vec<usize>,
        /// How long the operation was allowed: [`Options::timeout`](crate::Options::timeout).
        limit: Duration,
    },
    /// Two ranks are each in a blocking send to the other, so neither can get to its receive.
    #[error("deadlock: ranks {} and {} each wait in a blocking send to the other; \
             use send_recv or start_send", ranks[0], ranks[1])]
    Deadlock {
        /// The two ranks that are sending to each other, the lower first.
        ranks: [usize; 2],
    },
    /// A call to the operating system or to a back end's library failed.
    #[error("{operation}: {reason}")]
    System {
        /// The call or step that failed, in words.
        operation: String,
        /// The message of the operating system or of the library.
        reason: String,
    },
    /// The ranks of an elastic job are leaving this group for a new one, since some were lost or
    /// others are to join. See [`Membership`](crate::Membership).
    #[error("the group has ended, since the job has lost ranks or is taking in new ones")]
    Regrouping,
}

impl Error {
    /// Makes an [`Error::Invalid`], which says that `operation` was refused for `reason`.
    pub fn invalid(operation: impl Display, reason: impl Display) -> Self {
        Self::Invalid { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// Makes an [`Error::System`], which says that the system failed `operation` for `reason`.
    pub fn system(operation: impl Display, reason: impl Display) -> Self {
        Self::System { operation: operation.to_string(), reason: reason.to_string() }
    }

    /// The system says "try again" when a new thread's stack does not fit, which misleads.
    pub(crate) fn no_thread(operation: impl Display, error: std::io::Error) -> Self {
        Self::system(operation, format_args!("out of memory, or too many threads: {error}"))
    }

    /// Makes an [`Error::Mismatch`] from two ranks, in either order, each with the call that it
    /// made.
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
