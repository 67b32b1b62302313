//! Reductions of group buffers, with no copy. 2⌈log₂ W⌉ steps: the ranks say where their buffers
//! are, and then that they are done.

use super::Task;
use super::buffers::{Allocation, Buffers};
use super::share::{Share, cut};
use crate::Result;
use crate::algorithms::{Runner, even_share};
use crate::transport::ring::LINE;

/// Done between two looks at the gates.
const STRETCH_BYTES: usize = 512 << 10;

/// Does nothing, and says so, unless every buffer of every rank is in shared memory.
pub(super) fn reduce(
    task: &mut Task<'_>,
    runner: &mut Runner<'_>,
    buffers: &Buffers,
    stack: &mut Vec<u128>,
) -> Result<bool> {
    let (topology, len) = (&task.site.topology, task.data.len());
    let (rank, first) = (topology.rank(), (&raw mut *task.data).cast_const());
    let terms = [first].into_iter().chain(task.rest.iter().map(|&term| &raw const *term));
    let mine: Vec<_> = terms.map(|term| buffers.locate(rank, term)).collect();

    let result = exchange_places(task, runner, &mine, buffers).and_then(|layout| {
        let Some((share, used)) = layout else { return Ok(false) };
        let even = || even_share(len, topology.size(), LINE, rank);
        let bytes = task.shares.map_or_else(even, |shares| shares.bytes(rank));
        task.count(&bytes, len);
        for stretch in cut(bytes, STRETCH_BYTES) {
            let closer = used.iter().filter_map(|allocation| allocation.enter().err()).max();
            if closer.is_none() {
                // SAFETY: every rank has lent its buffers to this call, and takes them back only
                // after the barrier or after closing their gates. The stretch is this rank's alone.
                unsafe { share.reduce(stretch, stack) };
            }
            used.iter().for_each(|allocation| allocation.leave());
            if let Some(closer) = closer {
                return Err(task.site.job.health.lose(topology.job_rank(closer), "it has failed"));
            }
        }
        runner.barrier().map(|()| true)
    });
    if result.is_err() {
        mine.iter().flatten().for_each(|(allocation, _)| allocation.close(rank));
    }
    result
}

/// Where every rank's buffers are, and the allocations that hold them.
fn exchange_places<'a>(
    task: &Task<'a>,
    runner: &mut Runner<'_>,
    mine: &[Option<(&Allocation, usize)>],
    buffers: &'a Buffers,
) -> Result<Option<(Share<'a>, Vec<&'a Allocation>)>> {
    let (me, size, width) =
        (task.site.topology.rank(), task.site.topology.size(), task.most_terms());
    // No allocation has the id 0.
    let mut table = vec![[0u64; 2]; width * size];
    for (entry, place) in table.iter_mut().zip(mine) {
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
        Some(allocation.address(rank, offset as usize..offset as usize + task.data.len()))
    });
    Ok(share.map(|share| (share, used)))
}
