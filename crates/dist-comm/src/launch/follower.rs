//! The loop of every host but node 0: joins its agent to the coordinator there.

use std::time::Instant;

use crossbeam_channel::Receiver;

use super::agent::Agent;
use super::events::Event;
use super::link::{self, Link, Settings};
use super::protocol::{Join, Message};
use super::{Hosts, Job, LaunchError};

pub(super) fn run(
    job: &Job,
    hosts: &Hosts,
    settings: Settings,
    events: &Receiver<Event>,
) -> Result<(), LaunchError> {
    let cannot_join =
        |why: String| LaunchError::cannot(format_args!("join node 0 at {}", hosts.master), why);
    let mut agent = Agent::new(job, &settings);
    let start = Instant::now();
    link::dial(hosts.clone(), hosts.await_master(events)?, start, settings)
        .map_err(|error| cannot_join(error.to_string()))?;
    let mut leader: Option<Link> = None;
    loop {
        for message in agent.advance() {
            leader.iter().for_each(|link| link.send(message.clone()));
        }
        if let Some(outcome) = agent.outcome().or_else(|| agent.outcome_of_leaving()) {
            return outcome;
        }
        for event in events
            .recv_timeout(agent.patience())
            .into_iter()
            .chain(events.try_iter().take(events.len()))
        {
            match event {
                Event::Signal(signal) => agent.signal(signal),
                Event::Exited(pid, end) => agent.exited(pid, end),
                Event::Connected(link) => {
                    let (min_hosts, max_hosts) = hosts.count.clone().into_inner();
                    link.send(Message::Join(Join {
                        node_rank: hosts.node_rank,
                        ranks: job.ranks,
                        min_hosts,
                        max_hosts,
                        encryption: job.encryption,
                    }));
                    agent.master_host = link.remote.ip().to_canonical().to_string();
                    leader = Some(link);
                }
                Event::Received(_, message) => agent.obey(message),
                Event::Closed(_, reason) => agent.obey(Message::Finish(Err(match leader.take() {
                    Some(_) => LaunchError::HostLost { node: 0, reason },
                    None => cannot_join(reason),
                }))),
            }
        }
    }
}
