//! How a launcher finds a leader, loses one, and becomes one.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::{Action, Ends, Leader, LinkId, Node, Role, node_of};
use crate::launch::LaunchError;
use crate::launch::coordinator::{Coordinator, Refusal};
use crate::launch::history::HostId;
use crate::launch::protocol::{Join, Message, Record, Standing, Status};

/// How long after the heartbeat limit a launcher still asks for a node rank that is taken.
const TAKEN_LIMIT: Duration = Duration::from_secs(5);

impl Node {
    /// Whether it would follow a leader of higher standing.
    pub(in crate::launch) fn is_searching(&self) -> bool {
        match &self.role {
            Role::Searching => true,
            Role::Leading(coordinator, _) => {
                coordinator.is_between_generations()
                    && !coordinator.is_ending()
                    && self.rules.may_regroup(&coordinator.record)
            }
            Role::Following(_) | Role::Gone => false,
        }
    }

    /// Whether it dials the master's addresses. A leader does so while node 0 is missing, since the
    /// launcher that replaces that has no other way to learn of the job.
    pub(in crate::launch) fn needs_seeds(&self) -> bool {
        let lacks_node_0 = |it: &Coordinator| it.id_of(0).is_none() && !it.is_ending();
        self.is_searching() || matches!(&self.role, Role::Leading(it, _) if lacks_node_0(it))
    }

    pub(super) fn look_around(&mut self, now: Instant) {
        let limit = self.rules.join_timeout;
        if matches!(self.role, Role::Searching) && now - self.since >= limit {
            let why = format!("no answer in {limit:?}: {}", self.obstacle);
            return self.finish(LaunchError::cannot(&self.goal, why));
        }
        if self.needs_seeds() {
            let hosts = self.record().history.hosts();
            let others = hosts.filter(|host| self.is_searching() && host.id != self.own.id);
            let known = Vec::from_iter(others.map(|host| host.address));
            self.actions.extend(self.search.due(&known, now).into_iter().map(Action::Dial));
        }
    }

    /// A dial has failed. `is_final` says that something other than this job answers there.
    pub(in crate::launch) fn unreachable(
        &mut self,
        address: SocketAddr,
        why: String,
        is_final: bool,
        now: Instant,
    ) {
        self.search.tried(address, now);
        self.obstacle = why;
        if is_final && matches!(self.role, Role::Searching) {
            self.finish(LaunchError::cannot(&self.goal, &self.obstacle));
        }
    }

    pub(in crate::launch) fn connected(&mut self, link: LinkId, ends: Ends) {
        self.links.insert(link, ends);
        if ends.was_dialled {
            self.send_status(link);
        }
    }

    fn standing(&self) -> Option<Standing> {
        let Role::Leading(coordinator, _) = &self.role else { return None };
        let history = &coordinator.record.history;
        let place = history.latest().and_then(|view| view.position(self.own.id));
        (!coordinator.is_ending()).then(|| Standing {
            is_running: !coordinator.is_between_generations(),
            generation: history.generation(),
            place: Reverse(place.unwrap_or(usize::MAX)),
            id: self.own.id,
        })
    }

    fn send_status(&mut self, link: LinkId) {
        let status = Status {
            id: self.own.id,
            node: self.own.node_rank,
            job: self.record().job,
            port: self.own.port,
            standing: self.standing(),
            leader: self.leader(),
        };
        self.actions.push_back(Action::Send(link, Message::Status(status)));
    }

    fn is_of_this_job(&self, job: Option<HostId>) -> bool {
        self.record().job.zip(job).is_none_or(|(own, other)| own == other)
    }

    /// Answers the status of a launcher that has dialled, or acts on that of one that was dialled.
    pub(super) fn compare(&mut self, link: LinkId, other: &Status, now: Instant) {
        let Some(&ends) = self.links.get(&link) else { return };
        let is_of_use = self.is_searching() && self.is_of_this_job(other.job);
        let should_follow = is_of_use && other.standing > self.standing();
        if !ends.was_dialled {
            if should_follow {
                self.search.hint(SocketAddr::new(ends.remote.ip(), other.port));
            }
            return self.send_status(link);
        }
        self.search.tried(ends.remote, now);
        if other.id == self.own.id {
            self.search.note_own(ends.remote);
        } else if should_follow {
            return self.follow(link, other);
        } else if let Some(leader) = other.leader.filter(|_| is_of_use) {
            self.search.hint(leader);
        }
        self.close(link);
    }

    fn follow(&mut self, link: LinkId, other: &Status) {
        self.has_followed = true;
        let leader = Leader {
            link,
            id: other.id,
            node: other.node,
            has_welcomed: false,
            has_placed: false,
            has_disbanded: false,
        };
        if let Role::Leading(coordinator, followers) =
            std::mem::replace(&mut self.role, Role::Following(leader))
        {
            self.own.record = coordinator.record;
            for follower in followers.into_values() {
                self.send_status(follower);
                self.close(follower);
            }
        }
        self.actions.push_back(Action::Send(link, Message::Join(self.own.clone().into())));
    }

    /// Leads, at first only itself. `lost` is the leader that it has just lost.
    pub(in crate::launch) fn lead(&mut self, lost: Option<HostId>) {
        let own = self.own.record.history.hosts().find(|host| host.id == self.own.id);
        let unknown = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), self.own.port);
        let address = own.map_or(unknown, |host| host.address);
        let mut coordinator =
            Coordinator::new(self.rules.clone(), self.own.clone(), address, self.since);
        lost.into_iter().for_each(|id| coordinator.give_up_on(id));
        self.role = Role::Leading(coordinator.into(), BTreeMap::new());
    }

    pub(super) fn admit(&mut self, link: LinkId, join: Join) {
        let Some(&ends) = self.links.get(&link) else { return };
        let is_welcome = self.standing().is_some() && self.is_of_this_job(join.record.job);
        let (Role::Leading(coordinator, followers), true) = (&mut self.role, is_welcome) else {
            self.send_status(link);
            return self.close(link);
        };
        let node = join.node_rank;
        // A host whose link was cut may be back before this side has noticed.
        let is_back = coordinator.id_of(node) == Some(join.id);
        let old_link = followers.get(&node).copied().filter(|_| is_back);
        if old_link.is_some() {
            coordinator.lose(node, "its link was cut".into(), false);
            followers.remove(&node);
        }
        let address = SocketAddr::new(ends.remote.ip(), join.port);
        let refusal = coordinator.join(join, address).err();
        if refusal.is_none() {
            followers.insert(node, link);
            let local = followers.values().filter_map(|link| self.links.get(link));
            let ip = local.map(|ends| ends.local.ip()).min_by_key(|ip| ip.is_loopback());
            coordinator.set_own_address((ip.unwrap_or(ends.local.ip()), self.own.port).into());
        }
        old_link.into_iter().for_each(|old| self.close(old));
        let cannot_join = |why| LaunchError::cannot("join the job", why);
        let answer = match refusal {
            None => return,
            Some(Refusal::Taken(why)) => Message::Taken(cannot_join(why)),
            Some(Refusal::Final(why)) => {
                let notice = format!("refused {}: {why}", ends.remote.ip());
                self.actions.push_back(Action::Notice(notice));
                Message::Finish(Err(cannot_join(why)))
            }
        };
        self.actions.push_back(Action::Send(link, answer));
        self.close(link);
    }

    /// Acts on a message from its leader.
    pub(super) fn obey(&mut self, message: Message, now: Instant) {
        let Role::Following(leader) = &mut self.role else { return };
        let link = leader.link;
        match message {
            // The other launcher's link would have fallen silent by now, if it were dead.
            Message::Taken(error) if now - self.since > self.rules.heartbeat + TAKEN_LIMIT => {
                self.finish(error);
            }
            Message::Taken(error) => {
                self.obstacle = error.to_string();
                self.close(link);
                self.search_again(None);
            }
            Message::Status(status) => {
                if leader.has_welcomed {
                    self.since = now;
                }
                self.close(link);
                self.search_again(None);
                status.leader.into_iter().for_each(|address| self.search.hint(address));
            }
            message => {
                match &message {
                    Message::Record(record) => {
                        leader.has_welcomed = true;
                        let is_elastic = self.own.record.is_elastic || record.is_elastic;
                        self.own.record = Record { is_elastic, ..(**record).clone() };
                    }
                    Message::Start { .. } => {
                        leader.has_placed = true;
                        leader.has_disbanded = false;
                    }
                    Message::Prepare(_) => leader.has_disbanded = false,
                    Message::Disband => leader.has_disbanded = true,
                    _ => {}
                }
                self.order(message);
            }
        }
    }

    fn search_again(&mut self, lost: Option<HostId>) {
        match self.own.record.job {
            _ if self.is_ending => self.role = Role::Gone,
            Some(_) => self.lead(lost),
            None => self.role = Role::Searching,
        }
    }

    fn close(&mut self, link: LinkId) {
        self.links.remove(&link);
        self.actions.push_back(Action::Close(link));
    }

    /// Where the launcher at the other end of `link` listens, if it is a leader or a follower.
    pub(in crate::launch) fn listener_of(&self, link: LinkId) -> Option<SocketAddr> {
        let id = match &self.role {
            Role::Following(leader) if leader.link == link => leader.id,
            Role::Leading(coordinator, followers) => {
                coordinator.id_of(node_of(followers, link)?)?
            }
            _ => return None,
        };
        self.record().history.hosts().find(|host| host.id == id).map(|host| host.address)
    }

    /// A link has ended for `reason`. `has_ended` says that the other launcher has exited without
    /// first giving the link up.
    pub(in crate::launch) fn closed(
        &mut self,
        link: LinkId,
        reason: String,
        has_ended: bool,
        now: Instant,
    ) {
        let Some(ends) = self.links.get(&link).copied() else { return };
        self.close(link);
        match &mut self.role {
            Role::Following(leader) if leader.link == link => {
                return self.lose_leader(reason, has_ended, now);
            }
            Role::Leading(coordinator, followers) => {
                if let Some(node) = node_of(followers, link) {
                    followers.remove(&node);
                    return coordinator.lose(node, reason, has_ended);
                }
            }
            _ => {}
        }
        if ends.was_dialled {
            self.unreachable(ends.remote, reason, false, now);
        }
    }

    fn lose_leader(&mut self, reason: String, has_ended: bool, now: Instant) {
        let Role::Following(leader) = std::mem::replace(&mut self.role, Role::Gone) else { return };
        let error = LaunchError::HostLost { node: leader.node, reason };
        let record = &mut self.own.record;
        if self.is_ending {
            return;
        } else if !leader.has_welcomed {
            return self.search_again(Some(leader.id));
        }
        let can_go_on = record.job.is_none()
            || (record.is_elastic && !leader.has_disbanded)
            || record.may_restart();
        if !(can_go_on && self.rules.may_regroup(record)) {
            return self.finish(error);
        }
        if has_ended && leader.has_placed {
            record.history.note_ended(leader.id);
        }
        let order = if record.is_elastic { Message::Interrupt } else { Message::Abort };
        self.order(order);
        self.actions.push_back(Action::Notice(error.to_string()));
        self.since = now;
        self.search.restart();
        self.search_again(Some(leader.id));
    }
}
