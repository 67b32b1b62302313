//! Reductions in which every term of an element reaches one rank, which combines them in a fixed
//! order and in a wide type.

use std::ops::Range;

use super::ring::Share;
use super::{Order, Reduction, Runner, Scratch, Sink, even_share, grown, rounds, two_parts};
use crate::Result;

/// The most that a rank holds of other ranks' terms.
const STAGING_BYTES: usize = 8 << 20;

/// A rank's terms, and where its share of the result goes.
pub(super) enum Contribution<'a> {
    /// `data` is the first term, if the rank has any, and its share is overwritten.
    InPlace { data: &'a mut [u8], rest: &'a [&'a [u8]] },
    /// `all` is the only term.
    Apart { all: &'a [u8], mine: &'a mut [u8] },
}

impl Contribution<'_> {
    /// The bytes `sent` of this rank's term number `term`, and the result's bytes `kept`, given
    /// that its share starts at `share_start`.
    fn parts(
        &mut self,
        (term, sent): (usize, Range<usize>),
        (share_start, kept): (usize, Range<usize>),
    ) -> (&[u8], &mut [u8]) {
        match self {
            Self::InPlace { data, rest } => match term {
                0 => two_parts(data, sent, kept),
                _ => (&rest[term - 1][sent], &mut data[kept]),
            },
            Self::Apart { all, mine } => {
                (&all[sent], &mut mine[kept.start - share_start..][..kept.len()])
            }
        }
    }
}

impl Runner<'_> {
    /// An all-gather of whole buffers: ⌈log₂ W⌉ steps; a rank sends n(W − 1) bytes.
    #[inline]
    pub(super) fn gathered_all_reduce(
        &mut self,
        data: &mut [u8],
        reduction: &Reduction,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (len, size) = (data.len(), self.size());
        if let (2, Some(fold)) = (size, reduction.pairwise()) {
            let theirs = grown(&mut scratch.staging, len);
            self.shift(1, data, theirs)?;
            // Rank 0's term is on the left for both, so that they agree on the minimum of 0 and −0.
            if self.rank() == 0 {
                fold(data, theirs);
            } else {
                fold(theirs, data);
                data.copy_from_slice(theirs);
            }
            reduction.finish(data, size);
            return Ok(());
        }
        let terms = grown(&mut scratch.staging, len * size);
        terms[..len].copy_from_slice(data);
        self.gather_backwards(terms, |count| count * len)?;
        let term = |rank| Some(&terms[self.behind(rank) * len..][..len]);
        reduction.combine(Order::Ranks(size), &term, data, &mut scratch.stack);
        Ok(())
    }

    /// With one term per rank, 2(W − 1) steps and 2n(W − 1) ÷ W bytes, as a ring. A rank with k
    /// terms sends (k + 1)n(W − 1) ÷ W.
    pub(super) fn direct_all_reduce(
        &mut self,
        data: &mut [u8],
        rest: &[&[u8]],
        order: Order<'_>,
        reduction: &Reduction,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let size = self.size();
        let round_bytes = self.chunk(reduction, STAGING_BYTES / order.terms()) * size;
        let mut parts = Vec::with_capacity(rest.len());
        for (round, data) in rounds(data, round_bytes).enumerate() {
            let len = data.len();
            let share = |rank| even_share(len, size, reduction.size, rank);
            parts.clear();
            parts.extend(rest.iter().map(|term| &term[round * round_bytes..][..len]));
            let terms = Contribution::InPlace { data, rest: &parts };
            self.direct_reduce_scatter(terms, &share, order, reduction, scratch)?;
            self.ring_all_gather(data, &share)?;
        }
        Ok(())
    }

    /// With one term per rank, W − 1 steps; a rank sends all but its own share.
    pub(super) fn direct_reduce_scatter(
        &mut self,
        mut terms: Contribution<'_>,
        share: Share<'_>,
        order: Order<'_>,
        reduction: &Reduction,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (my_terms, share_start) = (order.terms_of(self.rank()), share(self.rank()).start);
        let chunk = self.chunk(reduction, STAGING_BYTES / order.terms());
        let longest = (0..self.size()).map(|rank| share(rank).len()).max().unwrap_or(0);
        // Two terms have only one order, so the other's can be folded in as it arrives.
        let fold = reduction.pairwise().filter(|_| order.terms() == 2 && my_terms.len() == 1);
        for offset in (0..longest.max(1)).step_by(chunk) {
            let piece = |rank| {
                let Range { start, end } = share(rank);
                (start + offset).min(end)..(start + offset + chunk).min(end)
            };
            let kept = piece(self.rank());
            let len = kept.len();
            if let Contribution::Apart { all, mine } = &mut terms {
                mine[kept.start - share_start..][..len].copy_from_slice(&all[kept.clone()]);
            }
            let staged_bytes = if fold.is_some() { 0 } else { order.terms() * len };
            let staging = grown(&mut scratch.staging, staged_bytes);

            for distance in 1..self.size() {
                let (to, from) = (self.ahead(distance), self.behind(distance));
                let their_terms = order.terms_of(from);
                // A rank with no terms sends one empty message, to be heard from.
                for term in 0..my_terms.len().max(their_terms.len()).max(1) {
                    let sent = if term < my_terms.len() { (term, piece(to)) } else { (0, 0..0) };
                    let (sent, data) = terms.parts(sent, (share_start, kept.clone()));
                    let sink = match their_terms.clone().nth(term) {
                        None => Sink::copy(&mut []),
                        Some(_) if fold.is_some() => Sink { data, fold },
                        Some(number) => Sink::copy(&mut staging[number * len..][..len]),
                    };
                    self.wire.step(
                        (term < my_terms.len().max(1)).then_some((to, sent)),
                        (term < their_terms.len().max(1)).then_some((from, sink)),
                    )?;
                }
            }

            let rest = if let Contribution::InPlace { rest, .. } = terms { rest } else { &[] };
            let (_, result) = terms.parts((0, 0..0), (share_start, kept.clone()));
            if fold.is_some() {
                reduction.finish(result, order.terms());
                continue;
            }
            let term = |number| match number {
                _ if !my_terms.contains(&number) => Some(&staging[number * len..][..len]),
                _ if number == my_terms.start => None,
                _ => Some(&rest[number - my_terms.start - 1][kept.clone()]),
            };
            reduction.combine(order, &term, result, &mut scratch.stack);
        }
        Ok(())
    }
}
