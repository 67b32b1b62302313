//! Decides when attempts start and end, and on which hosts. It has no socket and no clock: its
//! driver feeds it messages and the time, and carries out its [`Action`]s.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use libc::SIGTERM;

use super::cause::Evidence;
use super::error::{signal_exit_code, signal_name};
use super::events::asks_to_end;
use super::protocol::{End, Join, Message, Placement};
use super::{LaunchError, MAX_RANKS};

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) min_hosts: usize,
    pub(super) max_hosts: usize,
    pub(super) encryption: bool,
    pub(super) max_restarts: usize,
    /// How long ranks have to save and exit after a signal.
    pub(super) grace: Duration,
    /// How long the first attempt waits for more than `min_hosts`.
    pub(super) last_call: Duration,
    /// How long any attempt waits for `min_hosts`.
    pub(super) join_timeout: Duration,
}

/// Hosts are named by their node rank.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Start(Vec<(usize, Placement)>),
    Send(usize, Message),
    /// Tell the user.
    Notice(String),
}

pub(super) struct Coordinator {
    rules: Rules,
    /// The number of ranks on each host that can take part in the next attempt.
    members: BTreeMap<usize, usize>,
    phase: Phase,
    restarts: usize,
    /// Set when the job must not start again.
    last_signal: Option<i32>,
    actions: VecDeque<Action>,
    /// The time of the last poll.
    now: Instant,
}

enum Phase {
    Gathering { since: Instant, enough_since: Option<Instant> },
    Running(Attempt),
    Finished,
}

struct Attempt {
    /// The ranks of each host that is not idle yet.
    busy: BTreeMap<usize, Range<usize>>,
    evidence: Evidence,
    aborted: bool,
    /// A host that is leaving because of a signal.
    leaver: Option<usize>,
    /// When the ranks of any host last got SIGUSR1, and SIGUSR2.
    warnings: BTreeMap<i32, Instant>,
}

impl Attempt {
    /// The warning that a rank's `end` answers, if any. A program may also handle one and go on,
    /// and its crash after that is a failure like any other.
    fn warning_behind(&self, end: &End, now: Instant, grace: Duration) -> Option<i32> {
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
    pub(super) fn new(rules: Rules, own_ranks: usize, now: Instant) -> Self {
        Self {
            rules,
            members: BTreeMap::from([(0, own_ranks)]),
            phase: Phase::Gathering { since: now, enough_since: None },
            restarts: 0,
            last_signal: None,
            actions: VecDeque::new(),
            now,
        }
    }

    /// Admits a host, or says why not. One that comes during an attempt joins the next.
    pub(super) fn join(&mut self, join: &Join) -> Result<(), String> {
        let Rules { min_hosts, max_hosts, .. } = self.rules;
        let node = join.node_rank;
        let still_busy = matches!(&self.phase, Phase::Running(now) if now.busy.contains_key(&node));
        if (join.min_hosts, join.max_hosts) != (min_hosts, max_hosts) || node >= max_hosts {
            return Err(format!(
                "node {node} expects {}:{} hosts, but node 0 expects {min_hosts}:{max_hosts}",
                join.min_hosts, join.max_hosts
            ));
        } else if join.encryption != self.rules.encryption {
            let (on, off) = if join.encryption { (node, 0) } else { (0, node) };
            return Err(format!(
                "node {on} has encryption on, but node {off} has it off: give --no-encryption or \
                 DISTKIT_ENCRYPTION=0 to all hosts or to none"
            ));
        } else if self.members.contains_key(&node) || still_busy {
            return Err(format!("another launcher has already joined as node {node}"));
        } else if !(1..=MAX_RANKS - self.members.values().sum::<usize>()).contains(&join.ranks) {
            return Err(format!("node {node}'s {} ranks do not fit in the job", join.ranks));
        }
        match self.phase {
            Phase::Finished => return Err("the job has ended".into()),
            Phase::Running(_) => self.notice(format!("node {node} will join at the next restart")),
            Phase::Gathering { .. } => {}
        }
        self.members.insert(node, join.ranks);
        Ok(())
    }

    pub(super) fn receive(&mut self, node: usize, message: Message) {
        match (message, &mut self.phase) {
            (Message::Signalled(signal), _) => self.signalled(node, signal),
            (Message::Warned(signal), Phase::Running(attempt)) => {
                attempt.warnings.insert(signal, self.now);
            }
            (Message::Ended { rank, end }, _) => self.ended(node, rank, end),
            (Message::Idle { blames }, Phase::Running(attempt)) => {
                attempt.busy.remove(&node);
                attempt.evidence.blames.extend(blames);
            }
            _ => {}
        }
    }

    /// The link to `node` has closed or fallen silent.
    pub(super) fn lose(&mut self, node: usize, reason: String) {
        let was_member = self.members.remove(&node).is_some();
        let error = LaunchError::HostLost { node, reason };
        let Phase::Running(attempt) = &mut self.phase else {
            if was_member && !matches!(self.phase, Phase::Finished) {
                self.notice(error.to_string());
            }
            return;
        };
        for rank in attempt.busy.get(&node).cloned().unwrap_or_default() {
            self.ended(node, rank, End::Unknown(error.clone()));
        }
        self.receive(node, Message::Idle { blames: Vec::new() });
    }

    /// The next thing to do. Call it until it gives `None`, after each input and as time passes.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Action> {
        self.now = now;
        if matches!(&self.phase, Phase::Running(attempt) if attempt.busy.is_empty()) {
            self.close_attempt(now);
        }
        self.gather(now);
        self.actions.pop_front()
    }

    fn ended(&mut self, node: usize, rank: usize, end: End) {
        let Phase::Running(attempt) = &mut self.phase else { return };
        let is_its_rank = attempt.busy.get(&node).is_some_and(|ranks| ranks.contains(&rank));
        if !is_its_rank || attempt.evidence.end_of(rank).is_some() {
            return;
        }
        // After a signal, the other ranks keep their whole grace period.
        if end != End::SUCCESS && !attempt.aborted && attempt.evidence.signal.is_none() {
            let warning = attempt.warning_behind(&end, self.now, self.rules.grace);
            attempt.aborted = warning.is_none();
            attempt.evidence.signal = warning;
            self.last_signal = self.last_signal.or(warning);
            let message = warning.map_or(Message::Abort, Message::PassOn);
            self.actions
                .extend(attempt.busy.keys().map(|&node| Action::Send(node, message.clone())));
        }
        attempt.evidence.ends.push((rank, end));
    }

    fn signalled(&mut self, node: usize, signal: i32) {
        if node == 0 {
            self.last_signal = Some(signal);
        } else {
            self.members.remove(&node);
            self.notice(format!("node {node} got {} and leaves", signal_name(signal)));
        }
        let Phase::Running(attempt) = &mut self.phase else { return };
        if node != 0 && !attempt.busy.contains_key(&node) {
            return;
        }
        if node != 0 && self.members.len() < self.rules.min_hosts {
            self.last_signal = Some(signal);
        }
        if !attempt.aborted && !attempt.evidence.signal.is_some_and(asks_to_end) {
            (attempt.evidence.signal, attempt.leaver) = (Some(signal), Some(node));
            let pass_on = |&node| Action::Send(node, Message::PassOn(signal));
            self.actions.extend(attempt.busy.keys().map(pass_on));
        }
    }

    fn close_attempt(&mut self, now: Instant) {
        let next = Phase::Gathering { since: now, enough_since: None };
        let Phase::Running(attempt) = std::mem::replace(&mut self.phase, next) else { return };
        let verdict = attempt.evidence.verdict();
        let reason = match (&verdict, attempt.leaver) {
            _ if self.last_signal.is_some() || self.restarts == self.rules.max_restarts => None,
            // A program that is not there will not be there next time.
            (Err(LaunchError::Start(_)), _) => None,
            (_, Some(node)) => Some(format!("node {node} has left")),
            (Err(error), None) => Some(error.to_string()),
            (Ok(()), None) => None,
        };
        let Some(reason) = reason else { return self.finish(verdict) };
        self.restarts += 1;
        self.notice(format!("{reason}; restart {} of {}", self.restarts, self.rules.max_restarts));
        if self.members.len() < self.rules.min_hosts {
            self.notice(format!("waiting for {}", self.missing()));
        }
    }

    fn gather(&mut self, now: Instant) {
        let Phase::Gathering { since, enough_since } = &mut self.phase else { return };
        let (hosts, rules) = (self.members.len(), &self.rules);
        *enough_since = (hosts >= rules.min_hosts).then(|| enough_since.unwrap_or(now));
        let no_more_to_come = hosts == rules.max_hosts || self.restarts > 0;
        match (self.last_signal, *enough_since) {
            (Some(signal), _) => self.finish(Err(LaunchError::Interrupted { signal })),
            (None, Some(enough)) if no_more_to_come || now - enough >= rules.last_call => {
                self.start();
            }
            (None, None) if now - *since >= rules.join_timeout => {
                let (missing, limit) = (self.missing(), self.rules.join_timeout);
                self.finish(Err(LaunchError::Start(format!(
                    "{missing} did not join in {limit:?}"
                ))));
            }
            _ => {}
        }
    }

    fn start(&mut self) {
        let (size, nodes) = (self.members.values().sum(), self.members.len());
        if nodes < self.rules.max_hosts {
            self.notice(format!("going on without {}", self.missing()));
        }
        let (restarts, max_restarts) = (self.restarts, self.rules.max_restarts);
        let (mut busy, mut placements, mut first_rank) = (BTreeMap::new(), Vec::new(), 0);
        for (node, (&node_rank, &ranks)) in self.members.iter().enumerate() {
            let placement = Placement { first_rank, size, node, nodes, restarts, max_restarts };
            placements.push((node_rank, placement));
            busy.insert(node_rank, first_rank..first_rank + ranks);
            first_rank += ranks;
        }
        self.actions.push_back(Action::Start(placements));
        let evidence = Evidence::default();
        let warnings = BTreeMap::new();
        self.phase =
            Phase::Running(Attempt { busy, evidence, aborted: false, leaver: None, warnings });
    }

    /// Ends the job. No host may be busy.
    pub(super) fn finish(&mut self, outcome: Result<(), LaunchError>) {
        self.phase = Phase::Finished;
        let finish = |&node| Action::Send(node, Message::Finish(outcome.clone()));
        self.actions.extend(self.members.keys().map(finish));
    }

    fn missing(&self) -> String {
        const LISTED: usize = 16;
        let count = self.rules.max_hosts - self.members.len();
        let absent = (0..self.rules.max_hosts).filter(|node| !self.members.contains_key(node));
        let list = absent.take(LISTED).map(|node| node.to_string()).collect::<Vec<_>>().join(", ");
        match count {
            1 => format!("node {list}"),
            ..=LISTED => format!("nodes {list}"),
            _ => format!("nodes {list} and {} more", count - LISTED),
        }
    }

    fn notice(&mut self, text: String) {
        self.actions.push_back(Action::Notice(text));
    }
}

#[cfg(test)]
mod tests;
