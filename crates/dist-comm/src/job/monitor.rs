//! The control plane: heartbeats and notices, on a thread of their own so that a rank that is
//! only slow stays alive.
//!
//! The lines form a star. Its hub is the lowest rank that has not left, so when rank 0 finishes
//! early the others connect to the next.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::Endpoint;
use super::directory::{Contact, Directory, Lane};
use super::health::{Health, Notice};
use crate::Error;
use crate::net::{self, Connection, control};
use crate::service::Stop;

/// The longest pause between two looks at the lines.
const MAX_PERIOD: Duration = Duration::from_millis(200);
/// Ranks mostly finish together, and then nobody needs a new hub.
const HANDOVER_DELAY: Duration = Duration::from_millis(100);
const HANG_UP_LIMIT: Duration = Duration::from_millis(500);

/// A control connection. Its messages are `Option<Notice>`: `None` is a heartbeat.
pub(crate) struct Line {
    connection: Arc<Connection>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    silence: Duration,
    /// Until then, the other side may be leaving without having seen this line.
    acknowledged: bool,
}

impl Line {
    pub(super) fn new(connection: Connection, acknowledged: bool) -> Self {
        let (unsent, received, silence) = Default::default();
        Self { connection: Arc::new(connection), unsent, received, silence, acknowledged }
    }

    pub(super) fn queue(&mut self, notice: Option<&Notice>) {
        self.unsent.extend(control::encode(&notice).unwrap_or_default());
    }

    /// Never blocks. A broken line shows when it is read.
    pub(super) fn flush(&mut self) {
        while !self.unsent.is_empty() {
            match self.connection.write(&[], &self.unsent) {
                Ok(0) => break,
                Ok(sent) => _ = self.unsent.drain(..sent),
                Err(_) => self.unsent.clear(),
            }
        }
    }

    /// Adds what has arrived to `notices`, also when the line has since closed.
    fn receive(&mut self, notices: &mut Vec<Notice>) -> io::Result<()> {
        let mut buffer = [0; 4096];
        while let count @ 1.. = self.connection.read(&mut buffer)? {
            (self.silence, self.acknowledged) = (Duration::ZERO, true);
            self.received.extend(&buffer[..count]);
            while let Some(message) = control::take::<Option<Notice>>(&mut self.received)? {
                notices.extend(message);
            }
        }
        Ok(())
    }
}

pub(super) struct Monitor {
    pub(super) directory: Arc<Directory>,
    pub(super) health: Arc<Health>,
    pub(super) limit: Duration,
}

impl Monitor {
    pub(super) fn serve(&self, stop: &Stop) {
        let interval = self.limit / 8;
        let period = interval.min(MAX_PERIOD);
        let (mut hub, mut hub_gone, mut as_new_hub) = (0, Duration::ZERO, Duration::ZERO);
        let (mut last_look, mut last_beat) = (Instant::now(), Instant::now());
        while !stop.is_requested() {
            let ready = self.wait(stop, period);
            // Time for which this process was itself stopped is not the others' silence.
            let elapsed =
                std::mem::replace(&mut last_look, Instant::now()).elapsed().min(2 * period);
            let beat = last_beat.elapsed() >= interval;
            if beat {
                last_beat = last_look;
            }
            for (rank, contact) in self.directory.take_all(Lane::Control) {
                self.adopt(rank, contact);
            }
            self.tend(&ready, elapsed, beat);

            if hub != self.directory.rank && self.health.has_left(hub) {
                hub_gone += elapsed;
                if hub_gone >= HANDOVER_DELAY {
                    hub = self.find_hub(hub, stop);
                }
            } else if hub == self.directory.rank && hub > 0 && as_new_hub < self.limit {
                as_new_hub += elapsed;
                if as_new_hub >= self.limit {
                    self.write_off_absent_ranks();
                }
            }
        }
        self.hang_up();
    }

    /// Closing a socket with heartbeats unread resets it, which can lose the last notices. So this
    /// waits for the other side, which closes on reading that this rank has left.
    fn hang_up(&self) {
        let (lines, start) = (std::mem::take(&mut *self.health.lines.lock()), Instant::now());
        lines.values().for_each(|line| line.connection.shut_down(Shutdown::Write));
        for line in lines.values().filter(|line| line.silence <= self.limit) {
            let give_up = &|| start.elapsed() > HANG_UP_LIMIT;
            _ = io::copy(&mut line.connection.until(give_up), &mut io::sink());
        }
    }

    /// The ranks whose lines have something to read.
    fn wait(&self, stop: &Stop, period: Duration) -> Vec<usize> {
        let connection = |(&rank, line): (&usize, &Line)| (rank, line.connection.clone());
        let lines: Vec<_> = self.health.lines.lock().iter().map(connection).collect();
        // A new line's first notices may have been decrypted along with the end of its handshake.
        let unread = lines.iter().filter(|(_, connection)| connection.holds_unread_bytes());
        let unread: Vec<_> = unread.map(|(rank, _)| *rank).collect();
        if !unread.is_empty() {
            return unread;
        }
        let watched = lines.iter().map(|(_, connection)| PollFd::new(&**connection, PollFlags::IN));
        let mut watched: Vec<_> = watched.chain([stop.watched()]).collect();
        net::poll(&mut watched, period);
        let ready = lines.iter().zip(&watched).filter(|(_, it)| !it.revents().is_empty());
        ready.map(|((rank, _), _)| *rank).collect()
    }

    fn tend(&self, ready: &[usize], elapsed: Duration, beat: bool) {
        let lines = &mut *self.health.lines.lock();
        for line in lines.values_mut() {
            line.silence += elapsed;
            if beat {
                line.queue(None);
            }
        }
        for &rank in ready {
            self.read(rank, lines);
        }
        if let Some((&rank, _)) = lines.iter().find(|(_, line)| line.silence > self.limit) {
            let error = Error::Unresponsive { rank, limit: self.limit };
            self.health.spread(&Notice::Failed(error), None, lines);
        }
        // Once for all that was heard: when a job ends, every rank hears of every other's leaving.
        lines.values_mut().for_each(Line::flush);
    }

    fn read(&self, rank: usize, lines: &mut BTreeMap<usize, Line>) {
        let Some(line) = lines.get_mut(&rank) else { return };
        let mut notices = Vec::new();
        let received = line.receive(&mut notices);
        let open = received.is_ok();
        let acknowledged = line.acknowledged;
        for notice in &notices {
            self.health.spread(notice, Some(rank), lines);
        }
        // The others hang up on a rank that has left, and that is no failure of theirs.
        if self.health.has_left(rank) || !open && self.health.has_left(self.directory.rank) {
            lines.remove(&rank);
        } else if let Err(error) = received {
            lines.remove(&rank);
            let reason = "it was killed, crashed, or exited without dropping its group".to_owned();
            let notice = match error.kind() {
                ErrorKind::InvalidData => {
                    Notice::Failed(Error::Lost { rank, reason: error.to_string() })
                }
                _ if acknowledged => Notice::Failed(Error::Lost { rank, reason }),
                _ => Notice::Left(rank),
            };
            self.health.spread(&notice, None, lines);
        }
    }

    fn adopt(&self, rank: usize, contact: Contact) {
        let Endpoint::Socket(connection) = contact.endpoint else { return };
        let mut line = Line::new(connection, false);
        let mut lines = self.health.lines.lock();
        line.queue(None);
        self.health.history().iter().for_each(|notice| line.queue(Some(notice)));
        line.flush();
        lines.insert(rank, line);
    }

    /// Connects to the lowest rank after `old` that is still there, unless that is this one.
    fn find_hub(&self, old: usize, stop: &Stop) -> usize {
        for rank in (old + 1..self.directory.rank).filter(|&rank| !self.health.has_left(rank)) {
            let start = Instant::now();
            let give_up = || stop.is_requested() || start.elapsed() > self.limit;
            match self.directory.dial(rank, Lane::Control, None, &give_up) {
                Ok(contact) => self.adopt(rank, contact),
                Err(_) if stop.is_requested() => {}
                Err(_) if give_up() => {
                    self.health.fail(Error::Unresponsive { rank, limit: self.limit });
                }
                Err(_) => {
                    self.health.announce(Notice::Left(rank));
                    continue;
                }
            }
            return rank;
        }
        self.directory.rank
    }

    /// A rank that left together with the old hub could tell nobody.
    fn write_off_absent_ranks(&self) {
        let lines = &mut *self.health.lines.lock();
        for rank in self.directory.rank + 1..self.directory.size() {
            if !lines.contains_key(&rank) {
                self.health.spread(&Notice::Left(rank), None, lines);
            }
        }
    }
}
