//! Reductions of group buffers, with no copy. 2⌈log₂ W⌉ steps: the ranks say where their buffers
//! are, and then that they are done.
//!
//! In between, other ranks write to this rank's buffer. So the caller's slices become raw pointers
//! first, and the only references made are to a stretch that no other rank touches.

use std::ptr;

use super::Task;
use super::allocation::{Allocation, Inside};
use super::buffers::Buffers;
use super::share::{Share, cut};
use crate::Result;
use crate::algorithms::{Runner, even_share};
use crate::transport::ring::LINE;

/// Done between two looks at the gates.
const STRETCH_BYTES: usize = 512 << 10;

/// This rank's buffers, while the other ranks may use them. Unless all have said that they are
/// done, dropping it takes the buffers back.
struct Loan<'a> {
    /// The first buffer, which alone is written to.
    output: *mut [u8],
    /// Each buffer's allocation and its offset there, if it is in shared memory.
    places: Vec<Option<(&'a Allocation, usize)>>,
    is_over: bool,
}

impl<'a> Loan<'a> {
    /// The slices must stay borrowed, and unused, until the loan is dropped.
    fn new(output: &mut [u8], rest: &[&[u8]], buffers: &'a Buffers) -> Self {
        let output = ptr::from_mut(output);
        let rest = rest.iter().map(|&term| ptr::from_ref(term));
        let lend = |term: *const [u8]| {
            // This passes the slice's rights on to the pointers that `exchange_places` makes.
            term.expose_provenance();
            buffers.locate(term)
        };
        let places = [output.cast_const()].into_iter().chain(rest).map(lend).collect();
        Self { output, places, is_over: false }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            for (allocation, _) in self.places.iter().flatten() {
                // SAFETY: the call still borrows `output` exclusively, and lent the rest to be read.
                unsafe { allocation.take_back(self.output) };
            }
        }
    }
}

/// Does nothing, and says so, unless every buffer of every rank is in shared memory.
pub(super) fn reduce(
    task: &mut Task<'_>,
    runner: &mut Runner<'_>,
    buffers: &Buffers,
    stack: &mut Vec<u128>,
) -> Result<bool> {
    let topology = &task.site.topology;
    let rank = topology.rank();
    let len = task.data.len();
    let mut loan = Loan::new(task.data, task.rest, buffers);
    let Some((share, used)) = exchange_places(task, runner, &loan, buffers)? else {
        loan.is_over = true;
        return Ok(false);
    };
    let even = || even_share(len, topology.size(), LINE, rank);
    let bytes = task.shares.map_or_else(even, |shares| shares.bytes(rank));
    task.count(&bytes, len);
    for stretch in cut(bytes, STRETCH_BYTES) {
        let _inside = Inside::enter(&used).map_err(|closer| {
            task.site.job.health.lose(topology.job_rank(closer), "it has failed")
        })?;
        // SAFETY: every rank has lent its buffers to this call, and the stretch is this rank's
        // alone. A rank that gives up waits until this one has left, or moves to other pages.
        unsafe { share.reduce(stretch, stack) };
    }
    runner.barrier()?;
    loan.is_over = true;
    Ok(true)
}

/// Where every rank's buffers are, and the allocations that hold them.
fn exchange_places<'a>(
    task: &Task<'a>,
    runner: &mut Runner<'_>,
    loan: &Loan<'_>,
    buffers: &'a Buffers,
) -> Result<Option<(Share<'a>, Vec<&'a Allocation>)>> {
    let me = task.site.topology.rank();
    let size = task.site.topology.size();
    let width = task.most_terms();
    // No allocation has the id 0.
    let mut table = vec![[0u64; 2]; width * size];
    for (entry, place) in table.iter_mut().zip(&loan.places) {
        *entry = place.map_or([0; 2], |(allocation, offset)| [allocation.id, offset as u64]);
    }
    let row_bytes = width * size_of::<[u64; 2]>();
    runner.gather_backwards(bytemuck::cast_slice_mut(&mut table), |rows| rows * row_bytes)?;

    let mut used: Vec<&Allocation> = Vec::new();
    let share = Share::locate(task, |rank, index| {
        let [id, offset] = table[(me + size - rank) % size * width + index];
        let allocation = buffers.by_id(id)?;
        if used.iter().all(|other| other.id != id) {
            used.push(allocation);
        }
        let start = allocation.address(rank, offset as usize..offset as usize + loan.output.len());
        // The mapping's own pointer may not be used for bytes that this process has borrowed.
        Some(ptr::with_exposed_provenance_mut(start.expose_provenance()))
    });
    Ok(share.map(|share| (share, used)))
}
