//! What each end of a connection says first, in the clear, and whether the two then encrypt.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use sha2::{Digest, Sha256};

use super::connection::Connection;
use crate::{Options, Secret, os};

/// The last byte is the protocol's version.
const MAGIC: &[u8; 8] = b"distkit\x03";
const PURPOSE: Range<usize> = 8..24;
pub(super) const HOST: Range<usize> = 24..40;
const NONCE: Range<usize> = 40..72;
/// The byte that holds a [`Demand`].
const DEMAND: usize = 72;
pub(super) const GREETING_BYTES: usize = 73;

/// What one end brings to a handshake.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub(super) secret: Option<Secret>,
    /// Keeps a connection of one job, attempt or kind from being taken for another's.
    pub(super) purpose: String,
    /// Whether this end asks for encryption between hosts.
    encryption: bool,
    /// Equal for the processes of one host.
    host: String,
}

impl Credentials {
    pub(crate) fn new(secret: Option<Secret>, purpose: String, encryption: bool) -> Self {
        Self { secret, purpose, encryption, host: os::host_identity() }
    }

    /// Those of a rank. The hosts that [`Options::ranks_per_host`] makes up encrypt like real ones.
    pub(crate) fn of_rank(rank: usize, options: &Options, purpose: String) -> Self {
        let mut credentials = Self::new(options.secret.clone(), purpose, options.encryption);
        if let Some(count) = options.ranks_per_host {
            credentials.host += &format!(" {}", rank / count);
        }
        credentials
    }
}

/// When one end wants encryption. The higher demand wins, so nothing that the other end says, or
/// is made to seem to say, can lower this end's.
pub(super) enum Demand {
    /// It was turned off here, or the socket is a Unix one.
    Never,
    /// The address is one of this host's, though a proxy there may lead to another host.
    IfHostsDiffer,
    /// The address is another host's.
    Always,
}

impl Demand {
    fn of(connection: &Connection, credentials: &Credentials) -> io::Result<Self> {
        if !credentials.encryption || connection.is_unix()? {
            return Ok(Self::Never);
        }
        let remote = connection.remote_address()?.ip();
        let is_own =
            remote.to_canonical().is_loopback() || remote == connection.local_address()?.ip();
        Ok(if is_own { Self::IfHostsDiffer } else { Self::Always })
    }
}

/// The magic, digests of the purpose and of the host, a fresh nonce, and a [`Demand`].
pub(super) struct Greeting(pub(super) [u8; GREETING_BYTES]);

impl Greeting {
    pub(super) fn new(connection: &Connection, credentials: &Credentials) -> io::Result<Self> {
        let mut bytes = [0; GREETING_BYTES];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[PURPOSE].copy_from_slice(&Sha256::digest(&credentials.purpose)[..PURPOSE.len()]);
        bytes[HOST].copy_from_slice(&Sha256::digest(&credentials.host)[..HOST.len()]);
        getrandom::fill(&mut bytes[NONCE]).map_err(|error| io::Error::other(error.to_string()))?;
        bytes[DEMAND] = Demand::of(connection, credentials)? as u8;
        Ok(Self(bytes))
    }

    pub(super) fn read(stream: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; GREETING_BYTES];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        stream.read_exact(magic)?;
        if magic != MAGIC {
            let message = "another program, or another version of this one, answers there";
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        stream.read_exact(rest)?;
        Ok(Self(bytes))
    }

    pub(super) fn check_purpose(&self, other: &Self) -> io::Result<()> {
        if self.0[PURPOSE] == other.0[PURPOSE] {
            return Ok(());
        }
        let message = "another job, or another generation, answers there";
        Err(io::Error::new(ErrorKind::NotFound, message))
    }

    /// Whether the two ends that greeted so go on encrypted.
    pub(super) fn leads_to_encryption(&self, other: &Self) -> bool {
        let demand = self.0[DEMAND].max(other.0[DEMAND]);
        let hosts_differ = self.0[HOST] != other.0[HOST];
        let enough = if hosts_differ { Demand::IfHostsDiffer } else { Demand::Always };
        demand >= enough as u8
    }
}
