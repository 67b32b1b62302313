//! What the launchers of one job say to each other.
//!
//! Every host's launcher is an *agent*, which runs that host's ranks. Node 0's also holds the
//! *coordinator*, which decides when an *attempt* (one start of all ranks) begins and ends.
//! Links keep order and `Idle` closes an attempt, so no message needs to name its attempt.

use serde::{Deserialize, Serialize};

use super::{Blame, LaunchError};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    Heartbeat,

    // From an agent.
    Join(Join),
    /// This launcher got a signal, and leaves the job once its ranks have ended.
    Signalled(i32),
    /// This launcher passed SIGUSR1 or SIGUSR2 to its ranks, which may end on it or go on.
    Warned(i32),
    Ended {
        rank: usize,
        end: End,
    },
    /// No process of this attempt is left on this host.
    Idle {
        blames: Vec<Blame>,
    },

    // From the coordinator.
    /// `port` is rank 0's, and the attempt's secret is made from `nonce`.
    Start {
        placement: Placement,
        port: u16,
        nonce: String,
    },
    /// A rank has failed: end the others.
    Abort,
    /// Another launcher got this signal: pass it to the ranks, and give them the grace period.
    PassOn(i32),
    Finish(Result<(), LaunchError>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) node_rank: usize,
    pub(super) ranks: usize,
    pub(super) min_hosts: usize,
    pub(super) max_hosts: usize,
    pub(super) encryption: bool,
}

/// One host's part in one attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    pub(super) first_rank: usize,
    pub(super) size: usize,
    /// Counts only the hosts of this attempt, so it may be less than the node rank.
    pub(super) node: usize,
    pub(super) nodes: usize,
    pub(super) restarts: usize,
    pub(super) max_restarts: usize,
}

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum End {
    Exited(u8),
    /// By this signal.
    Killed(i32),
    /// It was stopped (SIGSTOP) and not continued, so its launcher killed it.
    Stopped,
    /// It was still running when its launcher cleared the attempt away.
    Cleared,
    /// Its launcher could not run it, or was lost.
    Unknown(LaunchError),
}

impl End {
    pub(super) const SUCCESS: Self = Self::Exited(0);
}
