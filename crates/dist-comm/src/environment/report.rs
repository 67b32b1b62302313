//! How a rank tells our launcher whose fault its failure is.
//!
//! The order of exits cannot say: a rank that panics closes its connections first, and its peers
//! may well exit before it does.

use std::io;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::os;

/// Holds a token that locates the launcher's socket, and that only its ranks know.
pub(crate) const TOKEN_VARIABLE: &str = "DISTKIT_LAUNCHER";

/// `rank` fails because `culprit` died, left or fell silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blame {
    pub(crate) rank: usize,
    pub(crate) culprit: usize,
}

/// An address on this host. Every user can list these, so it shows only a hash.
pub(crate) fn hashed_address(key: &str) -> io::Result<SockAddr> {
    os::local_address(&hex(&Sha256::digest(key)[..16]))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Losing a report only makes the launcher's message less exact, so errors are dropped.
pub(crate) fn send(token: &str, Blame { rank, culprit }: Blame) {
    let _ = Socket::new(Domain::UNIX, Type::DGRAM, None).and_then(|socket| {
        socket.set_write_timeout(Some(std::time::Duration::from_millis(200)))?;
        let message = format!("{token} {rank} {culprit}");
        socket.send_to(message.as_bytes(), &hashed_address(token)?)
    });
}

#[cfg(feature = "launch")]
impl Blame {
    /// The launcher's end of [`send`].
    pub(crate) fn parse(token: &str, message: &[u8]) -> Option<Self> {
        let numbers = str::from_utf8(message).ok()?.strip_prefix(token)?;
        let (rank, culprit) = numbers.trim().split_once(' ')?;
        Some(Self { rank: rank.parse().ok()?, culprit: culprit.parse().ok()? })
    }
}
