//! How an attempt ends: by its ranks' success or failure, or by a signal.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use libc::{SIGINT, SIGTERM};

use super::{Coordinator, Phase};
use crate::launch::LaunchError;
use crate::launch::cause::Evidence;
use crate::launch::error::{signal_exit_code, signal_name};
use crate::launch::events::asks_to_end;
use crate::launch::protocol::{End, Message};

/// One start of all ranks. If they are elastic, it may last through many generations.
pub(super) struct Attempt {
    /// The ranks of each host of the generation that is not idle yet.
    pub(super) busy: BTreeMap<usize, Range<usize>>,
    pub(super) stage: Stage,
    pub(super) evidence: Evidence,
    /// Whether every host has been told that the ranks will not regroup again.
    pub(super) is_disbanded: bool,
    /// Whether this leader started the generation, and so runs its rank 0.
    pub(super) is_own: bool,
    /// Whether a host's ranks have done their work. Rank 0's last duties may then take any time.
    pub(super) is_concluding: bool,
    aborted: bool,
    /// A host that is leaving because of a signal.
    pub(super) leaver: Option<usize>,
    /// When the ranks of any host last got SIGUSR1, and SIGUSR2.
    pub(super) warnings: BTreeMap<i32, Instant>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The ranks cannot regroup, or no longer will. Any failure ends them all.
    Fixed,
    /// Elastic ranks are in their group. `is_yielding` says that they were asked to leave it.
    Training { is_yielding: bool },
    /// Their group has ended.
    Regrouping { since: Instant },
}

impl Attempt {
    pub(super) fn new(busy: BTreeMap<usize, Range<usize>>, stage: Stage) -> Self {
        Self {
            busy,
            stage,
            evidence: Evidence::default(),
            is_disbanded: false,
            is_own: true,
            is_concluding: false,
            aborted: false,
            leaver: None,
            warnings: BTreeMap::new(),
        }
    }

    /// That of elastic ranks whose leader was lost at `since`.
    pub(super) fn taken_over(since: Instant) -> Self {
        Self { is_own: false, ..Self::new(BTreeMap::new(), Stage::Regrouping { since }) }
    }

    /// The warning that a rank's `end` answers, if any. A program may also handle one and go on,
    /// and its crash after that is a failure like any other.
    pub(super) fn warning_behind(&self, end: &End, now: Instant, grace: Duration) -> Option<i32> {
        let names =
            |signal| [End::Killed(signal), End::Exited(signal_exit_code(signal))].contains(end);
        let is_prompt = |at: Instant| matches!(end, End::Exited(1..=128)) && now - at <= grace;
        let mut warnings = self.warnings.iter();
        // A rank that saves because its peers do may not know which signal they had.
        let found =
            warnings.find(|&(&signal, &at)| names(signal) || names(SIGTERM) || is_prompt(at));
        found.map(|(&signal, _)| signal)
    }
}

impl Coordinator {
    pub(super) fn ended(&mut self, node: usize, rank: usize, end: End) {
        let Phase::Running(attempt) = &self.phase else { return };
        if !attempt.busy.contains_key(&node) || attempt.evidence.end_of(rank).is_some() {
            return;
        }
        if attempt.stage != Stage::Fixed {
            if self.members.get(&node).is_some_and(|member| member.is_leaving) {
                return;
            }
            self.disband();
        }
        let Phase::Running(attempt) = &mut self.phase else { return };
        // After a signal, the other ranks keep their whole grace period.
        let is_news = end != End::SUCCESS && !attempt.aborted && attempt.evidence.signal.is_none();
        let warning = attempt.warning_behind(&end, self.now, self.rules.grace);
        attempt.evidence.ends.push((rank, end));
        if is_news {
            attempt.aborted = warning.is_none();
            attempt.evidence.signal = warning;
            attempt.is_disbanded = true;
            self.last_signal = self.last_signal.or(warning);
            self.send_to_busy(&warning.map_or(Message::Abort, Message::PassOn));
        }
    }

    pub(super) fn signalled(&mut self, node: usize, signal: i32) {
        let is_elastic = matches!(&self.phase, Phase::Running(it) if it.stage != Stage::Fixed);
        let is_needed = self.staying().filter(|it| it.0 != node).count() < self.rules.min_hosts
            || (is_elastic && !self.has_survivor_beside(node));
        // Ctrl-C where the progress is shown means the job. Other signals may mean only the host.
        if node == self.own && (!is_elastic || is_needed || signal == SIGINT) {
            self.last_signal = Some(signal);
        } else if let Some(member) = self.members.get_mut(&node) {
            member.is_leaving = true;
            self.record.history.note_ended(member.id);
            self.notice(format!("node {node} got {} and leaves", signal_name(signal)));
        }
        let Phase::Running(attempt) = &mut self.phase else { return };
        if node != self.own && !attempt.busy.contains_key(&node) {
            return;
        }
        if is_needed {
            self.last_signal = Some(signal);
        }
        if is_elastic && self.last_signal.is_none() {
            // Its ranks stop the others at the end of a step, or die. Then the others regroup.
            attempt.leaver = Some(node);
            return;
        }
        self.disband();
        let Phase::Running(attempt) = &mut self.phase else { return };
        if !attempt.aborted && !attempt.evidence.signal.is_some_and(asks_to_end) {
            attempt.evidence.signal = Some(signal);
            attempt.leaver = Some(node);
            attempt.is_disbanded = true;
            self.send_to_busy(&Message::PassOn(signal));
        }
    }

    /// Once no process of the attempt is left, ends the job or begins to gather hosts for the next.
    pub(super) fn close_attempt(&mut self) {
        let Phase::Running(attempt) = &self.phase else { return };
        if attempt.stage != Stage::Fixed || !attempt.busy.is_empty() {
            return;
        }
        let verdict = match self.last_signal {
            Some(signal) if attempt.evidence.ends.is_empty() => {
                Err(LaunchError::Interrupted { signal })
            }
            _ => attempt.evidence.verdict(),
        };
        let reason = match (&verdict, attempt.leaver) {
            _ if self.last_signal.is_some() || !self.record.may_restart() => None,
            // A program that is not there will not be there next time.
            (Err(LaunchError::Start(_)), _) => None,
            (_, Some(node)) => Some(format!("node {node} has left")),
            (Err(error), None) => Some(error.to_string()),
            (Ok(()), None) => None,
        };
        let Some(reason) = reason else { return self.finish(verdict) };
        self.phase = Phase::Gathering { since: self.now, enough_since: None };
        self.notice_restart(&reason);
        if self.staying().count() < self.rules.min_hosts {
            self.notice(format!("waiting for {}", self.missing(|_| true)));
        }
    }

    pub(super) fn notice_restart(&mut self, reason: &str) {
        let number = self.record.restarts + 1;
        self.notice(format!("{reason}; restart {number} of {}", self.record.max_restarts));
    }
}
