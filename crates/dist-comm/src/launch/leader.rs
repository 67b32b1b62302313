//! The loop of node 0, or of the only host: drives the coordinator and this host's agent.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use socket2::Socket;

use super::agent::Agent;
use super::coordinator::{Action, Coordinator, Rules};
use super::events::Event;
use super::link::{self, Link, Settings};
use super::output::notice;
use super::protocol::{Message, Placement};
use super::{Acceptor, Hosts, Job, LaunchError, fresh_token, reserve_port};

/// A secret with fewer bytes gets a warning. Sixteen hexadecimal digits hold only 64 bits.
const SHORT_SECRET_BYTES: usize = 16;

struct Leader<'a> {
    coordinator: Coordinator,
    agent: Agent<'a>,
    /// Links that have not joined yet, by their id.
    newcomers: HashMap<u64, Link>,
    /// Links by node rank.
    followers: HashMap<usize, Link>,
    /// The address that the launcher listens on.
    ip: IpAddr,
    /// Holds the port of the current attempt's rank 0.
    reservation: Option<Socket>,
}

pub(super) fn run(
    job: &Job,
    hosts: Option<&Hosts>,
    settings: Settings,
    events: &Receiver<Event>,
) -> Result<(), LaunchError> {
    let (min_hosts, max_hosts) = hosts.map_or((1, 1), |hosts| hosts.count.clone().into_inner());
    let rules = Rules {
        min_hosts,
        max_hosts,
        encryption: job.encryption,
        max_restarts: job.max_restarts,
        grace: job.grace,
        last_call: hosts.map_or(Duration::ZERO, |hosts| hosts.last_call),
        join_timeout: hosts.map_or(Duration::ZERO, |hosts| hosts.join_timeout),
    };
    let listening = hosts
        .filter(|_| max_hosts > 1)
        .map(|hosts| listen(hosts, &settings, events))
        .transpose()?;
    let mut leader = Leader {
        coordinator: Coordinator::new(rules, job.ranks, Instant::now()),
        agent: Agent::new(job, &settings),
        newcomers: HashMap::new(),
        followers: HashMap::new(),
        ip: listening.as_ref().map_or(Ipv4Addr::LOCALHOST.into(), |&(_, ip)| ip),
        reservation: None,
    };
    loop {
        leader.exchange();
        if let Some(outcome) = leader.agent.outcome() {
            return outcome;
        }
        let first = events.recv_timeout(leader.agent.patience());
        // Only those that are waiting now, so that a flood of signals cannot hold up the job.
        first
            .into_iter()
            .chain(events.try_iter().take(events.len()))
            .for_each(|event| leader.handle(event));
    }
}

fn listen(
    hosts: &Hosts,
    settings: &Settings,
    events: &Receiver<Event>,
) -> Result<(Acceptor, IpAddr), LaunchError> {
    let action = format!("listen on {}", hosts.master);
    let master = hosts.parsed_master()?;
    let mut address = hosts.await_master(events)?[0];
    address
        .set_ip(master.reachable_ip(address.ip(), hosts.secret.is_some() || hosts.allow_no_secret));
    let listener = super::listen(&address.into()).map_err(|it| LaunchError::cannot(&action, it))?;
    let listener =
        link::accept(listener, settings.clone()).map_err(|it| LaunchError::cannot(&action, it))?;
    if master.is_hidden_at(address.ip()) {
        notice(master.hidden_note(address.ip()));
    }
    let is_short = hosts.secret.as_ref().is_some_and(|it| it.expose().len() < SHORT_SECRET_BYTES);
    if is_short && !address.ip().to_canonical().is_loopback() {
        notice(
            "the job's secret is short enough to be guessed, and whoever guesses it can join the \
             job: set DISTKIT_SECRET to the output of `openssl rand -hex 32`",
        );
    }
    Ok((listener, address.ip()))
}

impl Leader<'_> {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal(signal) => self.agent.signal(signal),
            Event::Exited(pid, end) => self.agent.exited(pid, end),
            Event::Connected(link) => _ = self.newcomers.insert(link.id, link),
            Event::Received(id, Message::Join(join)) => {
                let Some(link) = self.newcomers.remove(&id) else { return };
                match self.coordinator.join(&join) {
                    Ok(()) => _ = self.followers.insert(join.node_rank, link),
                    Err(why) => {
                        notice(format_args!("refused {}: {why}", link.remote.ip()));
                        link.send(Message::Finish(Err(LaunchError::cannot("join the job", why))));
                    }
                }
            }
            Event::Received(id, message) => {
                if let Some(node) = self.node_of(id) {
                    self.coordinator.receive(node, message);
                }
            }
            Event::Closed(id, reason) => {
                self.newcomers.remove(&id);
                if let Some(node) = self.node_of(id) {
                    self.followers.remove(&node);
                    self.coordinator.lose(node, reason);
                }
            }
        }
    }

    fn node_of(&self, link_id: u64) -> Option<usize> {
        self.followers.iter().find(|(_, link)| link.id == link_id).map(|(&node, _)| node)
    }

    /// Passes messages between the coordinator and the agents until neither has more to say.
    fn exchange(&mut self) {
        loop {
            for message in self.agent.advance() {
                self.coordinator.receive(0, message);
            }
            let mut is_quiet = true;
            while let Some(action) = self.coordinator.poll(Instant::now()) {
                is_quiet = false;
                match action {
                    Action::Send(node, message) => self.send(node, message),
                    Action::Notice(text) => notice(text),
                    Action::Start(placements) => {
                        if let Err(error) = self.start(placements) {
                            let error = LaunchError::cannot("choose a port and a secret", error);
                            self.coordinator.finish(Err(error));
                        }
                    }
                }
            }
            if is_quiet {
                return;
            }
        }
    }

    fn start(&mut self, placements: Vec<(usize, Placement)>) -> std::io::Result<()> {
        // Rank 0 listens on one address. If this launcher has all, take one that others can reach.
        let reached = self.followers.values().map(|link| link.local.ip().to_canonical());
        let ip = match self.ip.is_unspecified() {
            true => reached.min_by_key(IpAddr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST.into()),
            false => self.ip,
        };
        // Made while the last is still held, so that two attempts in a row never share a port.
        let ((reservation, port), nonce) = (reserve_port(ip)?, fresh_token()?);
        self.reservation = Some(reservation);
        self.agent.master_host = ip.to_string();
        // This host last: starting its ranks takes time.
        for (node, placement) in placements.into_iter().rev() {
            self.send(node, Message::Start { placement, port, nonce: nonce.clone() });
        }
        Ok(())
    }

    fn send(&mut self, node: usize, message: Message) {
        match self.followers.get(&node) {
            Some(link) => link.send(message),
            None if node == 0 => self.agent.obey(message),
            None => {}
        }
    }
}
