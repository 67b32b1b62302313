//! Connections between processes: the handshake, encryption, deadlines, and framed messages.

mod acceptor;
mod connection;
pub(crate) mod control;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod greeting;
mod handshake;
mod patient;
mod socket;
#[cfg(test)]
mod tests;
mod tls;

use std::net::IpAddr;
use std::time::Duration;

pub(crate) use self::acceptor::Acceptor;
pub(crate) use self::connection::Connection;
pub(crate) use self::greeting::Credentials;
pub(crate) use self::socket::{TICK, connect, listen, local_address, poll};
use crate::{Error, Result};

/// How long a handshake may take.
pub(crate) const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

/// Refuses to listen beyond loopback with neither a secret nor the explicit opt-out.
pub(crate) fn check_exposure(ip: IpAddr, has_secret: bool, opted_out: bool) -> Result<()> {
    if ip.to_canonical().is_loopback() || has_secret || opted_out {
        return Ok(());
    }
    let reason = "beyond loopback a job needs a secret: set DISTKIT_SECRET to the same text on \
                  every host, or DISTKIT_ALLOW_NO_SECRET=1 to let anyone who can connect join";
    Err(Error::invalid(format_args!("listening on {ip}"), reason))
}
