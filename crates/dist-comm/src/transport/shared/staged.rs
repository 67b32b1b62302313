//! Reductions of private buffers, through a fixed slot per rank. 2⌈log₂ W⌉ steps a round.
//!
//! In each round a rank puts the other ranks' shares of its terms in its slot. They replace them
//! with the result, which it takes out as it puts in the next. So every cache line of a slot goes
//! to another core and comes back once, with data both ways: half the trips that links would make.

use std::ops::Range;
use std::slice;

use super::Task;
use super::allocation::Allocation;
use super::share::{Share, cut};
use crate::Result;
use crate::algorithms::{Runner, even_share, take_and_refill};
use crate::transport::ring::LINE;

const MAX_SLOT_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) enum Staging {
    #[default]
    NotYetNeeded,
    Slots(Allocation),
    NoRoom,
}

impl Staging {
    /// Does nothing, and says so, if there is no shared memory to be had.
    pub(super) fn reduce(
        &mut self,
        task: &mut Task<'_>,
        runner: &mut Runner<'_>,
        stack: &mut Vec<u128>,
    ) -> Result<bool> {
        let (rank, size) = (task.site.topology.rank(), task.site.topology.size());
        let slot_bytes = runner.tuning.chunk_bytes.saturating_mul(size).clamp(LINE, MAX_SLOT_BYTES);
        if let Self::NotYetNeeded = self {
            // The call must be matched before anything else is waited for.
            runner.barrier()?;
            *self = Allocation::new(task.site, runner, 0, slot_bytes, true)?
                .map_or(Self::NoRoom, Self::Slots);
        }
        let round_bytes = slot_bytes / task.most_terms() / LINE * LINE;
        let (Self::Slots(slots), 1..) = (self, round_bytes) else { return Ok(false) };

        let in_slot = |rank, index: usize| {
            slots.address(rank, index * round_bytes..(index + 1) * round_bytes)
        };
        let Some(mut share) = Share::locate(task, |rank, index| Some(in_slot(rank, index))) else {
            return Ok(false);
        };
        let (my_terms, len) = (task.order.terms_of(rank), task.data.len());
        // SAFETY: the bytes are in this rank's slot, which the others touch only between the two
        // barriers of a round. It is not used there, nor again after an error.
        let slot = |index, bytes: &Range<usize>| unsafe {
            slice::from_raw_parts_mut(in_slot(rank, index).add(bytes.start), bytes.len())
        };
        let mut filled = my_terms.is_empty();
        for round in cut(0..len, round_bytes) {
            let own = even_share(round.len(), size, LINE, rank);
            let others = [0..own.start, own.end..round.len()];
            let (data, later) = task.data[round.start..].split_at_mut(round.len());
            for part in &others {
                if !filled {
                    slot(0, part).copy_from_slice(&data[part.clone()]);
                }
                for (term, index) in task.rest.iter().zip(1..) {
                    slot(index, part).copy_from_slice(&term[round.start..][part.clone()]);
                }
            }

            runner.barrier()?;
            share.results[rank] = data.as_mut_ptr();
            for (term, number) in task.rest.iter().zip(my_terms.start + 1..) {
                share.terms[number] = term[round.clone()].as_ptr();
            }
            // SAFETY: between the barriers this rank alone uses its share of every slot. Its own
            // terms are this round of buffers that the call has borrowed.
            unsafe { share.reduce(own.clone(), stack) };
            runner.barrier()?;

            // A shorter last round has other shares.
            let refill = !my_terms.is_empty() && later.len() >= round.len();
            for part in others {
                match refill {
                    true => take_and_refill(&mut data[part.clone()], slot(0, &part), &later[part]),
                    false => data[part.clone()].copy_from_slice(slot(0, &part)),
                }
            }
            filled = refill || my_terms.is_empty();
            task.count(&own, round.len());
        }
        Ok(true)
    }
}
