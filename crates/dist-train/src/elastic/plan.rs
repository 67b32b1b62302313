//! Who sends what to whom, so that each rank of a new group gets its part of one step's state.
//!
//! Every rank works out the same plan from the same listings. A rank gets only what its new trainer
//! holds, so a state that no one rank has room for can be moved.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::held::{Entry, Listing, Part};

/// A run of elements, and the rank that has it as its part of this number.
pub(super) struct Segment {
    pub(super) holder: usize,
    pub(super) part: usize,
    pub(super) run: Range<usize>,
}

/// A part of a tensor that a rank is to have, and where its runs come from.
pub(super) struct Need<'a> {
    pub(super) rank: usize,
    pub(super) name: &'a str,
    pub(super) entry: &'a Entry,
    pub(super) part: &'a Part,
    pub(super) segments: Vec<Segment>,
}

pub(super) struct Plan<'a> {
    /// The ranks that hold the step. The small values are the first one's.
    pub(super) holders: Vec<usize>,
    pub(super) needs: Vec<Need<'a>>,
}

/// The ranks that hold some of one tensor.
type Sources<'a> = Vec<(usize, &'a Entry)>;

impl<'a> Plan<'a> {
    /// `None` unless the `holders` have all that the ranks want.
    pub(super) fn new(listings: &'a [Listing], holders: Vec<usize>) -> Option<Self> {
        holders.first()?;
        let pool = pool(listings, &holders);
        // A tensor that a new state lacks, or has in another shape, is one that grows as it trains.
        let wanted = listings.iter().flat_map(|listing| &listing.wanted.0);
        let is_alike = |name: &str, entry: &Entry| {
            pool.get(name).is_none_or(|sources| sources[0].1.shape == entry.shape)
        };
        let placed = wanted.filter(|(name, entry)| entry.owner.is_none() && is_alike(name, entry));
        let placed = BTreeSet::from_iter(placed.map(|(name, _)| name.as_str()));

        let mut needs = Vec::new();
        for (rank, Listing { wanted, .. }) in listings.iter().enumerate() {
            let own = wanted.0.iter().map(|(name, entry)| (name.as_str(), entry));
            let own = own.filter(|(name, _)| placed.contains(name));
            let has_own_copy = |name: &str| wanted.0.get(name).is_some_and(|it| it.owner.is_some());
            let rest =
                pool.iter().filter(|(name, _)| !placed.contains(*name) && !has_own_copy(name));
            let rest =
                rest.flat_map(|(&name, sources)| distinct(sources).map(move |it| (name, it)));
            for (name, entry) in own.chain(rest) {
                let sources = pool.get(name)?;
                for part in &entry.parts {
                    let segments = cover(part, sources, rank, needs.len())?;
                    needs.push(Need { rank, name, entry: sources[0].1, part, segments });
                }
            }
        }
        Some(Self { holders, needs })
    }
}

/// What the `holders` can give to others. Of the copies that ranks have for themselves that is only
/// rank 0's, from which every rank loads a model's buffers.
fn pool<'a>(listings: &'a [Listing], holders: &[usize]) -> BTreeMap<&'a str, Sources<'a>> {
    let mut pool = BTreeMap::<&str, Sources<'_>>::new();
    for &holder in holders {
        let entries = listings[holder].held.0.iter();
        for (name, entry) in entries.filter(|(_, entry)| matches!(entry.owner, None | Some(0))) {
            let sources = pool.entry(name).or_default();
            let first_digest = sources.iter().find_map(|(_, earlier)| earlier.digest.as_ref());
            let digests = first_digest.zip(entry.digest.as_ref());
            let is_alike = sources.first().is_none_or(|(_, first)| {
                (first.dtype, &first.shape) == (entry.dtype, &entry.shape)
            });
            if is_alike && digests.is_none_or(|(first, own)| first == own) {
                sources.push((holder, entry));
            }
        }
    }
    pool
}

/// The entries of `sources` without those that repeat an earlier one's parts.
fn distinct<'a>(sources: &Sources<'a>) -> impl Iterator<Item = &'a Entry> {
    let is_new = |&index: &usize| {
        sources[..index].iter().all(|(_, earlier)| earlier.parts != sources[index].1.parts)
    };
    (0..sources.len()).filter(is_new).map(|index| sources[index].1)
}

/// Runs that make up `part` for `rank`: its own where it has them, and otherwise those of holders
/// that differ with `turn`, so that all replicas share the sending.
fn cover(part: &Part, sources: &Sources<'_>, rank: usize, turn: usize) -> Option<Vec<Segment>> {
    let mut segments = Vec::new();
    let mut next = part.run.start;
    while next < part.run.end {
        let offer = |&(holder, entry): &(usize, &Entry)| {
            let has_next = |held: &Part| held.frame == part.frame && held.run.contains(&next);
            let number = entry.parts.iter().position(has_next)?;
            let run = next..entry.parts[number].run.end.min(part.run.end);
            Some(Segment { holder, part: number, run })
        };
        let own = sources.iter().filter(|(holder, _)| *holder == rank);
        let (before, from_turn) = sources.split_at(turn % sources.len());
        let segment = own.chain(from_turn).chain(before).find_map(offer)?;
        next = segment.run.end;
        segments.push(segment);
    }
    Some(segments)
}
