//! A link whose data goes through its socket.

use std::io;
use std::ops::Range;

use crate::algorithms::Fold;
use crate::net::Connection;

/// A read for a header takes this much with it, so that a short message costs one system call.
const READ_AHEAD_BYTES: usize = 8 << 10;
/// A longer write takes turns with reading. Under BBR, whole chunks written both ways at once take
/// up to twice as long on loopback; under Reno they would be up to a fifth faster.
const MAX_WRITE_BYTES: usize = 256 << 10;
/// No element is wider.
const ELEMENT_BYTES: usize = 8;

pub(super) struct Stream {
    buffer: Box<[u8]>,
    unread: Range<usize>,
}

impl Stream {
    pub(super) fn new(buffer_bytes: usize) -> Self {
        Self { buffer: vec![0; buffer_bytes.max(READ_AHEAD_BYTES)].into(), unread: 0..0 }
    }

    pub(super) fn write(connection: &Connection, head: &[u8], body: &[u8]) -> io::Result<usize> {
        connection.write(head, &body[..body.len().min(MAX_WRITE_BYTES)])
    }

    pub(super) fn read(
        &mut self,
        connection: &Connection,
        into: &mut [u8],
        fold: Option<Fold>,
    ) -> io::Result<usize> {
        let least = if fold.is_some() { into.len().min(ELEMENT_BYTES) } else { 1 };
        if self.unread.len() < least {
            if fold.is_none() && into.len() >= READ_AHEAD_BYTES {
                return connection.read(into);
            }
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let end = into.len().clamp(READ_AHEAD_BYTES, self.buffer.len());
            self.unread.end += connection.read(&mut self.buffer[self.unread.end..end])?;
        }
        let count = match self.unread.len() {
            available if available >= into.len() => into.len(),
            available if fold.is_some() => available - available % ELEMENT_BYTES,
            available => available,
        };
        let bytes = &self.buffer[self.unread.start..][..count];
        match fold {
            Some(fold) => fold(&mut into[..count], bytes),
            None => into[..count].copy_from_slice(bytes),
        }
        self.unread.start += count;
        Ok(count)
    }
}
