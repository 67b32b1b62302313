//! How a rank tells our launcher whose fault its failure is.
//!
//! The order of exits cannot say: a rank that panics closes its connections first, and its peers
//! may well exit before it does.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use sha2::{Digest, Sha256};

/// Holds a token that locates the launcher's socket, and that only its ranks know.
pub(crate) const TOKEN_VARIABLE: &str = "DISTKIT_LAUNCHER";

/// `rank` fails because `culprit` died, left or fell silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Blame {
    pub(crate) rank: usize,
    pub(crate) culprit: usize,
}

/// An address that leaves no file behind. Every user can list these, so it shows only a hash.
pub(super) fn abstract_address(key: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("distkit-{}", hex(&Sha256::digest(key)[..16])))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Losing a report only makes the launcher's message less exact, so errors are dropped.
pub(super) fn send(token: &str, Blame { rank, culprit }: Blame) {
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(std::time::Duration::from_millis(200)))?;
        let message = format!("{token} {rank} {culprit}");
        socket.send_to_addr(message.as_bytes(), &abstract_address(token)?)
    });
}

/// The launcher's end.
#[cfg(feature = "launch")]
pub(crate) struct Inbox {
    pub(crate) socket: UnixDatagram,
    pub(crate) token: String,
}

#[cfg(feature = "launch")]
impl Inbox {
    pub(crate) fn open() -> io::Result<Self> {
        let token = super::fresh_token()?;
        let socket = UnixDatagram::bind_addr(&abstract_address(&token)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, token })
    }

    /// The reports that have arrived.
    pub(crate) fn drain(&self) -> Vec<Blame> {
        let mut buffer = [0; 256];
        let next = || self.socket.recv(&mut buffer).ok().map(|len| self.parse(&buffer[..len]));
        std::iter::from_fn(next).take(4096).flatten().collect()
    }

    fn parse(&self, message: &[u8]) -> Option<Blame> {
        let numbers = str::from_utf8(message).ok()?.strip_prefix(&self.token)?;
        let (rank, culprit) = numbers.trim().split_once(' ')?;
        Some(Blame { rank: rank.parse().ok()?, culprit: culprit.parse().ok()? })
    }
}
