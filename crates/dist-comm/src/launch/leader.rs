//! The loop of node 0, or of the only host: drives the coordinator and this host's agent.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use socket2::Socket;

use super::agent::Agent;
use super::coordinator::{Action, Coordinator, Rules};
use super::events::Event;
use super::output::notice;
use super::protocol::{Message, Placement};
use super::{Job, LaunchError};
use crate::environment::{fresh_token, reserve_port};

struct Leader<'a> {
    coordinator: Coordinator,
    agent: Agent<'a>,
    /// Holds the port of the current attempt's rank 0.
    reservation: Option<Socket>,
}

pub(super) fn run(
    job: &Job,
    sender: Sender<Event>,
    events: &Receiver<Event>,
) -> Result<(), LaunchError> {
    let rules = Rules {
        min_hosts: 1,
        max_hosts: 1,
        max_restarts: job.max_restarts,
        last_call: job.grace,
        join_timeout: job.grace,
    };
    let coordinator = Coordinator::new(rules, job.ranks, Instant::now());
    let mut leader = Leader { coordinator, agent: Agent::new(job, sender), reservation: None };
    loop {
        leader.exchange()?;
        if let Some(outcome) = leader.agent.outcome() {
            return outcome;
        }
        let first = events.recv_timeout(leader.agent.patience());
        first.into_iter().chain(events.try_iter()).for_each(|event| leader.handle(event));
    }
}

impl Leader<'_> {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal(signal) => self.agent.signal(signal),
            Event::Exited(pid, end) => self.agent.exited(pid, end),
        }
    }

    /// Passes messages between the coordinator and the agents until neither has more to say.
    fn exchange(&mut self) -> Result<(), LaunchError> {
        loop {
            for message in self.agent.advance() {
                self.coordinator.receive(0, message);
            }
            let mut is_quiet = true;
            while let Some(action) = self.coordinator.poll(Instant::now()) {
                is_quiet = false;
                match action {
                    Action::Start(placements) => self.start(placements)?,
                    Action::Send(node, message) => self.send(node, message),
                    Action::Notice(text) => notice(text),
                }
            }
            if is_quiet {
                return Ok(());
            }
        }
    }

    fn start(&mut self, placements: Vec<(usize, Placement)>) -> Result<(), LaunchError> {
        let ip = IpAddr::from(Ipv4Addr::LOCALHOST);
        // Made while the last is still held, so that two attempts in a row never share a port.
        let (reservation, port) =
            reserve_port(ip).map_err(|error| LaunchError::cannot("reserve a port", error))?;
        let nonce = fresh_token().map_err(|error| LaunchError::cannot("make a secret", error))?;
        self.reservation = Some(reservation);
        self.agent.master_host = ip.to_string();
        // This host last: starting its ranks takes time.
        for (node, placement) in placements.into_iter().rev() {
            self.send(node, Message::Start { placement, port, nonce: nonce.clone() });
        }
        Ok(())
    }

    fn send(&mut self, _node: usize, message: Message) {
        self.agent.obey(message);
    }
}
