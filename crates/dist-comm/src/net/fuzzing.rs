//! Both ends of the handshake, facing a peer that sends given bytes.

use std::io::Read;
use std::net::Shutdown;

use socket2::{Domain, Socket, Type};

use super::greeting::{GREETING_BYTES, Greeting};
use super::handshake::PROOF_BYTES;
use super::{Connection, Credentials};
use crate::Secret;

type Side = fn(Socket, &Credentials, &dyn Fn() -> bool) -> std::io::Result<Connection>;

/// What `side` says to a peer that sends `bytes` and no more, and how many of those it reads.
fn face(side: Side, bytes: &[u8]) -> (Vec<u8>, usize) {
    let (socket, mut peer) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    [&socket, &peer].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let sent = peer.send(bytes).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    let mut same_socket = socket.try_clone().unwrap();
    let credentials = Credentials::new(Some(Secret::new("secret")), "fuzzing".into(), true);
    assert!(side(socket, &credentials, &|| false).is_err(), "a peer got in without the secret");
    let unread = same_socket.read_to_end(&mut Vec::new()).unwrap();
    let mut said = Vec::new();
    _ = peer.read_to_end(&mut said);
    (said, sent - unread)
}

pub(crate) fn shake_hands(bytes: &[u8]) {
    for side in [Connection::dial, Connection::accept] {
        let (said, read) = face(side, bytes);
        let [Ok(mine), Ok(theirs)] = [&said, bytes].map(|mut it| Greeting::read(&mut it)) else {
            continue;
        };
        let is_bounded = read <= GREETING_BYTES + PROOF_BYTES || mine.leads_to_encryption(&theirs);
        assert!(is_bounded, "more than a handshake was read");
    }
}

/// What a dialler sends first: with a wrong proof, and with the start of TLS.
pub(crate) fn openings() -> [Vec<u8>; 2] {
    let (greeting, _) = face(Connection::dial, &[]);
    let demanding = [&greeting[..GREETING_BYTES - 1], &[u8::MAX]].concat();
    let (said, _) = face(Connection::dial, &demanding);
    [[&greeting[..], &[0; PROOF_BYTES]].concat(), [&demanding, &said[GREETING_BYTES..]].concat()]
}
