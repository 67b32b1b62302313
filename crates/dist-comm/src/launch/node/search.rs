//! Which addresses a launcher dials next, while it looks for other launchers of its job.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// A peer that has not yet noticed the same failure will do so in a moment.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// So that a thousand hosts that lose their leader do not open a million connections.
const MAX_DIALS: usize = 8;
const MAX_HINTS: usize = 8;

#[derive(Default)]
pub(super) struct Search {
    /// The addresses of the master.
    pub(super) seeds: Vec<SocketAddr>,
    /// Where other launchers have said that a leader is, the newest first.
    hints: VecDeque<SocketAddr>,
    /// Addresses that have turned out to be this launcher's.
    own: BTreeSet<SocketAddr>,
    dialling: BTreeSet<SocketAddr>,
    /// For each address that has been tried, when to try again, and the pause before that.
    retries: BTreeMap<SocketAddr, (Instant, Duration)>,
}

impl Search {
    /// Starts anew, with no pauses.
    pub(super) fn restart(&mut self) {
        self.retries.clear();
        self.hints.clear();
    }

    pub(super) fn hint(&mut self, address: SocketAddr) {
        if !self.hints.contains(&address) {
            self.hints.push_front(address);
            self.hints.truncate(MAX_HINTS);
            self.retries.remove(&address);
        }
    }

    pub(super) fn note_own(&mut self, address: SocketAddr) {
        self.own.insert(address);
    }

    /// The addresses to dial now: of the hints, `known` and the seeds, those that have waited longest.
    pub(super) fn due(&mut self, known: &[SocketAddr], now: Instant) -> Vec<SocketAddr> {
        let mut seen = &self.own | &self.dialling;
        let all = self.hints.iter().chain(known).chain(&self.seeds).copied();
        let due_at = |address: &SocketAddr| self.retries.get(address).map(|&(at, _)| at);
        let mut due = Vec::from_iter(all.filter(|it| due_at(it) <= Some(now) && seen.insert(*it)));
        due.sort_by_key(due_at);
        due.truncate(MAX_DIALS.saturating_sub(self.dialling.len()));
        self.dialling.extend(&due);
        due
    }

    /// Notes that a dial is over, whatever came of it.
    pub(super) fn tried(&mut self, address: SocketAddr, now: Instant) {
        self.dialling.remove(&address);
        let last = self.retries.get(&address).map(|&(_, pause)| pause);
        let pause = last.map_or(FIRST_PAUSE, |last| (2 * last).min(LONGEST_PAUSE));
        self.retries.insert(address, (now + pause, pause));
    }

    pub(super) fn has_tried_every_seed(&self) -> bool {
        self.seeds.iter().all(|seed| self.retries.contains_key(seed) || self.own.contains(seed))
    }
}
