//! Algorithms in which a rank talks to its two neighbours.

use std::ops::Range;

use super::{Fold, Reduction, Runner, Sink, even_share, rounds, two_parts};
use crate::Result;

/// Some ranks in a circle, as one of them sees it.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    len: usize,
    place: usize,
    next: usize,
    previous: usize,
}

impl Ring {
    fn new(len: usize, place: usize, rank_at: impl Fn(usize) -> usize) -> Self {
        let (next, previous) = (rank_at((place + 1) % len), rank_at((place + len - 1) % len));
        Self { len, place, next, previous }
    }

    fn behind(self, distance: usize) -> usize {
        (self.place + self.len - distance) % self.len
    }
}

/// The bytes that belong to each place in a ring.
pub(super) type Share<'a> = &'a dyn Fn(usize) -> Range<usize>;

impl Runner<'_> {
    /// 2(W − 1) steps; a rank sends 2n(W − 1) ÷ W bytes.
    pub(super) fn ring_all_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
    ) -> Result<()> {
        let ring = self.whole_ring();
        rounds(data, self.chunk(reduction, usize::MAX).saturating_mul(ring.len))
            .try_for_each(|data| self.reduce_round(ring, data, reduction, fold))
    }

    /// With H hosts of L ranks: a reduce-scatter within each host, an all-reduce of each share
    /// between hosts, and an all-gather within each host. 1 + 2(L − 1) + 2(H − 1) steps, the first
    /// once per call; a rank sends 2n(L − 1) ÷ L bytes within its host and 2n(H − 1) ÷ HL beyond.
    /// Where hosts differ, only as many ranks as the smallest has get a share.
    pub(super) fn hierarchical_all_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
    ) -> Result<()> {
        self.greet_neighbours()?;
        let (nodes, place) = (self.topology.nodes(), self.topology.local_rank());
        let owners = nodes.iter().map(Vec::len).min().unwrap_or(1);
        let neighbours = self.topology.local_ranks();
        let within = Ring::new(neighbours.len(), place, |place| neighbours[place]);
        let between = (place < owners)
            .then(|| Ring::new(nodes.len(), self.topology.node(), |node| nodes[node][place]));
        let round_bytes = self.chunk(reduction, usize::MAX).saturating_mul(owners * nodes.len());
        for data in rounds(data, round_bytes) {
            let len = data.len();
            let share = |place| even_share(len, owners, reduction.size, place);
            self.pass_round(within, data, &share, Some(fold))?;
            if let Some(between) = between {
                self.reduce_round(between, &mut data[share(place)], reduction, fold)?;
            }
            self.pass_round(within, data, &share, None)?;
        }
        Ok(())
    }

    /// W − 1 steps; a rank sends every share but its successor's.
    pub(super) fn ring_all_gather(&mut self, data: &mut [u8], share: Share<'_>) -> Result<()> {
        self.pass_round(self.whole_ring(), data, share, None)
    }

    fn whole_ring(&self) -> Ring {
        Ring::new(self.size(), self.rank(), |rank| rank)
    }

    fn reduce_round(
        &mut self,
        ring: Ring,
        data: &mut [u8],
        reduction: &Reduction,
        fold: Fold,
    ) -> Result<()> {
        let len = data.len();
        let share = |place| even_share(len, ring.len, reduction.size, place);
        self.pass_round(ring, data, &share, Some(fold))?;
        reduction.finish(&mut data[share(ring.place)], self.size());
        self.pass_round(ring, data, &share, None)
    }

    /// Passes each share once round the ring. With `fold` it gathers terms and ends at its owner
    /// (a reduce-scatter); without, it starts at its owner (an all-gather).
    fn pass_round(
        &mut self,
        ring: Ring,
        data: &mut [u8],
        share: Share<'_>,
        fold: Option<Fold>,
    ) -> Result<()> {
        let first = usize::from(fold.is_some());
        for distance in first..first + ring.len - 1 {
            let (sent, received) = (ring.behind(distance), ring.behind(distance + 1));
            let (sent, data) = two_parts(data, share(sent), share(received));
            self.wire.step(Some((ring.next, sent)), Some((ring.previous, Sink { data, fold })))?;
        }
        Ok(())
    }
}
