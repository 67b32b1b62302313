//! A launcher's loop. It joins the membership protocol to sockets, the clock and this host's agent.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use socket2::Socket;

use super::agent::Agent;
use super::coordinator::Rules;
use super::doors::Doors;
use super::events::Event;
use super::hosts::JOIN_TIMEOUT;
use super::link::{self, Link, Settings};
use super::node::{Action, LinkId, Node};
use super::output::notice;
use super::protocol::{Join, Message, Placement, Record, State};
use super::{Hosts, Job, LOOKUP_PAUSE, LaunchError, fresh_token, reserve_port};

/// How often a launcher looks at the time while its job has no generation.
const WHILE_SEARCHING: Duration = Duration::from_millis(10);

struct Driver<'a> {
    /// `None` in a job of one host.
    hosts: Option<&'a Hosts>,
    settings: Settings,
    node: Node,
    agent: Agent<'a>,
    links: HashMap<LinkId, Link>,
    doors: Option<Doors>,
    /// When the master's name was last looked up, unless a look-up is under way.
    looked_up: Option<Instant>,
    /// Holds the port of the current generation's rank 0.
    reservation: Option<Socket>,
}

pub(super) fn run(
    job: &Job,
    hosts: Option<&Hosts>,
    settings: Settings,
    events: &Receiver<Event>,
) -> Result<(), LaunchError> {
    let mut driver = Driver::new(job, hosts, settings, events)?;
    loop {
        driver.exchange();
        if let Some(outcome) = driver.agent.outcome() {
            driver.doors = None;
            link::leave(driver.links.into_values());
            return outcome;
        }
        driver.tend_addresses();
        let is_searching = driver.hosts.is_some() && driver.node.is_searching();
        let patience = if is_searching { WHILE_SEARCHING } else { driver.agent.patience() };
        let first = events.recv_timeout(patience);
        // Only those that are waiting now, so that a flood of signals cannot hold up the job.
        for event in first.into_iter().chain(events.try_iter().take(events.len())) {
            driver.handle(event);
            driver.exchange();
        }
    }
}

impl<'a> Driver<'a> {
    fn new(
        job: &'a Job,
        hosts: Option<&'a Hosts>,
        settings: Settings,
        events: &Receiver<Event>,
    ) -> Result<Self, LaunchError> {
        let start = Instant::now();
        let (min_hosts, max_hosts) = hosts.map_or((1, 1), |it| it.count.clone().into_inner());
        let rules = Rules {
            min_hosts,
            max_hosts,
            encryption: job.encryption,
            grace: job.grace,
            heartbeat: job.heartbeat_limit,
            last_call: hosts.map_or(Duration::ZERO, |hosts| hosts.last_call),
            join_timeout: hosts.map_or(JOIN_TIMEOUT, |hosts| hosts.join_timeout),
        };
        let mut own = Join {
            id: getrandom::u64().map_err(|error| LaunchError::cannot("draw an id", error))?,
            node_rank: hosts.map_or(0, |hosts| hosts.node_rank),
            ranks: job.ranks,
            min_hosts,
            max_hosts,
            encryption: job.encryption,
            port: 0,
            state: State::Idle,
            record: Record { max_restarts: job.max_restarts, ..Record::default() },
        };
        let hosts = hosts.filter(|_| max_hosts > 1);
        let seeds = hosts.map_or(Ok(Vec::new()), |hosts| hosts.await_master(events))?;
        let master = hosts.map_or("", |hosts| &hosts.master);
        let mut goal = format!("join node 0 at {master}");
        let mut doors = None;
        if let Some(hosts) = hosts.filter(|hosts| hosts.node_rank == 0) {
            match Doors::at_master(hosts, &seeds, &settings) {
                Ok(opened) => doors = Some(opened),
                // This may be a new node 0, and the job may be there under another leader.
                Err(why) if rules.may_regroup(&own.record) => {
                    goal = format!("listen on {master} ({why}), or join a job there");
                }
                Err(why) => return Err(LaunchError::cannot(format!("listen on {master}"), why)),
            }
        }
        own.port = doors.as_ref().map_or(0, |doors| doors.address.port());
        let may_found = hosts.is_none() || doors.is_some();
        Ok(Self {
            hosts,
            node: Node::new(rules, own, seeds, may_found, goal, start),
            agent: Agent::new(job, &settings),
            settings,
            links: HashMap::new(),
            doors,
            looked_up: Some(Instant::now()),
            reservation: None,
        })
    }

    fn handle(&mut self, event: Event) {
        let now = Instant::now();
        match event {
            Event::Signal(signal) => self.agent.signal(signal),
            Event::Exited(pid, end) => self.agent.exited(pid, end),
            Event::Rank(ticket, news) => self.agent.hear(ticket, news),
            Event::Connected(link) => {
                self.listen_at(link.ends.local.ip());
                self.node.connected(link.id, link.ends);
                self.links.insert(link.id, link);
            }
            Event::Unreachable(address, error) => {
                use ErrorKind::{InvalidData, NotFound, PermissionDenied};
                let is_final = matches!(error.kind(), InvalidData | NotFound | PermissionDenied);
                self.node.unreachable(address, error.to_string(), is_final, now);
            }
            Event::Received(id, message) => {
                // Only a leader sends this, and only the end of a leader can decide a tie.
                if let (Message::Record(_), Some(link)) = (&message, self.links.get_mut(&id)) {
                    link.secure(&self.settings);
                }
                self.node.receive(id, message, now);
            }
            Event::Closed { id, reason, kind } => {
                let has_ended = self.has_ended(id, kind);
                self.node.closed(id, reason, has_ended, now);
            }
            Event::LookedUp(addresses) => {
                self.looked_up = Some(now);
                if let Some(addresses) = addresses {
                    self.found_late(&addresses);
                    self.node.set_seeds(addresses);
                }
            }
        }
    }

    /// Whether the launcher at the other end of a link that has ended in this way has exited.
    fn has_ended(&self, id: LinkId, kind: ErrorKind) -> bool {
        let Some((link, listener)) = self.links.get(&id).zip(self.node.listener_of(id)) else {
            return false;
        };
        let is_orderly = match kind {
            ErrorKind::UnexpectedEof => true,
            ErrorKind::ConnectionReset => link.has_lost_its_lifeline(),
            _ => false,
        };
        is_orderly && link::is_deserted(listener)
    }

    /// Has a node 0 that has found no job listen at last. Its own name may come later than others'.
    fn found_late(&mut self, addresses: &[SocketAddr]) {
        if let Some(hosts) = self.hosts.filter(|hosts| hosts.node_rank == 0)
            && self.node.knows_no_job()
            && let Ok(doors) = Doors::at_master(hosts, addresses, &self.settings)
        {
            self.node.set_port(self.doors.insert(doors).address.port());
            self.node.lead(None);
        }
    }

    /// Opens this launcher's doors, unless they are open. Any launcher may come to lead.
    fn listen_at(&mut self, ip: IpAddr) {
        let Some(hosts) = self.hosts.filter(|_| self.doors.is_none()) else { return };
        match Doors::at(hosts, ip, &self.settings) {
            Ok(doors) => self.node.set_port(self.doors.insert(doors).address.port()),
            Err(error) => self.agent.obey(Message::Finish(Err(error))),
        }
    }

    fn tend_addresses(&mut self) {
        let Some(hosts) = self.hosts else { return };
        if let Some(doors) = self.doors.as_mut().filter(|_| self.node.has_lost_the_master()) {
            doors.take_master_port(hosts, &self.settings);
        }
        // A pod that is started again gets another address.
        if self.node.needs_seeds() && self.looked_up.is_some_and(|at| at.elapsed() >= LOOKUP_PAUSE)
        {
            let hosts = hosts.clone();
            let events = self.settings.events.clone();
            let look_up = move || _ = events.send(Event::LookedUp(hosts.resolve().ok()));
            self.looked_up = thread::Builder::new().spawn(look_up).err().map(|_| Instant::now());
        }
    }

    /// Passes messages between the protocol and the agent until neither has more to say.
    fn exchange(&mut self) {
        loop {
            self.agent.advance().into_iter().for_each(|message| self.node.report(message));
            let mut is_quiet = true;
            while let Some(action) = self.node.poll(Instant::now()) {
                is_quiet = false;
                self.carry_out(action);
            }
            if is_quiet {
                return;
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Dial(address) => link::dial(address, &self.settings),
            Action::Send(id, message) => self.send(Some(id), message),
            Action::Close(id) => _ = self.links.remove(&id),
            Action::Order(message) => {
                if let Some(leader) = self.node.leader() {
                    self.agent.master_host = leader.ip().to_canonical().to_string();
                }
                self.agent.obey(message);
            }
            Action::Notice(text) => notice(text),
            Action::Start(placements) => {
                if let Err(error) = self.start(placements) {
                    self.node.fail(LaunchError::cannot("choose a port and a secret", error));
                }
            }
        }
    }

    fn start(&mut self, placements: Vec<(Option<LinkId>, Placement)>) -> std::io::Result<()> {
        // Rank 0 listens on one address. If this launcher has all, take one that others can reach.
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let links = placements.iter().filter_map(|(id, _)| self.links.get(id.as_ref()?));
        let reached = links.map(|link| link.ends.local.ip()).min_by_key(IpAddr::is_loopback);
        let own = self.doors.as_ref().map_or(loopback, |doors| doors.address.ip());
        let ip = if own.is_unspecified() { reached.unwrap_or(loopback) } else { own };
        // Made while the last is still held, so that two generations in a row never share a port.
        let (reservation, port) = reserve_port(ip)?;
        let nonce = fresh_token()?;
        self.reservation = reservation;
        self.agent.master_host = ip.to_string();
        // This host last: starting its ranks takes time.
        for (id, placement) in placements.into_iter().rev() {
            self.send(id, Message::Start { placement, port, nonce: nonce.clone() });
        }
        Ok(())
    }

    fn send(&mut self, id: Option<LinkId>, message: Message) {
        match id {
            Some(id) => self.links.get(&id).into_iter().for_each(|link| link.send(message.clone())),
            None => self.agent.obey(message),
        }
    }
}
