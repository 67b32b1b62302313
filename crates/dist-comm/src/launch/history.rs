//! Which hosts may go on as the job: the rule that keeps it from ever becoming two.
//!
//! A *view* is the list of hosts of one generation. A leader proposes it, and it is *agreed* once
//! every one of those hosts has accepted it. Hosts can propose the next only if they are a *quorum*
//! of the last: more than half of it, or exactly half with its first host. Two sets of hosts that
//! cannot reach each other are never both a quorum.
//!
//! A leader may be lost before it can say that its proposal was agreed. So hosts remember every
//! proposal since the last view that they know to be agreed, and need a quorum of each. This is
//! dynamic linear voting. It needs no disk: a launcher that is started again is another host.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A random number that one launcher process goes by.
pub(super) type HostId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Host {
    pub(super) id: HostId,
    pub(super) node: usize,
    /// Where its launcher listens.
    pub(super) address: SocketAddr,
    pub(super) ranks: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    pub(super) generation: u64,
    /// In the order of their ranks. The first is the leader that proposed it.
    pub(super) hosts: Vec<Host>,
}

impl View {
    pub(super) fn position(&self, id: HostId) -> Option<usize> {
        self.hosts.iter().position(|host| host.id == id)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct History {
    agreed: Option<View>,
    /// Those of later generations, any of which may have been agreed.
    proposed: Vec<View>,
    /// Hosts that are known to have ended, with no part in any view but these. They need not be
    /// counted. A host that is merely silent is never among them.
    ended: BTreeSet<HostId>,
}

impl History {
    fn views(&self) -> impl Iterator<Item = &View> {
        self.agreed.iter().chain(&self.proposed)
    }

    pub(super) fn latest(&self) -> Option<&View> {
        self.views().max_by_key(|view| view.generation)
    }

    /// That of the latest view. The first is 1.
    pub(super) fn generation(&self) -> u64 {
        self.latest().map_or(0, |view| view.generation)
    }

    /// The hosts of all its views that may still live, those of the latest first.
    pub(super) fn hosts(&self) -> impl Iterator<Item = &Host> {
        let views = self.latest().into_iter().chain(self.views());
        views.flat_map(|view| &view.hosts).filter(|host| !self.ended.contains(&host.id))
    }

    /// A view of which the `present` hosts are no quorum. If there is none, they may go on.
    pub(super) fn obstacle(&self, present: &BTreeSet<HostId>) -> Option<&View> {
        self.views().find(|view| {
            let voters = view.hosts.iter().filter(|host| !self.ended.contains(&host.id));
            let votes = Vec::from_iter(voters.map(|host| present.contains(&host.id)));
            let twice_the_ayes = 2 * votes.iter().filter(|&&vote| vote).count();
            let wins_a_tie = votes.first() == Some(&true);
            twice_the_ayes + usize::from(wins_a_tie) <= votes.len()
        })
    }

    pub(super) fn propose(&mut self, view: View) {
        self.proposed.push(view);
    }

    /// Notes that every host of `view` has accepted it.
    pub(super) fn agree(&mut self, view: View) {
        self.merge(Self { agreed: Some(view), ..Self::default() });
    }

    pub(super) fn note_ended(&mut self, id: HostId) {
        if self.views().any(|view| view.position(id).is_some()) {
            self.ended.insert(id);
        }
    }

    /// Adds what another host of the same job knows.
    pub(super) fn merge(&mut self, other: Self) {
        let agreed = other.agreed.into_iter().chain(self.agreed.take());
        self.agreed = agreed.max_by_key(|view| view.generation);
        for view in other.proposed {
            if !self.proposed.contains(&view) {
                self.proposed.push(view);
            }
        }
        let settled = self.agreed.as_ref().map_or(0, |view| view.generation);
        self.proposed.retain(|view| view.generation > settled);
        let ended = std::mem::take(&mut self.ended);
        ended.into_iter().chain(other.ended).for_each(|id| self.note_ended(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(generation: u64, ids: &[HostId]) -> View {
        let address = ([192, 0, 2, 1], 1).into();
        let host = |&id| Host { id, node: id as usize, address, ranks: 0..1 };
        View { generation, hosts: ids.iter().map(host).collect() }
    }

    fn agreed(ids: &[HostId]) -> History {
        History { agreed: Some(view(1, ids)), ..History::default() }
    }

    fn allows(history: &History, present: &[HostId]) -> bool {
        history.obstacle(&present.iter().copied().collect()).is_none()
    }

    #[test]
    fn of_any_two_sides_exactly_one_may_go_on() {
        for count in 1..=7 {
            let hosts = Vec::from_iter(0..count);
            for split in 0..1 << count {
                let (one, other): (Vec<_>, Vec<_>) =
                    hosts.iter().partition(|&&id| split >> id & 1 == 1);
                let history = agreed(&hosts);
                assert_ne!(allows(&history, &one), allows(&history, &other), "{one:?} {other:?}");
            }
        }
    }

    #[test]
    fn a_tie_goes_to_the_first_host_that_may_live() {
        let mut history = agreed(&[5, 3, 8]);
        assert!(!allows(&history, &[3]));
        history.note_ended(5);
        assert!(allows(&history, &[3]) && !allows(&history, &[8]));
    }

    #[test]
    fn nobody_follows_a_view_whose_hosts_have_all_ended() {
        let mut history = agreed(&[5]);
        history.note_ended(5);
        assert!(!allows(&history, &[3]));
    }

    #[test]
    fn a_proposal_counts_until_a_later_view_is_agreed() {
        let mut history = agreed(&[0, 1, 2]);
        let mut other = history.clone();
        other.propose(view(2, &[0, 1, 3, 4, 5]));
        history.merge(other);
        assert!(!allows(&history, &[1, 2]) && allows(&history, &[1, 2, 3, 4]));
        history.agree(view(3, &[1, 2, 3]));
        assert!(allows(&history, &[1, 2]));
    }
}
