//! Launchers on a network that delays, cuts and loses as TCP between real hosts would.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use dist_core::RandomKey;

use super::host::Host;
use crate::launch::coordinator::Rules;
use crate::launch::node::{Action, Ends, LinkId, Node};
use crate::launch::protocol::{Join, Message, Placement, Record, State};

const TICK: Duration = Duration::from_millis(20);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// One end of a link. The other end's id differs in its last bit.
struct End {
    host: usize,
    peer: usize,
    /// What is on its way here. `None` is the orderly end of the stream.
    incoming: VecDeque<Option<Message>>,
    last_heard: Instant,
}

/// A generation that a leader has tried to start.
pub(super) struct Proposal {
    pub(super) job: u64,
    pub(super) generation: u64,
    pub(super) hosts: Vec<usize>,
    pub(super) accepted_by: BTreeSet<usize>,
}

pub(super) struct World {
    rules: Rules,
    is_elastic: bool,
    key: RandomKey,
    drawn: u64,
    pub(super) now: Instant,
    /// Every launcher that there has been. Its place here is its id.
    pub(super) hosts: Vec<Host>,
    pub(super) proposals: Vec<Proposal>,
    /// Pairs of node ranks that cannot reach each other.
    pub(super) cuts: BTreeSet<[usize; 2]>,
    ends: BTreeMap<LinkId, End>,
    next_link: LinkId,
    /// Each with the host that dials, and when it gives up.
    dials: Vec<(usize, SocketAddr, Instant)>,
}

fn address_of(node_rank: usize) -> SocketAddr {
    ([192, 0, 2, 1 + node_rank as u8], 29500).into()
}

impl World {
    pub(super) fn new(seed: u64, min_hosts: usize, max_hosts: usize, is_elastic: bool) -> Self {
        let long = Duration::from_secs(1000);
        let rules = Rules {
            min_hosts,
            max_hosts,
            encryption: true,
            grace: long,
            heartbeat: HEARTBEAT,
            last_call: long,
            join_timeout: long,
        };
        let mut world = Self {
            rules,
            is_elastic,
            key: RandomKey::new(seed),
            drawn: 0,
            now: Instant::now(),
            hosts: Vec::new(),
            proposals: Vec::new(),
            cuts: BTreeSet::new(),
            ends: BTreeMap::new(),
            next_link: 0,
            dials: Vec::new(),
        };
        world.replace_the_dead();
        world
    }

    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.drawn += 1;
        self.key.below(self.drawn, bound as u64) as usize
    }

    pub(super) fn living(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&host| self.hosts[host].is_alive).collect()
    }

    /// Starts a launcher for each node rank that has none.
    pub(super) fn replace_the_dead(&mut self) {
        let Rules { min_hosts, max_hosts, .. } = self.rules;
        for node_rank in 0..max_hosts {
            if self.host_at(address_of(node_rank)).is_some() {
                continue;
            }
            let own = Join {
                id: self.hosts.len() as u64,
                node_rank,
                ranks: 1,
                min_hosts,
                max_hosts,
                encryption: true,
                port: 29500,
                state: State::Idle,
                record: Record { max_restarts: usize::MAX, ..Record::default() },
            };
            let seeds = (0..max_hosts).map(address_of).collect();
            let rules = self.rules.clone();
            let node = Node::new(rules, own, seeds, node_rank == 0, String::new(), self.now);
            self.hosts.push(Host::new(node, node_rank, address_of(node_rank), self.is_elastic));
        }
    }

    /// Ends a launcher at once, with some of its last messages unsent. Its kernel closes its links
    /// only if it `has_power`.
    pub(super) fn kill(&mut self, host: usize, has_power: bool) {
        for link in self.links_of(host) {
            let sent = self.ends.get(&(link ^ 1)).map_or(0, |end| end.incoming.len());
            let sent = self.below(sent + 1);
            self.ends.entry(link ^ 1).and_modify(|end| end.incoming.truncate(sent));
            self.close(link, has_power);
        }
        self.hosts[host].is_alive = false;
    }

    pub(super) fn terminate(&mut self, host: usize) {
        let then = self.soon();
        self.hosts[host].terminate(then);
    }

    fn links_of(&self, host: usize) -> Vec<LinkId> {
        self.ends.iter().filter(|(_, end)| end.host == host).map(|(&link, _)| link).collect()
    }

    fn host_at(&self, address: SocketAddr) -> Option<usize> {
        self.hosts.iter().position(|host| host.is_alive && host.address == address)
    }

    fn can_reach(&self, host: usize, address: SocketAddr) -> bool {
        let own = self.hosts[host].node_rank;
        !self.cuts.iter().any(|&[one, other]| {
            (one == own && address_of(other) == address)
                || (other == own && address_of(one) == address)
        })
    }

    fn soon(&mut self) -> Instant {
        self.now + TICK * self.below(8) as u32
    }

    fn send(&mut self, link: LinkId, message: Option<Message>) {
        if self.ends.contains_key(&link) {
            self.ends.entry(link ^ 1).and_modify(|end| end.incoming.push_back(message));
        }
    }

    fn close(&mut self, link: LinkId, is_orderly: bool) {
        if is_orderly {
            self.send(link, None);
        }
        self.ends.remove(&link);
    }

    pub(super) fn tick(&mut self) {
        self.now += TICK;
        for dial in std::mem::take(&mut self.dials) {
            self.try_dial(dial);
        }
        for link in Vec::from_iter(self.ends.keys().copied()) {
            self.deliver(link);
        }
        for host in 0..self.hosts.len() {
            if !self.hosts[host].is_running() {
                continue;
            }
            let exits = self.hosts[host].advance(self.now);
            self.act(host);
            if exits {
                for link in self.links_of(host) {
                    self.send(link, Some(Message::Leave));
                    self.close(link, true);
                }
                self.hosts[host].is_alive = false;
            }
        }
    }

    fn try_dial(&mut self, (host, address, deadline): (usize, SocketAddr, Instant)) {
        let is_reached = self.can_reach(host, address);
        match self.host_at(address) {
            _ if !self.hosts[host].is_alive => {}
            _ if self.hosts[host].is_frozen => self.dials.push((host, address, deadline)),
            Some(peer) if is_reached && self.hosts[peer].is_running() => {
                for (host, peer, was_dialled) in [(host, peer, true), (peer, host, false)] {
                    let end = End { host, peer, incoming: VecDeque::new(), last_heard: self.now };
                    self.ends.insert(self.next_link, end);
                    let [local, remote] = [host, peer].map(|it| self.hosts[it].address);
                    self.hosts[host]
                        .node
                        .connected(self.next_link, Ends { local, remote, was_dialled });
                    self.next_link += 1;
                }
            }
            peer if self.now >= deadline || (is_reached && peer.is_none()) => {
                self.hosts[host].node.unreachable(address, String::new(), false, self.now);
            }
            _ => self.dials.push((host, address, deadline)),
        }
    }

    fn deliver(&mut self, link: LinkId) {
        let now = self.now;
        // A message takes a few ticks, so that messages on different links overtake each other.
        while self.below(3) > 0 {
            let Some(&End { host, peer, .. }) = self.ends.get(&link) else { return };
            let address = self.hosts[peer].address;
            let is_open = self.can_reach(host, address);
            let is_beating = self.ends.contains_key(&(link ^ 1)) && self.hosts[peer].is_running();
            let is_deserted = self.host_at(address).is_none();
            let end = self.ends.get_mut(&link).unwrap();
            if self.hosts[host].is_frozen || (is_open && is_beating) {
                end.last_heard = now;
            }
            let is_silent = now - end.last_heard > HEARTBEAT;
            let node = &mut self.hosts[host];
            match end.incoming.pop_front_if(|_| is_open && !node.is_frozen) {
                Some(Some(message)) => node.node.receive(link, message, now),
                Some(None) => node.node.closed(link, String::new(), is_deserted, now),
                None if is_silent => {
                    self.ends.remove(&link);
                    node.node.closed(link, String::new(), false, now);
                }
                None => return,
            }
            self.act(host);
        }
    }

    fn act(&mut self, host: usize) {
        while let Some(action) = self.hosts[host].node.poll(self.now) {
            match action {
                Action::Dial(address) => self.dials.push((host, address, self.now + HEARTBEAT)),
                Action::Send(link, message) => self.send(link, Some(message)),
                Action::Close(link) => self.close(link, true),
                Action::Order(message) => self.order(host, message),
                Action::Start(placements) => self.propose(host, placements),
                Action::Notice(_) => {}
            }
        }
    }

    fn order(&mut self, host: usize, message: Message) {
        let then = self.soon();
        self.hosts[host].obey(message, then);
        if let Some(proposal) = self.hosts[host].accepted {
            self.proposals[proposal].accepted_by.insert(host);
        }
    }

    fn propose(&mut self, leader: usize, placements: Vec<(Option<LinkId>, Placement)>) {
        let nonce = self.proposals.len().to_string();
        let host_of = |link: Option<LinkId>| link.map_or(leader, |link| self.ends[&link].peer);
        self.proposals.push(Proposal {
            job: placements[0].1.generation.job,
            generation: placements[0].1.generation.number,
            hosts: placements.iter().map(|(link, _)| host_of(*link)).collect(),
            accepted_by: BTreeSet::new(),
        });
        for (link, placement) in placements {
            let start = Message::Start { placement, port: 1, nonce: nonce.clone() };
            match link {
                Some(link) => self.send(link, Some(start)),
                None => self.order(leader, start),
            }
        }
    }
}
