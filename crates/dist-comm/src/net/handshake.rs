//! How both ends of a connection prove the secret without sending it.
//!
//! 1. Each sends a [`Greeting`], and from the two both work out whether to encrypt.
//! 2. If so, they run the handshake of TLS 1.3. That gives them keys, but does not say with whom.
//! 3. Each sends an HMAC, keyed with the secret, over its role, both greetings, the purpose, and
//!    a value exported from the TLS session. Someone in the middle has a different session with
//!    each end, so a proof that they pass on is wrong. So is every proof after a changed greeting.
//!
//! The dialler proves itself first, so a stranger who dials gets nothing to guess the secret from.
//!
//! The errors are [`ErrorKind::InvalidData`] for another program, [`ErrorKind::NotFound`] for
//! another purpose, and [`ErrorKind::PermissionDenied`] for another secret.

use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use socket2::Socket;

use super::connection::Connection;
use super::greeting::{Credentials, Greeting};
use super::socket::Deadline;
use super::tls::{Role, Session};
use crate::Secret;

pub(super) const PROOF_BYTES: usize = 32;

impl Connection {
    /// The handshake of the end that dialled `socket`.
    pub(crate) fn dial(
        socket: Socket,
        credentials: &Credentials,
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        let mut connection = Self::new(socket)?;
        let mine = Greeting::new(&connection, credentials)?;
        connection.until(give_up).write_all(&mine.0)?;
        let theirs = Greeting::read(&mut connection.until(give_up))?;
        let proofs = connection.agree(Role::Dialler, credentials, [&mine, &theirs], give_up)?;

        let stream = &mut connection.until(give_up);
        stream.write_all(&proofs.make(Role::Dialler))?;
        proofs.verify(Role::Acceptor, stream)?;
        Ok(connection)
    }

    /// The handshake of the end that accepted `socket`.
    pub(crate) fn accept(
        socket: Socket,
        credentials: &Credentials,
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<Self> {
        let mut connection = Self::new(socket)?;
        let theirs = Greeting::read(&mut connection.until(give_up))?;
        let mine = Greeting::new(&connection, credentials)?;
        connection.until(give_up).write_all(&mine.0)?;
        let proofs = connection.agree(Role::Acceptor, credentials, [&theirs, &mine], give_up)?;

        let stream = &mut connection.until(give_up);
        let verdict = proofs.verify(Role::Dialler, stream);
        // Zeros tell an honest dialler that the secrets differ.
        let answer = if verdict.is_ok() { proofs.make(Role::Acceptor) } else { [0; PROOF_BYTES] };
        verdict.and(stream.write_all(&answer))?;
        Ok(connection)
    }

    /// Starts to encrypt if the greetings call for it, and works out what the two ends must prove.
    fn agree(
        &mut self,
        role: Role,
        credentials: &Credentials,
        [dialler, acceptor]: [&Greeting; 2],
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<Proofs> {
        dialler.check_purpose(acceptor)?;
        let binding = match dialler.leads_to_encryption(acceptor) {
            true => self.encrypt(Session::new(role)?, Deadline::When(give_up))?,
            false => [0; 32],
        };
        let key = credentials.secret.as_ref().map_or("", Secret::expose);
        let mut mac = Hmac::new_from_slice(key.as_bytes()).map_err(io::Error::other)?;
        for part in [&dialler.0[..], &acceptor.0, &binding, credentials.purpose.as_bytes()] {
            Mac::update(&mut mac, part);
        }
        Ok(Proofs(mac))
    }
}

/// The HMAC of all that the two proofs have in common.
struct Proofs(Hmac<Sha256>);

impl Proofs {
    fn of(&self, role: Role) -> Hmac<Sha256> {
        self.0.clone().chain_update([role as u8])
    }

    fn make(&self, role: Role) -> [u8; PROOF_BYTES] {
        self.of(role).finalize().into_bytes().into()
    }

    fn verify(&self, role: Role, stream: &mut impl Read) -> io::Result<()> {
        let mut proof = [0; PROOF_BYTES];
        stream.read_exact(&mut proof)?;
        let message = "the other side has another secret, or the handshake was changed in transit";
        let refuse = |_| io::Error::new(ErrorKind::PermissionDenied, message);
        self.of(role).verify_slice(&proof).map_err(refuse)
    }
}
