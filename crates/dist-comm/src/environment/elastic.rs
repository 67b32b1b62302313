//! What a rank of an elastic job and its host's launcher say to each other.
//!
//! They take turns. A rank says that it is `Waiting`, and gets either `Enter` or `End`. After
//! `Enter` it trains until its group fails or its work is done, and then waits again.

use std::io;

use serde::{Deserialize, Serialize};
use socket2::SockAddr;

use super::report::hashed_address;
use crate::Secret;
use crate::generation::Generation;
use crate::net::Credentials;

/// Set if the job may regroup. It holds a number that tells this process from the launcher's others.
pub(crate) const TICKET_VARIABLE: &str = "DISTKIT_ELASTIC";

/// From a rank. Before the first, it sends its ticket.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Report {
    Waiting {
        is_done: bool,
    },
    /// The program has failed by itself, and will enter no other group. The answer is `End`.
    Quit {
        has_trained: bool,
    },
}

/// From the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Enter(Invitation),
    /// Leave the group at the end of a step, since ranks wait to join.
    Yield,
    /// Leave the group now, since it has lost a rank.
    Interrupt,
    /// There will be no other group.
    End,
}

/// A rank's place in one generation, and where that meets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub(crate) generation: Generation,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) spans_hosts: bool,
    pub(crate) master_host: String,
    pub(crate) master_port: u16,
    pub(crate) secret: String,
}

/// Where the launcher that gave out `token` listens.
pub(crate) fn address(token: &str) -> io::Result<SockAddr> {
    hashed_address(&format!("{token} elastic"))
}

pub(crate) fn credentials(token: &str) -> Credentials {
    Credentials::new(Some(Secret::new(token)), "elastic 1".into(), false)
}
