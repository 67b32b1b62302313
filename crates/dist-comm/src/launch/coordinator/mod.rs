//! What a leader decides: when attempts start and end, when their ranks regroup, and on which
//! hosts. It has no socket and no clock: it is fed messages and the time, and gives [`Action`]s.

mod admission;
mod attempt;
mod regroup;
mod start;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub(super) use self::admission::Refusal;
use self::attempt::{Attempt, Stage};
use super::LaunchError;
use super::history::{HostId, View};
use super::protocol::{End, Join, Message, Placement, Record, State};

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) min_hosts: usize,
    pub(super) max_hosts: usize,
    pub(super) encryption: bool,
    /// How long ranks have to save and exit after a signal.
    pub(super) grace: Duration,
    /// How long a host may stay silent.
    pub(super) heartbeat: Duration,
    /// How long the first attempt waits for more than `min_hosts`.
    pub(super) last_call: Duration,
    /// How long any generation waits for enough hosts.
    pub(super) join_timeout: Duration,
}

impl Rules {
    /// Whether a job with this record was asked to outlive a failure.
    pub(super) fn may_regroup(&self, record: &Record) -> bool {
        self.min_hosts < self.max_hosts || record.max_restarts > 0
    }
}

/// Hosts are named by their node rank.
#[derive(Debug)]
pub(super) enum Action {
    Start(Vec<(usize, Placement)>),
    Send(usize, Message),
    /// Tell the user.
    Notice(String),
}

/// A host that follows this leader, or the leader's own.
struct Member {
    id: HostId,
    address: SocketAddr,
    ranks: usize,
    state: State,
    /// It takes part in no later generation.
    is_leaving: bool,
    /// The generation of a `Start` that it has not answered. Until it has, its state is out of date.
    unanswered: Option<u64>,
}

pub(super) struct Coordinator {
    rules: Rules,
    /// The leader's node rank.
    own: usize,
    pub(super) record: Record,
    /// The record as the members last heard it.
    announced: Record,
    members: BTreeMap<usize, Member>,
    /// This leader's last proposal, until all its hosts have accepted it. With those that have not.
    proposal: Option<(View, BTreeSet<HostId>)>,
    /// Hosts that this launcher has lost, and so does not wait for.
    lost: BTreeSet<HostId>,
    phase: Phase,
    has_explained_wait: bool,
    /// Set when the job must not start again.
    last_signal: Option<i32>,
    actions: VecDeque<Action>,
    /// When this launcher began to lead.
    began: Instant,
    /// The time of the last poll.
    now: Instant,
}

enum Phase {
    Gathering { since: Instant, enough_since: Option<Instant> },
    Running(Attempt),
    Finished,
}

impl Coordinator {
    /// For the host that `own` describes, which has been without a generation `since` then.
    pub(super) fn new(rules: Rules, own: Join, address: SocketAddr, since: Instant) -> Self {
        let phase = match own.record.is_elastic {
            true => Phase::Running(Attempt::taken_over(since)),
            false => Phase::Gathering { since, enough_since: None },
        };
        let mut coordinator = Self {
            rules,
            own: own.node_rank,
            record: own.record.clone(),
            announced: own.record.clone(),
            members: BTreeMap::new(),
            proposal: None,
            lost: BTreeSet::new(),
            phase,
            has_explained_wait: false,
            last_signal: None,
            actions: VecDeque::new(),
            began: since,
            now: since,
        };
        coordinator.admit(own, address);
        coordinator
    }

    pub(super) fn receive(&mut self, node: usize, message: Message) {
        match (message, &mut self.phase) {
            (Message::State(state), _) => self.note_state(node, state),
            (Message::Accepted(generation), _) => self.note_acceptance(node, generation),
            (Message::Elastic, _) => self.note_elastic(),
            (Message::Quit, Phase::Running(attempt)) if attempt.busy.contains_key(&node) => {
                self.disband();
            }
            (Message::Signalled(signal), _) => self.signalled(node, signal),
            (Message::Warned(signal), Phase::Running(attempt)) => {
                attempt.warnings.insert(signal, self.now);
            }
            (Message::Ended { rank, end }, _) => self.ended(node, rank, end),
            (Message::Blames(blames), Phase::Running(attempt)) => {
                let is_of_attempt = attempt.busy.contains_key(&node);
                attempt.evidence.blames.extend(blames.into_iter().filter(|_| is_of_attempt));
            }
            _ => {}
        }
    }

    fn note_state(&mut self, node: usize, state: State) {
        let Some(member) = self.members.get_mut(&node).filter(|it| it.unanswered.is_none()) else {
            return;
        };
        member.state = state;
        if member.state == State::Idle {
            self.drop_from_attempt(node);
        }
    }

    /// The link to `node` has closed or fallen silent. `has_ended` says that its launcher is known
    /// to have exited.
    pub(super) fn lose(&mut self, node: usize, reason: String, has_ended: bool) {
        let Some(member) = self.members.remove(&node) else { return };
        self.give_up_on(member.id);
        if has_ended {
            self.record.history.note_ended(member.id);
        }
        let error = LaunchError::HostLost { node, reason };
        match &self.phase {
            Phase::Running(attempt) if attempt.stage == Stage::Fixed => {
                for rank in attempt.busy.get(&node).cloned().unwrap_or_default() {
                    self.ended(node, rank, End::Unknown(error.clone()));
                }
            }
            Phase::Finished => {}
            _ if member.is_leaving => {}
            _ => self.notice(error.to_string()),
        }
        self.drop_from_attempt(node);
    }

    /// Lets the next generation start without a wait for this host.
    pub(super) fn give_up_on(&mut self, id: HostId) {
        let history = &self.record.history;
        self.lost.retain(|&lost| history.hosts().any(|host| host.id == lost));
        self.lost.insert(id);
    }

    /// The next thing to do. Call it until it gives `None`, after each input and as time passes.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Action> {
        self.now = now;
        if self.actions.is_empty() {
            self.tend_elastic_attempt();
            self.close_attempt();
            self.gather();
            self.announce();
        }
        self.actions.pop_front()
    }

    /// Whether it needs hosts that it does not have, and would follow another leader.
    pub(super) fn is_between_generations(&self) -> bool {
        match &self.phase {
            Phase::Gathering { .. } => true,
            Phase::Running(attempt) => matches!(attempt.stage, Stage::Regrouping { .. }),
            Phase::Finished => false,
        }
    }

    /// Whether this launcher will lead no later generation.
    pub(super) fn is_ending(&self) -> bool {
        let is_leaving = self.members.get(&self.own).is_some_and(|own| own.is_leaving);
        is_leaving || self.last_signal.is_some() || matches!(self.phase, Phase::Finished)
    }

    pub(super) fn id_of(&self, node: usize) -> Option<HostId> {
        self.members.get(&node).map(|member| member.id)
    }

    /// Ends the job.
    pub(super) fn finish(&mut self, outcome: Result<(), LaunchError>) {
        self.phase = Phase::Finished;
        let told = self.members.iter().filter(|&(&node, it)| node == self.own || !it.is_leaving);
        self.actions
            .extend(told.map(|(&node, _)| Action::Send(node, Message::Finish(outcome.clone()))));
    }

    /// Lets this launcher exit. Its followers then go on under another leader.
    fn part(&mut self) {
        self.phase = Phase::Finished;
        self.send(self.own, Message::Part);
    }

    /// The members that can take part in the next generation.
    fn staying(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.members.iter().filter(|(_, it)| !it.is_leaving).map(|(&node, member)| (node, member))
    }

    fn announce(&mut self) {
        if self.announced != self.record {
            self.announced = self.record.clone();
            self.send_to_all(&Message::Record(self.record.clone().into()));
        }
    }

    fn send(&mut self, node: usize, message: Message) {
        self.actions.push_back(Action::Send(node, message));
    }

    fn send_to_all(&mut self, message: &Message) {
        self.actions.extend(self.members.keys().map(|&node| Action::Send(node, message.clone())));
    }

    /// Sends `message` to each host that has ranks in the attempt.
    fn send_to_busy(&mut self, message: &Message) {
        if let Phase::Running(attempt) = &self.phase {
            let sends = attempt.busy.keys().map(|&node| Action::Send(node, message.clone()));
            self.actions.extend(sends);
        }
    }

    fn notice(&mut self, text: String) {
        self.actions.push_back(Action::Notice(text));
    }
}

#[cfg(test)]
mod tests;
