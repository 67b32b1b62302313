//! Parameters laid end to end, and their shards.

use std::ops::Range;

use dist_core::DType;

use crate::mesh::Mesh;

/// Elements per partial sum of the gradient's norm, counted from the start of each parameter.
/// Shards are cut only between such runs, so that each has the same sum on any layout.
pub(crate) const NORM_RUN: usize = 1024;

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) parameter: usize,
    /// Where it lies in its flat.
    pub(crate) range: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Flat {
    pub(crate) members: Vec<Member>,
    pub(crate) len: usize,
    /// The type in which its weights are held.
    pub(crate) dtype: DType,
    /// Whether the engine holds them. Otherwise their block does.
    pub(crate) is_held: bool,
    /// The length of each shard, by rank of the data group.
    pub(crate) shards: Vec<usize>,
    /// This rank's shard.
    pub(crate) own: Range<usize>,
    /// What this rank updates: its shard, or everything.
    pub(crate) updated: Range<usize>,
    /// Its uses on this rank, by ascending block; none if it is frozen. The first gets their sum.
    pub(crate) uses: Vec<usize>,
}

impl Flat {
    pub(super) fn empty(dtype: DType, is_held: bool) -> Self {
        Self {
            members: Vec::new(),
            len: 0,
            dtype,
            is_held,
            shards: Vec::new(),
            own: 0..0,
            updated: 0..0,
            uses: Vec::new(),
        }
    }

    pub(crate) fn is_trained(&self) -> bool {
        !self.uses.is_empty()
    }

    /// Where `parameter` lies, after adding it if it is new here.
    pub(super) fn place(&mut self, parameter: usize, len: usize) -> Range<usize> {
        if self.members.last().is_none_or(|member| member.parameter != parameter) {
            self.members.push(Member { parameter, range: self.len..self.len + len });
            self.len += len;
        }
        self.len - len..self.len
    }

    /// Gives all of it to `sole_owner` if there is one, and otherwise cuts it about evenly.
    pub(super) fn cut_into_shards(&mut self, mesh: &Mesh, sole_owner: Option<usize>) {
        let owners = sole_owner.map_or(mesh.owners(), |owner| owner..owner + 1);
        let edge = |rank: usize| {
            let even = self.len * rank.saturating_sub(owners.start) / owners.len();
            let member = self.members.iter().find(|member| member.range.contains(&even));
            member.map_or(self.len, |Member { range, .. }| {
                let runs = (even - range.start + NORM_RUN / 2) / NORM_RUN;
                range.end.min(range.start + runs * NORM_RUN)
            })
        };
        let own = edge(mesh.data.rank())..edge(mesh.data.rank() + 1);
        self.shards = (0..mesh.data.size()).map(|rank| edge(rank + 1) - edge(rank)).collect();
        self.updated = if mesh.config.shards_updates() { own.clone() } else { 0..self.len };
        self.own = own;
    }
}
