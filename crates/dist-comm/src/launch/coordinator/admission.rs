//! Which hosts a leader takes as its followers.

use std::net::SocketAddr;

use super::attempt::Stage;
use super::{Coordinator, Member, Phase, Rules};
use crate::launch::MAX_RANKS;
use crate::launch::protocol::{Join, Message, State};

/// Why a host is not admitted.
#[derive(Debug)]
pub(in crate::launch) enum Refusal {
    /// Another has its node rank.
    Taken(String),
    Final(String),
}

impl Coordinator {
    /// Admits a host whose launcher listens at `address`, or says why not.
    pub(in crate::launch) fn join(
        &mut self,
        join: Join,
        address: SocketAddr,
    ) -> Result<(), Refusal> {
        let Rules { min_hosts, max_hosts, .. } = self.rules;
        let own = self.own;
        let node = join.node_rank;
        let ranks: usize = self.members.values().map(|member| member.ranks).sum();
        if (join.min_hosts, join.max_hosts) != (min_hosts, max_hosts) || node >= max_hosts {
            return Err(Refusal::Final(format!(
                "node {node} expects {}:{} hosts, but node {own} expects {min_hosts}:{max_hosts}",
                join.min_hosts, join.max_hosts
            )));
        } else if join.encryption != self.rules.encryption {
            let (on, off) = if join.encryption { (node, own) } else { (own, node) };
            return Err(Refusal::Final(format!(
                "node {on} has encryption on, but node {off} has it off: give --no-encryption or \
                 DISTKIT_ENCRYPTION=0 to all hosts or to none"
            )));
        } else if self.members.contains_key(&node) {
            let why = format!("another launcher has already joined as node {node}");
            let may_be_freed = self.rules.may_regroup(&self.record);
            return Err(if may_be_freed { Refusal::Taken(why) } else { Refusal::Final(why) });
        } else if !(1..=MAX_RANKS - ranks).contains(&join.ranks) {
            let why = format!("node {node}'s {} ranks do not fit in the job", join.ranks);
            return Err(Refusal::Final(why));
        }
        match &self.phase {
            Phase::Finished => return Err(Refusal::Final("the job has ended".into())),
            Phase::Running(attempt) if attempt.stage == Stage::Fixed => {
                self.notice(format!("node {node} will join at the next restart"));
            }
            _ => {}
        }
        self.record.merge(join.record.clone());
        self.send(node, Message::Record(self.record.clone().into()));
        self.admit(join, address);
        Ok(())
    }

    pub(super) fn admit(&mut self, join: Join, address: SocketAddr) {
        let Join { id, node_rank: node, ranks, state, .. } = join;
        if state != State::Idle {
            let latest = self.record.history.latest();
            let host = latest.and_then(|view| view.hosts.get(view.position(id)?));
            match &mut self.phase {
                Phase::Running(attempt) if attempt.stage != Stage::Fixed => {
                    let is_awaited = matches!(attempt.stage, Stage::Regrouping { .. });
                    let awaited = host.filter(|_| is_awaited);
                    attempt.busy.extend(awaited.map(|host| (node, host.ranks.clone())));
                }
                _ => self.send(node, Message::Abort),
            }
        }
        let member = Member { id, address, ranks, state, is_leaving: false, unanswered: None };
        self.members.insert(node, member);
    }

    /// Notes where other hosts reach this one.
    pub(in crate::launch) fn set_own_address(&mut self, address: SocketAddr) {
        self.members.entry(self.own).and_modify(|own| own.address = address);
    }
}
