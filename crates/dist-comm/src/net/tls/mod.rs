//! TLS 1.3 on a non-blocking socket. All the cryptography is rustls's, and so is the change to new
//! keys before the old ones have protected too much.

mod setup;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::ops::Range;

use rustix::event::PollFlags;
use socket2::Socket;

pub(super) use self::setup::Role;
use super::socket::{self, Deadline};

/// The most that one write encrypts, and so the most that waits here while the socket is full.
/// A quarter of it costs an all-reduce up to a tenth of its speed, in system calls.
const MAX_WRITE_BYTES: usize = 256 << 10;
/// The most that one read takes from the socket. rustls would take one record of 16 KiB at a time.
const MAX_READ_BYTES: usize = 128 << 10;
/// The most reads of the socket in one call. A peer that sends records with no data in them could
/// otherwise keep the caller from looking at its deadline.
const MAX_READS: usize = 64;
const BINDING_LABEL: &[u8] = b"EXPORTER-distkit-secret";

/// One end of a TLS session.
///
/// It never says goodbye with `close_notify`, which the other end would leave unread, so that its
/// close would be a reset. No message of ours ends with the stream, so a cut one is noticed anyway.
pub(super) struct Session {
    tls: rustls::Connection,
    /// Bytes of the caller's that are encrypted, but that the socket has not yet taken in full.
    unsent: usize,
    /// Room for what the socket gives.
    arrived: Vec<u8>,
    /// The part of it that rustls has not yet taken.
    waiting: Range<usize>,
    /// Once a record has been refused, nothing more is read or written.
    failure: Option<rustls::Error>,
}

impl Session {
    pub(super) fn new(role: Role) -> io::Result<Self> {
        setup::start(role, setup::CIPHER).map(Self::of)
    }

    fn of(mut tls: rustls::Connection) -> Self {
        tls.set_buffer_limit(Some(MAX_WRITE_BYTES));
        Self { tls, unsent: 0, arrived: vec![0; MAX_READ_BYTES], waiting: 0..0, failure: None }
    }

    /// Runs the handshake of TLS, and returns a value that only this session's two ends know.
    pub(super) fn establish(
        &mut self,
        socket: &Socket,
        deadline: Deadline<'_>,
    ) -> io::Result<[u8; 32]> {
        loop {
            while !self.flush(socket)? {
                deadline.wait(socket, PollFlags::OUT)?;
            }
            if !self.tls.is_handshaking() {
                let binding = self.tls.export_keying_material([0; 32], BINDING_LABEL, None);
                return binding.map_err(io::Error::other);
            }
            if self.waiting.is_empty() {
                deadline.wait(socket, PollFlags::IN)?;
            }
            self.receive(socket)?;
        }
    }

    /// Fills less than `into` only if it holds no more, so that the caller may then poll.
    pub(super) fn read(&mut self, socket: &Socket, into: &mut [u8]) -> io::Result<usize> {
        self.check()?;
        let mut filled = socket::moved(self.tls.reader().read(into))?;
        let mut reads = 0;
        while filled < into.len() && (reads < MAX_READS || !self.waiting.is_empty()) {
            reads += usize::from(self.waiting.is_empty());
            match self.receive(socket) {
                Ok(true) => filled += socket::moved(self.tls.reader().read(&mut into[filled..]))?,
                Ok(false) => break,
                // What came before the end of the stream counts, and the next call sees the end.
                Err(_) if filled > 0 && self.failure.is_none() => break,
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    /// Counts bytes as written only once the socket has all their records. A caller that is done
    /// can then go and compute, and its peer is not left waiting for the end of a message.
    pub(super) fn write(&mut self, socket: &Socket, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.check()?;
        if self.unsent == 0 {
            self.unsent = self.tls.writer().write_vectored(parts)?;
        } else if parts.iter().map(|part| part.len()).sum::<usize>() < self.unsent {
            return Err(io::Error::other("an earlier message was given up halfway"));
        }
        Ok(if self.flush(socket)? { std::mem::take(&mut self.unsent) } else { 0 })
    }

    pub(super) fn holds_unread_bytes(&mut self) -> bool {
        !self.waiting.is_empty() || self.tls.reader().fill_buf().is_ok()
    }

    /// Sends the records that are waiting, and says whether that was all of them.
    fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while self.tls.wants_write() {
            if socket::moved(self.tls.write_tls(&mut Sender(socket)))? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives rustls more bytes, which come from the socket if none are waiting. It decrypts the
    /// records that are then whole, and says whether there were any bytes.
    fn receive(&mut self, mut socket: &Socket) -> io::Result<bool> {
        if self.waiting.is_empty() {
            self.waiting = 0..socket::moved(socket.read(&mut self.arrived))?;
        }
        if self.waiting.is_empty() {
            return Ok(false);
        }
        let mut waiting = &self.arrived[self.waiting.clone()];
        self.waiting.start += socket::moved(self.tls.read_tls(&mut waiting))?;
        if let Err(error) = self.tls.process_new_packets() {
            self.failure = Some(error);
            // The alert lets the other end name the cause too, if it gets there.
            _ = self.flush(socket);
        }
        self.check().map(|()| true)
    }

    fn check(&self) -> io::Result<()> {
        let Some(error) = &self.failure else { return Ok(()) };
        let is_their_finding = matches!(error, rustls::Error::AlertReceived(_));
        let direction = if is_their_finding { "to" } else { "from" };
        let message = format!("data {direction} it was changed in transit (TLS: {error})");
        Err(io::Error::new(ErrorKind::InvalidData, message))
    }
}

/// A socket as rustls writes to it: many records in one system call, and no SIGPIPE.
struct Sender<'a>(&'a Socket);

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        socket::send(self.0, parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
