//! One launcher's part in the membership protocol: it follows a leader, or leads.
//!
//! A launcher that loses its leader leads by itself, and dials the hosts that it knows. Of two
//! leaders that meet, the one of lower standing follows the other. So those that can reach each other
//! soon have one leader, whose coordinator goes on if [they are a quorum](super::history).
//!
//! It has no socket and no clock. Its driver tells it what happens and when, and carries out its
//! [`Action`]s, and so do the tests' simulated networks.

mod election;
mod search;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use self::search::Search;
use super::LaunchError;
use super::coordinator::{self, Coordinator, Rules};
use super::history::HostId;
use super::protocol::{Join, Message, Placement, Record};

pub(super) type LinkId = u64;

#[derive(Debug)]
pub(super) enum Action {
    /// The result is [`Node::connected`] or [`Node::unreachable`].
    Dial(SocketAddr),
    Send(LinkId, Message),
    /// Close the link, once what was sent has gone out.
    Close(LinkId),
    /// Pass this to the host's own agent.
    Order(Message),
    /// Choose a port and a nonce, and send each its `Start`. The own agent has no link.
    Start(Vec<(Option<LinkId>, Placement)>),
    /// Tell the user.
    Notice(String),
}

/// The two ends of a link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub(super) local: SocketAddr,
    pub(super) remote: SocketAddr,
    pub(super) was_dialled: bool,
}

pub(super) struct Node {
    rules: Rules,
    /// What it would join a leader with. While it leads, its coordinator has the newer record.
    own: Join,
    role: Role,
    links: BTreeMap<LinkId, Ends>,
    search: Search,
    /// Since when it has had neither a leader nor a generation of its own.
    since: Instant,
    /// Why the last dial failed.
    obstacle: String,
    /// What it has failed to do if it never finds a leader, such as "join node 0".
    goal: String,
    has_followed: bool,
    /// Its ranks are ending for good, so it looks for no other leader.
    is_ending: bool,
    actions: VecDeque<Action>,
}

enum Role {
    /// It knows of no job, and may not start one.
    Searching,
    /// With its followers' links, by node rank.
    Leading(Box<Coordinator>, BTreeMap<usize, LinkId>),
    Following(Leader),
    /// Its agent has been told to exit.
    Gone,
}

struct Leader {
    link: LinkId,
    id: HostId,
    node: usize,
    has_welcomed: bool,
    /// Whether it has started a generation with this host. It then starts none without it.
    has_placed: bool,
    /// Whether it has said that the attempt will not regroup again.
    has_disbanded: bool,
}

impl Node {
    /// A launcher that looks for its job at `seeds`. One that `may_found` starts the job itself.
    pub(super) fn new(
        rules: Rules,
        own: Join,
        seeds: Vec<SocketAddr>,
        may_found: bool,
        goal: String,
        now: Instant,
    ) -> Self {
        let mut node = Self {
            rules,
            own,
            role: Role::Searching,
            links: BTreeMap::new(),
            search: Search::default(),
            since: now,
            obstacle: "it has not answered yet".into(),
            goal,
            has_followed: false,
            is_ending: false,
            actions: VecDeque::new(),
        };
        node.search.seeds = seeds;
        if may_found {
            node.lead(None);
        }
        node
    }

    pub(super) fn set_seeds(&mut self, seeds: Vec<SocketAddr>) {
        self.search.seeds = seeds;
    }

    /// Notes where this launcher listens. It must do so before its first link is reported.
    pub(super) fn set_port(&mut self, port: u16) {
        self.own.port = port;
    }

    fn record(&self) -> &Record {
        match &self.role {
            Role::Leading(coordinator, _) => &coordinator.record,
            _ => &self.own.record,
        }
    }

    /// Whether it has yet to hear of a job, or of a launcher that is about to start one.
    pub(super) fn knows_no_job(&self) -> bool {
        matches!(self.role, Role::Searching) && !self.has_followed
    }

    /// Where its leader listens.
    pub(super) fn leader(&self) -> Option<SocketAddr> {
        let Role::Following(leader) = &self.role else { return None };
        Some(self.links.get(&leader.link)?.remote)
    }

    /// Whether the launcher that started the job no longer leads it.
    pub(super) fn has_lost_the_master(&self) -> bool {
        let leader = match &self.role {
            Role::Leading(..) => self.own.id,
            Role::Following(leader) => leader.id,
            Role::Searching | Role::Gone => return false,
        };
        self.record().job.is_some_and(|founder| founder != leader)
    }

    /// Takes a message from this host's agent.
    pub(super) fn report(&mut self, message: Message) {
        match &message {
            Message::State(state) => self.own.state = state.clone(),
            Message::Elastic => self.own.record.is_elastic = true,
            _ => {}
        }
        let is_signalled = matches!(message, Message::Signalled(_));
        match &mut self.role {
            Role::Leading(coordinator, _) => {
                return coordinator.receive(self.own.node_rank, message);
            }
            Role::Following(leader) => self.actions.push_back(Action::Send(leader.link, message)),
            Role::Searching if is_signalled => self.role = Role::Gone,
            Role::Searching | Role::Gone => {}
        }
        if is_signalled {
            self.order(Message::Part);
        }
    }

    pub(super) fn receive(&mut self, link: LinkId, message: Message, now: Instant) {
        match (message, &mut self.role) {
            (Message::Leave, _) => self.closed(link, "its launcher has ended".into(), true, now),
            (message, Role::Following(leader)) if leader.link == link => self.obey(message, now),
            (Message::Status(status), _) => self.compare(link, &status, now),
            (Message::Join(join), _) => self.admit(link, *join),
            (message, Role::Leading(coordinator, followers)) => {
                if let Some(node) = node_of(followers, link) {
                    coordinator.receive(node, message);
                }
            }
            _ => {}
        }
    }

    /// Passes `message` to this host's agent.
    fn order(&mut self, message: Message) {
        self.is_ending |= matches!(message, Message::Part | Message::Finish(_));
        self.actions.push_back(Action::Order(message));
    }

    /// Ends this host's part in the job.
    fn finish(&mut self, error: LaunchError) {
        self.role = Role::Gone;
        self.order(Message::Finish(Err(error)));
    }

    /// Ends the job that this launcher leads.
    pub(super) fn fail(&mut self, error: LaunchError) {
        if let Role::Leading(coordinator, _) = &mut self.role {
            coordinator.finish(Err(error));
        }
    }

    /// The next thing to do. Call it until it gives `None`, after each input and as time passes.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.actions.is_empty() {
            self.coordinate(now);
        }
        if self.actions.is_empty() {
            self.look_around(now);
        }
        self.actions.pop_front()
    }

    fn coordinate(&mut self, now: Instant) {
        // A node 0 that replaces a lost one must not start a second job before it has asked.
        let is_asking = self.record().job.is_none()
            && self.is_searching()
            && !self.search.has_tried_every_seed();
        let own = self.own.node_rank;
        while let Role::Leading(coordinator, followers) = &mut self.role
            && !is_asking
            && let Some(action) = coordinator.poll(now)
        {
            match action {
                coordinator::Action::Send(node, message) if node == own => self.order(message),
                coordinator::Action::Send(node, message) => {
                    let link = followers.get(&node);
                    self.actions.extend(link.map(|&link| Action::Send(link, message)));
                }
                coordinator::Action::Start(placements) => {
                    let links = placements.into_iter().filter_map(|(node, placement)| {
                        let link = followers.get(&node).copied();
                        (node == own || link.is_some()).then_some((link, placement))
                    });
                    self.actions.push_back(Action::Start(links.collect()));
                }
                coordinator::Action::Notice(text) => self.actions.push_back(Action::Notice(text)),
            }
        }
        if matches!(&self.role, Role::Leading(it, _) if !it.is_between_generations()) {
            self.since = now;
        }
    }
}

fn node_of(followers: &BTreeMap<usize, LinkId>, link: LinkId) -> Option<usize> {
    followers.iter().find(|&(_, &other)| other == link).map(|(&node, _)| node)
}
