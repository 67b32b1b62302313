//! What the launchers of one job say to each other.
//!
//! Every host's launcher has an *agent*, which runs that host's ranks. One launcher is the *leader*:
//! its *coordinator* decides when an *attempt* (one start of all ranks) begins and ends, and when
//! the ranks of an attempt regroup. The others *follow* it, each over one link. Node 0 leads at
//! first. Links keep order, so no message needs to name its attempt.

use std::cmp::Reverse;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::history::{History, HostId};
use super::{Blame, LaunchError};
use crate::Generation;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Heartbeat,
    /// The first message each way on a link. A leader also sends it when it steps down.
    Status(Status),
    /// The sender's last message: it is exiting.
    Leave,

    // From an agent.
    Join(Box<Join>),
    /// Sent on each change, and again after `Start` and `Replace`.
    State(State),
    /// The answer to the `Start` of this generation.
    Accepted(u64),
    /// A rank has shown that the program can regroup.
    Elastic,
    /// A rank has failed by itself, and will not regroup.
    Quit,
    /// This launcher got a signal, and leaves the job once its ranks have ended.
    Signalled(i32),
    /// This launcher passed SIGUSR1 or SIGUSR2 to its ranks, which may end on it or go on.
    Warned(i32),
    Ended {
        rank: usize,
        end: End,
    },
    /// All that this host's ranks have said of whose fault a failure was.
    Blames(Vec<Blame>),

    // From the coordinator.
    /// Sent when a host joins, and on each change.
    Record(Box<Record>),
    /// Another launcher has this one's node rank, but may turn out to be dead.
    Taken(LaunchError),
    /// `port` is rank 0's, and the generation's secret is made from `nonce`.
    Start {
        placement: Placement,
        port: u16,
        nonce: String,
    },
    /// Start the ranks of a host that has come late. They wait until a `Start` takes them in.
    Prepare(Placement),
    /// Start a new process for the rank that this host has reported as its casualty.
    Replace {
        restarts: usize,
    },
    /// Have the ranks leave their group at the end of a step.
    Yield,
    /// Have the ranks leave their group now.
    Interrupt,
    /// The attempt will not regroup again, so ranks that wait for that should end.
    Disband,
    /// A rank has failed: end the others.
    Abort,
    /// Another launcher got this signal: pass it to the ranks, and give them the grace period.
    PassOn(i32),
    /// Exit once this host's ranks have ended, with their outcome alone.
    Part,
    Finish(Result<(), LaunchError>),
}

/// What a launcher says of itself, so that those without a leader all come to follow the same one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) id: HostId,
    pub(super) node: usize,
    pub(super) job: Option<HostId>,
    /// Where it listens.
    pub(super) port: u16,
    /// `None` unless it leads and takes followers.
    pub(super) standing: Option<Standing>,
    /// The launcher that it follows.
    pub(super) leader: Option<SocketAddr>,
}

/// Of two leaders, the one with the lower standing follows the other. The fields count in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Standing {
    pub(super) is_running: bool,
    pub(super) generation: u64,
    /// Its place in that generation's view.
    pub(super) place: Reverse<usize>,
    pub(super) id: HostId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) id: HostId,
    pub(super) node_rank: usize,
    pub(super) ranks: usize,
    pub(super) min_hosts: usize,
    pub(super) max_hosts: usize,
    pub(super) encryption: bool,
    /// Where it listens.
    pub(super) port: u16,
    pub(super) state: State,
    pub(super) record: Record,
}

/// What every launcher knows of the job, so that any of them can lead it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// The id of the launcher that started the first attempt, once one has.
    pub(super) job: Option<HostId>,
    pub(super) history: History,
    pub(super) restarts: usize,
    /// That of the first leader.
    pub(super) max_restarts: usize,
    pub(super) regroups: usize,
    /// Whether the program can regroup.
    pub(super) is_elastic: bool,
}

impl Record {
    /// Adds what another launcher of the same job knows.
    pub(super) fn merge(&mut self, other: Self) {
        self.history.merge(other.history);
        self.restarts = self.restarts.max(other.restarts);
        self.regroups = self.regroups.max(other.regroups);
        self.is_elastic |= other.is_elastic;
    }

    pub(super) fn may_restart(&self) -> bool {
        self.restarts < self.max_restarts
    }
}

/// What one host's ranks are doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum State {
    /// No process is left.
    #[default]
    Idle,
    /// They are starting, training or ending.
    Busy,
    /// All of them wait for a new group.
    Waiting { is_done: bool },
    /// One is gone, and the others wait to hear whether it is replaced.
    Damaged(Casualty),
}

/// A rank of an elastic program that was killed or stopped, or that failed before it could join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Casualty {
    pub(super) rank: usize,
    pub(super) end: End,
    /// It came late and failed by itself, so another process would fail too.
    pub(super) is_unfit: bool,
}

/// One host's part in one generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Placement {
    pub(super) first_rank: usize,
    pub(super) size: usize,
    /// Counts only the hosts of this generation, so it need not be the node rank.
    pub(super) node: usize,
    pub(super) nodes: usize,
    pub(super) generation: Generation,
    pub(super) max_restarts: usize,
    /// Whether the ranks that are there go on. Otherwise new ones are started.
    pub(super) is_regroup: bool,
    /// Whether the job may regroup, if its program can.
    pub(super) may_regroup: bool,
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
