//! Reductions of group buffers with no copy: each rank reads its share of every term where it
//! lies, and writes the result into every rank's buffer.
//!
//! 2⌈log₂ W⌉ steps with no data: the ranks say where their buffers are, and then that they are
//! done. The bytes that cross between ranks are counted, and are a ring's.

use std::ops::Range;
use std::slice;

use super::Site;
use super::buffers::{Allocation, Buffers};
use super::ring::LINE;
use crate::algorithms::{Order, Reduction, Runner, Scratch, even_share};
use crate::backend::{Collective, Operation, Traffic};
use crate::{Algorithm, ReduceOp, Result};

/// A shorter buffer is copied in less time than the second round of steps takes.
const MIN_BYTES: usize = 2 << 10;
/// Done between two looks at the gates.
const STRETCH_BYTES: usize = 512 << 10;
/// Reduced and then copied to the other ranks, while it is in the first-level cache.
const BLOCK_BYTES: usize = 16 << 10;

/// Where one of a rank's buffers lies.
#[derive(Clone, Copy)]
struct Place<'a> {
    allocation: &'a Allocation,
    rank: usize,
    offset: usize,
}

impl Place<'_> {
    fn address(self, bytes: &Range<usize>) -> *mut u8 {
        self.allocation.address(self.rank, self.offset + bytes.start..self.offset + bytes.end)
    }
}

/// Runs `call` if it is a reduction whose buffers are all in shared memory, and says whether it did.
pub(super) fn reduce(
    site: &Site,
    runner: &mut Runner<'_>,
    call: &mut Collective<'_>,
    buffers: &Buffers,
    scratch: &mut Scratch,
    traffic: &mut Traffic,
) -> Result<bool> {
    let (rank, size) = (runner.topology.rank(), runner.topology.size());
    let (data, rest, order, op, shares) = match &mut call.operation {
        Operation::AllReduce { data, op } if runner.tuning.algorithm == Algorithm::Auto => {
            (&raw mut **data, &[][..], Order::Ranks(size), *op, None)
        }
        Operation::OrderedSum { plan, data, rest, shares } => {
            (&raw mut **data, *rest, Order::Plan(plan), ReduceOp::Sum, *shares)
        }
        _ => return Ok(false),
    };
    if data.len() < MIN_BYTES {
        return Ok(false);
    }
    let terms = [data.cast_const()].into_iter().chain(rest.iter().map(|&term| &raw const *term));
    let mine: Vec<_> = terms.map(|term| buffers.locate(rank, term)).collect();

    let result = exchange_places(runner, &mine, order, buffers).and_then(|layout| {
        let Some((results, terms)) = layout else { return Ok(false) };
        let share = shares.map_or(even_share(data.len(), size, LINE, rank), |it| it.bytes(rank));
        let (my_terms, spread) = (order.terms_of(rank).len(), usize::from(shares.is_none()));
        let (own, others) = (share.len(), data.len() - share.len());
        traffic.bytes_sent = (my_terms * others + spread * (size - 1) * own) as u64;
        traffic.bytes_received = ((terms.len() - my_terms) * own + spread * others) as u64;

        let reduction = Reduction::new(call.dtype, op)?;
        let work = Work { rank, results, terms, order, reduction, spreads: shares.is_none() };
        let shut_out =
            |closer| site.job.health.lose(site.topology.job_rank(closer), "it has failed");
        work.run(share, &mut scratch.stack).map_err(shut_out)?;
        runner.barrier().map(|()| true)
    });
    if result.is_err() {
        mine.iter().flatten().for_each(|(allocation, _)| allocation.close(rank));
    }
    result
}

/// Where each rank's result goes, and where each term is; or `None` if any is not shared.
fn exchange_places<'a>(
    runner: &mut Runner<'_>,
    mine: &[Option<(&Allocation, usize)>],
    order: Order<'_>,
    buffers: &'a Buffers,
) -> Result<Option<(Vec<Place<'a>>, Vec<Place<'a>>)>> {
    let (me, size) = (runner.topology.rank(), runner.topology.size());
    let width = (0..size).map(|rank| order.terms_of(rank).len()).fold(1, usize::max);
    // No allocation has the id 0.
    let mut table = vec![[0u64; 2]; width * size];
    for (entry, place) in table.iter_mut().zip(mine) {
        *entry = place.map_or([0; 2], |(allocation, offset)| [allocation.id, offset as u64]);
    }
    let row_bytes = width * size_of::<[u64; 2]>();
    runner.gather_backwards(bytemuck::cast_slice_mut(&mut table), |rows| rows * row_bytes)?;

    let place = |rank: usize, index: usize| {
        let [id, offset] = table[(me + size - rank) % size * width + index];
        Some(Place { allocation: buffers.by_id(id)?, rank, offset: offset as usize })
    };
    let layout = || {
        let results: Vec<_> = (0..size).map(|rank| place(rank, 0)).collect::<Option<_>>()?;
        let mut terms = vec![results[0]; order.terms()];
        for rank in 0..size {
            for (index, number) in order.terms_of(rank).enumerate() {
                terms[number] = place(rank, index)?;
            }
        }
        Some((results, terms))
    };
    Ok(layout())
}

struct Work<'a> {
    rank: usize,
    results: Vec<Place<'a>>,
    terms: Vec<Place<'a>>,
    order: Order<'a>,
    reduction: Reduction,
    /// Whether the other ranks get this one's share too.
    spreads: bool,
}

impl Work<'_> {
    /// The error is a rank that has taken its buffer back.
    fn run(&self, share: Range<usize>, stack: &mut Vec<u128>) -> Result<(), usize> {
        let mut used: Vec<_> =
            self.results.iter().chain(&self.terms).map(|it| it.allocation).collect();
        used.sort_by_key(|allocation| allocation.id);
        used.dedup_by_key(|allocation| allocation.id);
        for stretch in cut(share, STRETCH_BYTES) {
            let mut entered = Ok(());
            for allocation in &used {
                entered = entered.and(allocation.enter());
            }
            if entered.is_ok() {
                // SAFETY: every rank has lent its buffers to this call, and takes them back only
                // after the barrier or after closing their gates. The stretch is in this rank's share.
                unsafe { self.reduce(stretch, stack) };
            }
            used.iter().for_each(|allocation| allocation.leave());
            entered?;
        }
        Ok(())
    }

    /// # Safety
    /// No other thread or process may be using `bytes` of any of the places.
    unsafe fn reduce(&self, bytes: Range<usize>, stack: &mut Vec<u128>) {
        let my_terms = self.order.terms_of(self.rank);
        // SAFETY: a place is in a mapping, and the caller vouches that the bytes are ours alone.
        let shared = |place: Place<'_>, bytes: &Range<usize>| unsafe {
            slice::from_raw_parts(place.address(bytes), bytes.len())
        };
        // SAFETY: as above. A result is this rank's first term, which is then not read through
        // `shared`, or another rank's, which is not written while it is being read.
        let result = |rank: usize, bytes: &Range<usize>| unsafe {
            slice::from_raw_parts_mut(self.results[rank].address(bytes), bytes.len())
        };
        if let Some(fold_both) = self.reduction.fold_both
            && (self.results.len(), self.terms.len(), my_terms.len(), self.spreads)
                == (2, 2, 1, true)
        {
            return fold_both(result(0, &bytes), result(1, &bytes));
        }
        for block in cut(bytes, BLOCK_BYTES) {
            let out = result(self.rank, &block);
            let is_out = |number| !my_terms.is_empty() && number == my_terms.start;
            let term = |number| (!is_out(number)).then(|| shared(self.terms[number], &block));
            self.reduction.combine(self.order, &term, out, stack);
            for rank in (0..self.results.len()).filter(|&rank| self.spreads && rank != self.rank) {
                result(rank, &block).copy_from_slice(out);
            }
        }
    }
}

fn cut(bytes: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(len).map(move |start| start..bytes.end.min(start + len))
}
