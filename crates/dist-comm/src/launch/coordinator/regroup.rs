//! How an attempt of elastic ranks goes on when it loses a rank or a host, or gains a host.

use std::time::Duration;

use super::attempt::Stage;
use super::{Coordinator, Member, Phase};
use crate::launch::LaunchError;
use crate::launch::cause::Evidence;
use crate::launch::protocol::{Casualty, Message, State};

/// A regroup that takes longer than this is explained to the user.
const QUIET_WAIT: Duration = Duration::from_secs(3);

fn is_waiting(member: &Member) -> bool {
    matches!(member.state, State::Waiting { .. })
}

impl Coordinator {
    pub(super) fn note_elastic(&mut self) {
        self.record.is_elastic = true;
        if let Phase::Running(attempt) = &mut self.phase
            && attempt.stage == Stage::Fixed
            && !attempt.is_disbanded
        {
            attempt.stage = Stage::Training { is_yielding: false };
            // A rank that has already ended will never be waiting.
            if !attempt.evidence.ends.is_empty() {
                self.disband();
            }
        }
    }

    /// Stops waiting for the ranks of `node`, which have ended or cannot be reached.
    pub(super) fn drop_from_attempt(&mut self, node: usize) {
        if let Phase::Running(attempt) = &mut self.phase
            && attempt.busy.remove(&node).is_some()
        {
            self.interrupt();
        }
    }

    /// Whether the job's state would outlive the host `node`. A host that waits to join has none.
    pub(super) fn has_survivor_beside(&self, node: usize) -> bool {
        let Phase::Running(attempt) = &self.phase else { return false };
        self.staying().any(|(other, _)| other != node && attempt.busy.contains_key(&other))
    }

    /// Ends the group of elastic ranks.
    fn interrupt(&mut self) {
        if let Phase::Running(attempt) = &mut self.phase
            && let Stage::Training { .. } = attempt.stage
        {
            attempt.stage = Stage::Regrouping { since: self.now };
            self.send_to_busy(&Message::Interrupt);
        }
    }

    /// Lets elastic ranks end, each with the outcome that it has.
    pub(super) fn disband(&mut self) {
        if let Phase::Running(attempt) = &mut self.phase
            && attempt.stage != Stage::Fixed
        {
            attempt.stage = Stage::Fixed;
            attempt.is_disbanded = true;
            attempt.leaver = None;
            self.send_to_all(&Message::Disband);
        }
    }

    pub(super) fn tend_elastic_attempt(&mut self) {
        for node in Vec::from_iter(self.staying().map(|(node, _)| node)) {
            if matches!(&self.phase, Phase::Running(attempt) if attempt.stage != Stage::Fixed) {
                self.tend_member(node);
            }
        }
        let Phase::Running(attempt) = &mut self.phase else { return };
        if attempt.stage == Stage::Fixed {
            return;
        }
        let own = &self.members[&self.own];
        if own.is_leaving && own.state == State::Idle {
            return self.part();
        }
        let inside = attempt.busy.keys().filter_map(|node| self.members.get(node));
        let states = Vec::from_iter(inside.filter(|it| !it.is_leaving).map(|it| &it.state));
        let are_done = states.iter().all(|&state| *state == State::Waiting { is_done: true });
        let has_failed = states.contains(&&State::Waiting { is_done: false });
        attempt.is_concluding |= states.contains(&&State::Waiting { is_done: true });
        // Ranks also return when a host's signal has stopped them, with their work half done.
        let is_finished = are_done && attempt.is_own && attempt.leaver.is_none() && !own.is_leaving;
        match attempt.stage {
            _ if is_finished => self.disband(),
            Stage::Training { .. } if has_failed || are_done => self.interrupt(),
            Stage::Training { is_yielding: false } => self.yield_to_newcomers(),
            Stage::Regrouping { since } => self.regroup(self.now - since),
            _ => {}
        }
    }

    fn tend_member(&mut self, node: usize) {
        match self.members[&node].state.clone() {
            State::Idle => {
                let placement = self.provisional_placement(node);
                self.members.entry(node).and_modify(|member| member.state = State::Busy);
                self.announce();
                self.send(node, Message::Prepare(placement));
            }
            State::Damaged(casualty) => self.mend(node, casualty),
            _ => {}
        }
    }

    /// Replaces a rank if the restarts allow. Otherwise its host leaves, or the attempt fails.
    fn mend(&mut self, node: usize, Casualty { rank, end, is_unfit }: Casualty) {
        let Phase::Running(attempt) = &self.phase else { return };
        let is_inside = attempt.busy.contains_key(&node);
        let is_warned = attempt.warning_behind(&end, self.now, self.rules.grace).is_some();
        let is_dispensable = self.has_survivor_beside(node)
            && (is_unfit || self.rules.min_hosts < self.rules.max_hosts);
        let evidence = Evidence { ends: vec![(rank, end.clone())], ..Evidence::default() };
        let error = evidence.verdict().err().unwrap_or_else(|| {
            LaunchError::Start(format!("rank {rank} exited before it had joined the job"))
        });
        self.members.entry(node).and_modify(|member| member.state = State::Busy);
        if is_inside && is_warned {
            self.ended(node, rank, end);
        } else if !is_unfit && self.record.may_restart() {
            self.notice_restart(&error.to_string());
            self.record.restarts += 1;
            self.send(node, Message::Replace { restarts: self.record.restarts });
            if is_inside {
                self.interrupt();
            }
        } else if is_dispensable || !is_inside {
            self.notice(format!("node {node} leaves, since its {error}"));
            self.members.entry(node).and_modify(|member| member.is_leaving = true);
            self.send(node, Message::Finish(Err(error)));
            self.drop_from_attempt(node);
        } else {
            self.ended(node, rank, end);
        }
    }

    fn yield_to_newcomers(&mut self) {
        let Phase::Running(attempt) = &self.phase else { return };
        let is_inside = |node: usize| attempt.busy.contains_key(&node);
        let has_newcomer = self.staying().any(|(node, it)| !is_inside(node) && is_waiting(it));
        let next = self.staying().filter(|&(node, it)| is_inside(node) || is_waiting(it));
        let next = next.map(|(_, member)| member.id).collect();
        if has_newcomer
            && self.record.history.obstacle(&next).is_none()
            && let Phase::Running(attempt) = &mut self.phase
        {
            attempt.stage = Stage::Training { is_yielding: true };
            self.send_to_busy(&Message::Yield);
        }
    }

    /// Starts the next generation once it can, for ranks that have been without one for `waited`.
    fn regroup(&mut self, waited: Duration) {
        let Phase::Running(attempt) = &self.phase else { return };
        if self.members[&self.own].is_leaving {
            return;
        }
        // A host that is in the generation and still follows is never left out of the next. Its
        // launcher counts on that when it takes a closed link for the end of this one.
        let is_awaited = |node: usize| node == self.own || attempt.busy.contains_key(&node);
        let late = self.staying().find(|&(node, member)| is_awaited(node) && !is_waiting(member));
        let obstacle = match late {
            Some((node, _)) if node == self.own && attempt.is_own && attempt.is_concluding => {
                return;
            }
            Some((node, _)) => Some(format!("node {node}'s ranks were not ready to regroup")),
            None => self.obstacle(is_waiting),
        };
        match obstacle {
            None if self.expects_more_survivors() => {}
            None => self.start(is_waiting, true),
            Some(obstacle) if waited >= self.rules.join_timeout => self.give_up(&obstacle),
            Some(obstacle) if waited >= QUIET_WAIT && !self.has_explained_wait => {
                self.has_explained_wait = true;
                self.notice(format!(
                    "{obstacle} so far; waiting up to {:?}",
                    self.rules.join_timeout
                ));
            }
            Some(_) => {}
        }
    }
}
