//! Challenge and response, by which both ends of a connection prove the secret without sending it.
//!
//! Each side sends a greeting with a fresh nonce, and then an HMAC over both greetings, its role
//! and the connection's purpose. The dialler proves itself first, so a stranger who dials gets
//! nothing to guess the secret from. Every message has a fixed size. The caller sets the deadline.
//!
//! The errors are [`ErrorKind::InvalidData`] for another program, [`ErrorKind::NotFound`] for
//! another purpose, and [`ErrorKind::PermissionDenied`] for another secret.

use std::io::{self, ErrorKind, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::Secret;

/// The last byte is the protocol's version.
const MAGIC: &[u8; 8] = b"distkit\x02";
const PURPOSE: std::ops::Range<usize> = 8..24;

/// The magic, a digest of the purpose, and the nonce.
type Greeting = [u8; 56];

pub(crate) fn dial_side(
    stream: &mut (impl Read + Write),
    secret: Option<&Secret>,
    purpose: &str,
) -> io::Result<()> {
    let mine = greeting(purpose)?;
    stream.write_all(&mine)?;
    let theirs = read_greeting(stream)?;
    check_purpose(&mine, &theirs)?;
    let proof = |role| proof(secret, role, purpose, [&mine, &theirs]);
    stream.write_all(&proof(b'd')?.finalize().into_bytes())?;
    verify(stream, proof(b'a')?)
}

pub(crate) fn accept_side(
    stream: &mut (impl Read + Write),
    secret: Option<&Secret>,
    purpose: &str,
) -> io::Result<()> {
    let (theirs, mine) = (read_greeting(stream)?, greeting(purpose)?);
    stream.write_all(&mine)?;
    check_purpose(&mine, &theirs)?;
    let proof = |role| proof(secret, role, purpose, [&theirs, &mine]);
    let verdict = verify(stream, proof(b'd')?);
    // Zeros tell an honest dialler that the secrets differ.
    let answer =
        if verdict.is_ok() { proof(b'a')?.finalize().into_bytes().into() } else { [0; 32] };
    verdict.and(stream.write_all(&answer))
}

fn greeting(purpose: &str) -> io::Result<Greeting> {
    let mut greeting = [0; size_of::<Greeting>()];
    greeting[..MAGIC.len()].copy_from_slice(MAGIC);
    greeting[PURPOSE].copy_from_slice(&Sha256::digest(purpose)[..PURPOSE.len()]);
    getrandom::fill(&mut greeting[PURPOSE.end..]).map_err(|it| io::Error::other(it.to_string()))?;
    Ok(greeting)
}

fn read_greeting(stream: &mut impl Read) -> io::Result<Greeting> {
    let mut greeting = [0; size_of::<Greeting>()];
    let (magic, rest) = greeting.split_at_mut(MAGIC.len());
    stream.read_exact(magic)?;
    if magic != MAGIC {
        let message = "another program, or another version of this one, answers there";
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    stream.read_exact(rest)?;
    Ok(greeting)
}

fn check_purpose(mine: &Greeting, theirs: &Greeting) -> io::Result<()> {
    if mine[PURPOSE] == theirs[PURPOSE] {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::NotFound, "another job, or another generation, answers there"))
}

fn proof(
    secret: Option<&Secret>,
    role: u8,
    purpose: &str,
    [dialler, acceptor]: [&Greeting; 2],
) -> io::Result<Hmac<Sha256>> {
    let key = secret.map_or("", Secret::expose);
    let mac =
        Hmac::new_from_slice(key.as_bytes()).map_err(|it| io::Error::other(it.to_string()))?;
    Ok(mac.chain_update([role]).chain_update(dialler).chain_update(acceptor).chain_update(purpose))
}

fn verify(stream: &mut impl Read, expected: Hmac<Sha256>) -> io::Result<()> {
    let mut proof = [0; 32];
    stream.read_exact(&mut proof)?;
    let refuse =
        |_| io::Error::new(ErrorKind::PermissionDenied, "the other side has another secret");
    expected.verify_slice(&proof).map_err(refuse)
}
