//! The IDX format of MNIST: a magic number, big-endian extents, and then the values.

use std::io::{self, Read};

use dist_core::element_count;

/// The most that one file may hold.
const MAX_BYTES: usize = u32::MAX as usize;
const UNSIGNED_BYTES: u8 = 8;

/// Appends the bytes of a file to `values`, and returns its `N` extents.
pub(crate) fn read<const N: usize>(
    mut reader: impl Read,
    values: &mut Vec<u8>,
) -> io::Result<[usize; N]> {
    let refuse = |reason: String| io::Error::new(io::ErrorKind::InvalidData, reason);
    let mut word = || {
        let mut bytes = [0; 4];
        let read = reader.read_exact(&mut bytes);
        read.map(|()| bytes).map_err(|error| refuse(format!("no IDX header: {error}")))
    };
    if word()? != [0, 0, UNSIGNED_BYTES, N as u8] {
        return Err(refuse(format!("it is not an IDX file of unsigned bytes with {N} axes")));
    }
    let mut extents = [0; N];
    for extent in &mut extents {
        *extent = u32::from_be_bytes(word()?) as usize;
    }
    let Ok(expected @ 1..=MAX_BYTES) = element_count(&extents) else {
        return Err(refuse(format!("its shape {extents:?} is empty or above 4 GiB")));
    };
    // Memory grows with what the file holds, not with what its header claims.
    let found = reader.take(expected as u64 + 1).read_to_end(values)?;
    if found != expected {
        let how = if found < expected { "fewer" } else { "more" };
        let reason = format!("it holds {how} than the {expected} bytes of its shape {extents:?}");
        return Err(refuse(reason));
    }
    Ok(extents)
}
