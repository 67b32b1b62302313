//! Copies a rank's output to the launcher's, a whole line at a time.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe, and an end to a writer that could not be killed.
const READS_AFTER_END: usize = 32;

/// A line of the launcher's own. Unlike `eprintln!`, it survives a closed standard error.
pub(super) fn notice(text: impl Display) {
    let _ = io::stderr().write_all(format!("distkit: {text}\n").as_bytes());
}

/// Whether `stream` is a pipe or a socket, whose writer gets SIGPIPE once its reader has gone.
pub(super) fn can_break(stream: impl AsFd) -> bool {
    let kind = fstat(stream).map(|status| FileType::from_raw_mode(status.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::Socket))
}

/// Runs until `source` ends, or is empty after `ended` has become readable. With no prefix, bytes
/// are passed on as they come. What `sink` refuses is dropped: a lost terminal must not cost a run.
pub(super) fn pump(
    mut source: impl Read + AsFd,
    sink: impl Write,
    prefix: Option<impl Fn() -> String>,
    ended: impl AsFd,
) {
    let mut lines = Lines { prefix: String::new(), sink, pending: Vec::new() };
    let mut buffer = vec![0; READ_BYTES];
    let mut reads_left = READS_AFTER_END;
    while reads_left > 0 {
        let mut fds = [PollFd::new(&source, PollFlags::IN), PollFd::new(&ended, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_err()
            || fds[0].revents().is_empty()
        {
            break;
        }
        reads_left -= usize::from(!fds[1].revents().is_empty());
        let Ok(len @ 1..) = source.read(&mut buffer) else { break };
        let _ = match &prefix {
            Some(prefix) => {
                lines.prefix = prefix();
                lines.push(&buffer[..len])
            }
            None => lines.write(&buffer[..len]),
        };
    }
    let _ = lines.finish();
}

struct Lines<W> {
    prefix: String,
    sink: W,
    pending: Vec<u8>,
}

impl<W: Write> Lines<W> {
    fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut complete = Vec::new();
        for &byte in bytes {
            // A progress bar ends its lines with a lone carriage return.
            if self.pending.last() == Some(&b'\r') && byte != b'\n' {
                self.complete_line(&mut complete);
            }
            self.pending.push(byte);
            if byte == b'\n' {
                self.complete_line(&mut complete);
            } else if self.pending.len() == MAX_LINE_BYTES {
                self.pending.push(b'\n');
                self.complete_line(&mut complete);
            }
        }
        self.write(&complete)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        // One call holds the stream's lock, so that lines of different ranks never mix.
        self.sink.write_all(bytes)?;
        self.sink.flush()
    }

    fn complete_line(&mut self, complete: &mut Vec<u8>) {
        complete.extend_from_slice(self.prefix.as_bytes());
        complete.append(&mut self.pending);
    }

    fn finish(&mut self) -> io::Result<()> {
        if self.pending.is_empty() { Ok(()) } else { self.push(b"\n") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefixed(text: &[u8], piece: usize) -> Vec<u8> {
        let mut lines = Lines { prefix: "> ".into(), sink: Vec::new(), pending: Vec::new() };
        text.chunks(piece).for_each(|bytes| lines.push(bytes).unwrap());
        lines.finish().unwrap();
        lines.sink
    }

    #[test]
    fn lines_are_the_same_however_they_arrive() {
        for piece in 1..20 {
            let output = prefixed(b"a\n\nb\r\n1%\r2%\r\xff no end", piece);
            assert_eq!(output, b"> a\n> \n> b\r\n> 1%\r> 2%\r> \xff no end\n");
        }
    }

    #[test]
    fn an_endless_line_is_passed_on_in_pieces() {
        let output = prefixed(&vec![b'x'; MAX_LINE_BYTES + 3], 4096);
        assert!(output.ends_with(b"x\n> xxx\n"));
    }
}
