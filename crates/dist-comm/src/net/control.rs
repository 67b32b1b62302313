//! Control messages: four bytes of length, then bincode. This is the only use of bincode.

use std::io::{self, ErrorKind, Read, Write};

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The longest message. It holds the addresses of over 100,000 ranks.
const MAX_BYTES: usize = 16 << 20;
const PREFIX_BYTES: usize = 4;

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = bincode::serde::encode_to_vec(message, limited()).map_err(malformed)?;
    let prefix = (check_len(body.len())? as u32).to_le_bytes();
    Ok([&prefix[..], &body].concat())
}

pub(crate) fn write<T: Serialize>(stream: &mut impl Write, message: &T) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

/// Reads one message and no further. Memory grows only as its bytes arrive.
pub(crate) fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut prefix = [0; PREFIX_BYTES];
    stream.read_exact(&mut prefix)?;
    let mut body = Vec::new();
    stream.take(body_len(prefix)? as u64).read_to_end(&mut body)?;
    decode(&body)
}

/// Removes the first message from `received`, if all of it is there.
pub(crate) fn take<T: DeserializeOwned>(received: &mut Vec<u8>) -> io::Result<Option<T>> {
    let Some((&prefix, rest)) = received.split_first_chunk() else { return Ok(None) };
    let Some(body) = rest.get(..body_len(prefix)?) else { return Ok(None) };
    let (message, len) = (decode(body)?, body.len());
    received.drain(..PREFIX_BYTES + len);
    Ok(Some(message))
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    let (message, _) = bincode::serde::decode_from_slice(body, limited()).map_err(malformed)?;
    Ok(message)
}

/// Without a limit, a few bytes can ask for any allocation.
fn limited() -> impl Config {
    config::standard().with_limit::<{ 2 * MAX_BYTES }>()
}

fn body_len(prefix: [u8; PREFIX_BYTES]) -> io::Result<usize> {
    check_len(u32::from_le_bytes(prefix) as usize)
}

fn check_len(len: usize) -> io::Result<usize> {
    if len > MAX_BYTES {
        return Err(malformed(format_args!("it has {len} bytes, and the limit is {MAX_BYTES}")));
    }
    Ok(len)
}

fn malformed(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("bad control message: {reason}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Error;

    #[test]
    fn lengths_that_lie_are_refused() {
        let long_frame = read::<String>(&mut &[0xff; 8][..]).unwrap_err();
        assert!(long_frame.to_string().contains("the limit is"), "{long_frame}");
        let mut long_string =
            [&9u32.to_le_bytes()[..], &[253], &(1u64 << 60).to_le_bytes()].concat();
        assert_eq!(take::<String>(&mut long_string).unwrap_err().kind(), ErrorKind::InvalidData);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_message_is_taken_only_when_whole(rank: usize, reason: String, cut: prop::sample::Index) {
            let message = Error::Aborted { rank, reason };
            let bytes = encode(&message).unwrap();
            let (early, late) = bytes.split_at(cut.index(bytes.len()));
            let mut received = early.to_vec();
            prop_assert_eq!(take::<Error>(&mut received).unwrap(), None);
            received.extend([late, early].concat());
            prop_assert_eq!(take(&mut received).unwrap(), Some(message));
            prop_assert_eq!(received, early);
        }
    }
}
