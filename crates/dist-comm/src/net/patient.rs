//! Reads and writes that block, up to a deadline.

use std::io::{self, Read, Write};

use rustix::event::PollFlags;

use super::connection::Connection;
use super::socket::Deadline;

/// A connection as a blocking stream. A wait that reaches the deadline is an error of the kind
/// [`io::ErrorKind::TimedOut`].
pub(crate) struct Patient<'a> {
    connection: &'a Connection,
    deadline: Deadline<'a>,
}

impl Connection {
    /// A stream that blocks until `give_up` says otherwise.
    pub(crate) fn until<'a>(&'a self, give_up: &'a dyn Fn() -> bool) -> Patient<'a> {
        Patient { connection: self, deadline: Deadline::When(give_up) }
    }

    /// A stream that blocks until nothing has moved for `limit`.
    pub(crate) fn until_silent_for(&self, limit: std::time::Duration) -> Patient<'_> {
        Patient { connection: self, deadline: Deadline::Silence(limit) }
    }
}

impl Patient<'_> {
    fn retry(
        &self,
        events: PollFlags,
        mut attempt: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match attempt()? {
                0 => self.connection.wait(events, self.deadline)?,
                count => return Ok(count),
            }
        }
    }
}

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, || self.connection.read(buffer))
    }
}

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, || self.connection.write(&[], bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
