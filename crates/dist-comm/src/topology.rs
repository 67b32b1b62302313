use std::collections::HashMap;
use std::hash::Hash;

use crate::{Error, Result};

/// Says how many ranks a group has, which of them share a host, and which of them this one is.
#[derive(Clone, Debug)]
pub struct Topology {
    rank: usize,
    node_of: Vec<usize>,
    /// The ranks of each node, ascending.
    nodes: Vec<Vec<usize>>,
    job_ranks: Vec<usize>,
    master: Option<String>,
}

impl Topology {
    /// Describes a whole job, given this rank's number and one host name, of any type, for each
    /// rank. Hosts are numbered in the order of their first ranks.
    pub fn new<H: Eq + Hash>(
        rank: usize,
        hosts: impl IntoIterator<Item = H>,
        master: Option<String>,
    ) -> Result<Self> {
        let (mut numbers, mut node_of, mut nodes) = (HashMap::new(), Vec::new(), Vec::new());
        for (member, host) in hosts.into_iter().enumerate() {
            let node = *numbers.entry(host).or_insert_with(|| {
                nodes.push(Vec::new());
                nodes.len() - 1
            });
            nodes[node].push(member);
            node_of.push(node);
        }
        let topology =
            Self { rank, job_ranks: (0..node_of.len()).collect(), node_of, nodes, master };
        topology.check_rank("making a group", rank)?;
        Ok(topology)
    }

    /// Describes the subgroup whose rank `i` is this group's rank `members[i]`.
    pub fn subset(&self, members: &[usize]) -> Result<Self> {
        members.iter().try_for_each(|&member| self.check_rank("split", member))?;
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| Error::invalid("split", "the caller is not a member"))?;
        let hosts = members.iter().map(|&member| self.node_of[member]);
        let job_ranks = members.iter().map(|&member| self.job_ranks[member]).collect();
        Ok(Self { job_ranks, ..Self::new(rank, hosts, self.master.clone())? })
    }

    /// Returns this rank's number in the group, counted from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Returns the number of ranks in the group.
    pub fn size(&self) -> usize {
        self.node_of.len()
    }

    /// The number that `rank` has in the whole job, by which errors name it.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.job_ranks[rank]
    }

    pub(crate) fn node(&self) -> usize {
        self.node_of[self.rank]
    }

    pub(crate) fn nodes(&self) -> &[Vec<usize>] {
        &self.nodes
    }

    pub(crate) fn local_ranks(&self) -> &[usize] {
        &self.nodes[self.node()]
    }

    pub(crate) fn local_rank(&self) -> usize {
        self.local_ranks().partition_point(|&member| member < self.rank)
    }

    pub(crate) fn master(&self) -> Option<&str> {
        self.master.as_deref()
    }

    pub(crate) fn check_rank(&self, operation: &str, rank: usize) -> Result<()> {
        match self.size() {
            size if rank < size => Ok(()),
            size => {
                Err(Error::invalid(operation, format_args!("no rank {rank} in a group of {size}")))
            }
        }
    }
}
