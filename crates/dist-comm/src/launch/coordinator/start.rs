//! When a generation may start, and who has which ranks in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::attempt::{Attempt, Stage};
use super::{Action, Coordinator, Member, Phase};
use crate::Generation;
use crate::launch::LaunchError;
use crate::launch::history::{Host, View};
use crate::launch::protocol::{Placement, State};

/// The most time that a new leader gives the other survivors to find it, once it has enough. They
/// notice a silent leader up to one heartbeat apart, and those are at most a second apart.
const SURVIVORS_LIMIT: Duration = Duration::from_secs(2);

type Choice = fn(&Member) -> bool;

impl Coordinator {
    /// Starts an attempt once it can.
    pub(super) fn gather(&mut self) {
        let Phase::Gathering { since, enough_since } = self.phase else { return };
        if let Some(signal) = self.last_signal {
            return self.finish(Err(LaunchError::Interrupted { signal }));
        }
        if self.members[&self.own].is_leaving {
            return self.part();
        }
        let is_first = self.record.job.is_none();
        if !is_first && !self.record.may_restart() {
            let reason = "the job has lost a host, and has had all its restarts";
            return self.finish(Err(LaunchError::Start(reason.into())));
        }
        let late = self.staying().find(|(_, member)| member.state != State::Idle);
        let late = late.map(|(node, _)| format!("node {node}'s ranks did not end"));
        let obstacle = late.or_else(|| self.obstacle(|_| true));
        let enough_since = obstacle.is_none().then(|| enough_since.unwrap_or(self.now));
        self.phase = Phase::Gathering { since, enough_since };
        let expects_more = match enough_since {
            _ if self.staying().count() == self.rules.max_hosts => false,
            Some(enough) if is_first => self.now - enough < self.rules.last_call,
            _ => self.expects_more_survivors(),
        };
        match obstacle {
            None if expects_more => {}
            None => self.start(|_| true, false),
            Some(obstacle) if self.now - since >= self.rules.join_timeout => {
                self.give_up(&obstacle)
            }
            Some(_) => {}
        }
    }

    /// Why the members that are `chosen` cannot be the next generation, if they cannot.
    pub(super) fn obstacle(&self, chosen: Choice) -> Option<String> {
        let present = self.staying().filter(|(_, member)| chosen(member));
        let present = BTreeSet::from_iter(present.map(|(_, member)| member.id));
        if let Some(view) = self.record.history.obstacle(&present) {
            let absent = view.hosts.iter().filter(|host| !present.contains(&host.id));
            let absent = Vec::from_iter(absent.map(|host| host.node));
            let absent = list(absent.iter().copied(), absent.len());
            return Some(format!("the job may be going on elsewhere: {absent} did not answer"));
        }
        let is_enough = present.len() >= self.rules.min_hosts;
        (!is_enough).then(|| format!("{} did not join", self.missing(chosen)))
    }

    pub(super) fn give_up(&mut self, obstacle: &str) {
        let limit = self.rules.join_timeout;
        self.finish(Err(LaunchError::Start(format!("{obstacle} in {limit:?}"))));
    }

    /// Whether a host of the last generation may be about to find this leader, with its state.
    pub(super) fn expects_more_survivors(&self) -> bool {
        let is_here = |host: &Host| self.members.get(&host.node).is_some_and(|it| it.id == host.id);
        let mut hosts = self.record.history.hosts();
        self.now - self.began < self.rules.heartbeat.min(SURVIVORS_LIMIT)
            && hosts.any(|host| !is_here(host) && !self.lost.contains(&host.id))
    }

    /// Proposes the members that are `chosen` as the next generation.
    pub(super) fn start(&mut self, chosen: Choice, is_regroup: bool) {
        let mut nodes = Vec::from_iter(self.staying().filter(|it| chosen(it.1)).map(|it| it.0));
        // Survivors keep their order, so that rank 0's duties move only when it is lost.
        let last = self.record.history.latest().filter(|_| is_regroup);
        let place = |node: &usize| last.and_then(|view| view.position(self.members[node].id));
        nodes.sort_by_key(|node| (*node != self.own, place(node).unwrap_or(usize::MAX)));
        let mut hosts = Vec::new();
        let mut size = 0;
        for &node in &nodes {
            let Member { id, address, ranks, .. } = self.members[&node];
            hosts.push(Host { id, node, address, ranks: size..size + ranks });
            size += ranks;
        }
        let view = View { generation: self.record.history.generation() + 1, hosts };

        if is_regroup {
            self.record.regroups += 1;
            self.notice(format!("regrouping on {}", list(nodes.iter().copied(), nodes.len())));
        } else {
            self.record.restarts += usize::from(self.record.job.is_some());
            if nodes.len() < self.rules.max_hosts {
                self.notice(format!("going on without {}", self.missing(chosen)));
            }
        }
        self.record.job.get_or_insert(self.members[&self.own].id);
        self.record.history.propose(view.clone());
        // A host must know of the proposal before it accepts it.
        self.announce();

        let mut placements = Vec::new();
        for (node, host) in view.hosts.iter().enumerate() {
            let placement = self.placement(host.ranks.start, size, node, nodes.len());
            placements.push((host.node, Placement { is_regroup, ..placement }));
            self.members.entry(host.node).and_modify(|member| {
                member.state = State::Busy;
                member.unanswered = Some(view.generation);
            });
        }
        self.actions.push_back(Action::Start(placements));
        let busy = BTreeMap::from_iter(view.hosts.iter().map(|it| (it.node, it.ranks.clone())));
        let stage = match self.record.is_elastic {
            true => Stage::Training { is_yielding: false },
            false => Stage::Fixed,
        };
        let mut attempt = Attempt::new(busy, stage);
        if let Phase::Running(last) = &mut self.phase {
            attempt.warnings = std::mem::take(&mut last.warnings);
        }
        self.phase = Phase::Running(attempt);
        self.has_explained_wait = false;
        let unanswered = view.hosts.iter().map(|host| host.id).collect();
        self.proposal = Some((view, unanswered));
    }

    pub(super) fn note_acceptance(&mut self, node: usize, generation: u64) {
        let member = self.members.get_mut(&node).filter(|it| it.unanswered == Some(generation));
        let Some(member) = member else { return };
        member.unanswered = None;
        let is_agreed = |(view, unanswered): &mut (View, BTreeSet<_>)| {
            view.generation == generation && unanswered.remove(&member.id) && unanswered.is_empty()
        };
        if let Some((view, _)) = self.proposal.take_if(is_agreed) {
            self.record.history.agree(view);
        }
    }

    /// The place that a host which has come late would have if it were taken in now.
    pub(super) fn provisional_placement(&self, node: usize) -> Placement {
        let hosts = self.record.history.latest().map_or(&[][..], |view| &view.hosts);
        let first_rank = hosts.last().map_or(0, |host| host.ranks.end);
        let size = first_rank + self.members[&node].ranks;
        self.placement(first_rank, size, hosts.len(), hosts.len() + 1)
    }

    fn placement(&self, first_rank: usize, size: usize, node: usize, nodes: usize) -> Placement {
        let mut generation = Generation::default();
        generation.job = self.record.job.unwrap_or_default();
        generation.number = self.record.history.generation();
        generation.regroups = self.record.regroups;
        generation.restarts = self.record.restarts;
        Placement {
            first_rank,
            size,
            node,
            nodes,
            generation,
            max_restarts: self.record.max_restarts,
            is_regroup: false,
            may_regroup: self.rules.may_regroup(&self.record),
        }
    }

    /// The node ranks that no member which is `chosen` has, in words.
    pub(super) fn missing(&self, chosen: Choice) -> String {
        let present = BTreeSet::from_iter(self.staying().filter(|it| chosen(it.1)).map(|it| it.0));
        let absent = (0..self.rules.max_hosts).filter(|node| !present.contains(node));
        list(absent, self.rules.max_hosts - present.len())
    }
}

/// The `count` nodes in words, which are few however many those are.
fn list(nodes: impl Iterator<Item = usize>, count: usize) -> String {
    const LISTED: usize = 16;
    let list = Vec::from_iter(nodes.take(LISTED).map(|node| node.to_string())).join(", ");
    match count {
        1 => format!("node {list}"),
        ..=LISTED => format!("nodes {list}"),
        _ => format!("nodes {list} and {} more", count - LISTED),
    }
}
