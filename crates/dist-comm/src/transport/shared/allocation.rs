//! One region of shared memory: a page of header, and then a *part* for each rank.
//!
//! A rank touches another's part only while it is *inside* the header's *gate*. A rank whose call
//! has failed closes the gate, and waits for those inside to leave. A process may be stopped there
//! for any time, so the rank can also *detach* its part: it gets private pages at the same address,
//! and leaves the shared ones, as they were, to whoever is late.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::detach::{self, PrivateView, copy_pages};
use crate::Result;
use crate::algorithms::Runner;
use crate::job::{Lane, Shared};
use crate::os::{self, Region};
use crate::transport::Site;

/// The gate's top bit. The others count the ranks that are inside.
const CLOSED: u32 = 1 << 31;
/// How long a process waits for others to leave, which spares it a copy of its buffer.
const EXIT_WAIT: Duration = Duration::from_millis(250);

/// One rank's handle on the region.
pub(super) struct Allocation {
    /// The same on every rank.
    pub(super) id: u64,
    region: Arc<Region>,
    /// The length of a part, in whole pages.
    stride: usize,
    parts: usize,
    rank: usize,
    sharing: Mutex<Sharing>,
}

/// Who else sees this rank's part.
enum Sharing {
    /// Threads, at the same address.
    Threads,
    /// Ranks that have each mapped the region. The view is ready to replace the part.
    Processes(PrivateView),
    /// Such ranks, on a system that cannot detach. Only staging, which is never taken back, is so.
    ForGood,
    Detached,
}

impl Allocation {
    /// Collective: a part of `bytes` for every rank, or `None` for all if any is not `allowed` one
    /// or has no room.
    pub(super) fn new(
        site: &Site,
        runner: &mut Runner<'_>,
        id: u64,
        bytes: usize,
        allowed: bool,
    ) -> Result<Option<Self>> {
        let parts = site.topology.size();
        let page = os::page_size();
        let stride = bytes.checked_next_multiple_of(page).unwrap_or(usize::MAX);
        let shared = hand_round(site, stride.saturating_mul(parts).saturating_add(page), Some)?;
        let allocation = shared
            .filter(|_| allowed)
            .and_then(|shared| Self::over(&shared, id, stride, parts, site.topology.rank()).ok());
        let mut succeeded = vec![u8::from(allocation.is_some()); parts];
        runner.gather_backwards(&mut succeeded, |count| count)?;
        Ok(allocation.filter(|_| !succeeded.contains(&0)))
    }

    fn over(
        shared: &Shared,
        id: u64,
        stride: usize,
        parts: usize,
        rank: usize,
    ) -> io::Result<Self> {
        // Each rank reserves its own part, which puts the pages near its processor.
        shared.reserve(0..os::page_size())?;
        shared.reserve(part(stride, rank))?;
        let sharing = Mutex::new(match shared.file() {
            Some(_) if !detach::is_possible() => Sharing::ForGood,
            Some(file) => Sharing::Processes(PrivateView::new(file, part(stride, rank))?),
            None => Sharing::Threads,
        });
        Ok(Self { id, region: shared.region.clone(), stride, parts, rank, sharing })
    }

    /// `bytes` of `rank`'s part.
    ///
    /// # Panics
    /// If they lie outside it.
    pub(super) fn address(&self, rank: usize, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.end <= self.stride);
        let start = part(self.stride, rank).start;
        self.region.address(start + bytes.start..start + bytes.end)
    }

    /// Where `data` starts in this rank's part, if it lies there.
    pub(super) fn offset_of(&self, data: *const [u8]) -> Option<usize> {
        let offset = data.addr().checked_sub(self.address(self.rank, 0..0).addr())?;
        (offset + data.len() <= self.stride).then_some(offset)
    }

    /// Shuts the other ranks out for good. Once this has returned, nothing that they do shows in
    /// this rank's part, and nothing that this rank does shows to them.
    ///
    /// # Safety
    /// If `output` lies in the part, it must be the caller's to write. The other ranks must have
    /// been given no other bytes of the part to write.
    pub(super) unsafe fn take_back(&self, output: *mut [u8]) {
        let start = Instant::now();
        self.closer().store(self.rank as u32, Relaxed);
        self.gate().fetch_or(CLOSED, AcqRel);
        let sharing = &mut *self.sharing.lock();
        while self.gate().load(Acquire) != CLOSED {
            match sharing {
                Sharing::Detached => return,
                // SAFETY: the caller vouches for `output`.
                Sharing::Processes(_) if start.elapsed() > EXIT_WAIT => unsafe {
                    self.detach(sharing, output);
                },
                // Threads need no deadline: one cannot be stopped alone, and inside it only adds.
                _ => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// # Safety
    /// As for [`Allocation::take_back`].
    unsafe fn detach(&self, sharing: &mut Sharing, output: *mut [u8]) {
        if let Sharing::Processes(view) = std::mem::replace(sharing, Sharing::Detached) {
            // SAFETY: the view is of this part, and no other rank uses this mapping of the region.
            unsafe { view.replace(self.address(self.rank, 0..self.stride)) };
        }
        if self.offset_of(output).is_some() {
            // SAFETY: the caller vouches for the bytes.
            unsafe { copy_pages(output) };
        }
    }

    /// Gives this rank's part back to the system.
    ///
    /// # Safety
    /// Nothing may refer to it, and no call may be using it.
    pub(super) unsafe fn release(&self) {
        // A late rank may still be reading the pages that were left to it.
        if !matches!(*self.sharing.lock(), Sharing::Detached) {
            // SAFETY: the caller vouches that the part is unused.
            unsafe { self.region.release(part(self.stride, self.rank)) };
        }
        self.released().fetch_add(1, Relaxed);
    }

    pub(super) fn is_released_by_all(&self) -> bool {
        self.released().load(Relaxed) as usize >= self.parts
    }

    fn gate(&self) -> &AtomicU32 {
        self.header(0)
    }

    /// How many ranks have released their parts.
    fn released(&self) -> &AtomicU32 {
        self.header(4)
    }

    /// A rank that has closed the gate.
    fn closer(&self) -> &AtomicU32 {
        self.header(8)
    }

    fn header(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the word is in the mapping, aligned, and only ever used atomically.
        unsafe { AtomicU32::from_ptr(self.region.address(offset..offset + 4).cast()) }
    }
}

/// A rank's stay inside the gates of some allocations, which ends when this is dropped.
pub(super) struct Inside<'a>(&'a [&'a Allocation]);

impl<'a> Inside<'a> {
    /// The error is a rank that has closed one of the gates.
    pub(super) fn enter(allocations: &'a [&'a Allocation]) -> Result<Self, usize> {
        let mut closer = None;
        for allocation in allocations {
            if allocation.gate().fetch_add(1, AcqRel) & CLOSED != 0 {
                closer = Some(allocation.closer().load(Relaxed) as usize);
            }
        }
        // Made even if a gate is closed, so that the counts go down again.
        let inside = Self(allocations);
        closer.map_or(Ok(inside), Err)
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        for allocation in self.0 {
            allocation.gate().fetch_sub(1, Release);
        }
    }
}

/// Where `rank`'s part lies in the region.
fn part(stride: usize, rank: usize) -> Range<usize> {
    let start = os::page_size() + rank * stride;
    start..start + stride
}

/// Rank 0 makes the region, if it can, and sends the others what `prepare` makes of it.
pub(super) fn hand_round(
    site: &Site,
    len: usize,
    prepare: impl FnOnce(Shared) -> Option<Shared>,
) -> Result<Option<Shared>> {
    let topology = &site.topology;
    let lane = || Lane::Buffer(site.path.clone());
    if topology.rank() > 0 {
        return Ok(site.job.accept(topology.job_rank(0), lane(), &"alloc")?.shared);
    }
    let shared = site.job.share(topology.job_rank(1), len).and_then(prepare);
    for peer in 1..topology.size() {
        site.job.dial(topology.job_rank(peer), lane(), shared.as_ref())?;
    }
    Ok(shared)
}

#[cfg(test)]
mod tests {
    use std::{ptr, thread};
    #[cfg(target_os = "linux")]
    use std::{slice, sync::atomic::AtomicBool};

    use super::*;

    /// Ranks 0 and 1, whose parts have three pages each.
    fn two_ranks(between_processes: bool) -> [Allocation; 2] {
        let stride = 3 * os::page_size();
        let shared = Shared::new(part(stride, 1).end, between_processes).unwrap();
        [0, 1].map(|rank| {
            let mut allocation = Allocation::over(&shared, 1, stride, 2, rank).unwrap();
            if let Some(file) = shared.file() {
                allocation.region = Arc::new(Region::map(file).unwrap());
            }
            allocation
        })
    }

    #[test]
    fn a_thread_is_waited_for_however_long_it_stays_inside() {
        let [own, other] = two_ranks(false);
        let used = [&other];
        let inside = Inside::enter(&used).unwrap();
        thread::scope(|scope| {
            // SAFETY: the output is empty.
            let closer = scope.spawn(|| unsafe { own.take_back(ptr::from_mut(&mut [][..])) });
            thread::sleep(3 * EXIT_WAIT);
            assert!(!closer.is_finished());
            drop(inside);
        });
        assert_eq!(Inside::enter(&used).err(), Some(0));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_detached_part_keeps_its_values_and_no_write_crosses_either_way() {
        let [own, late] = two_ranks(true);
        let page = os::page_size();
        let stride = own.stride;
        // Rank 0 lends an output that starts and ends within a page, and a term in the last page.
        let output = 64..page + 64;
        let term = 2 * page..stride;
        // SAFETY: each slice is gone before the next is made, and none has the counter's bytes.
        let bytes = |allocation: &Allocation, range: &Range<usize>| unsafe {
            slice::from_raw_parts_mut(allocation.address(0, range.clone()), range.len())
        };
        // SAFETY: the word is in the mapping, aligned, and only used atomically.
        let counter = unsafe { AtomicU32::from_ptr(own.address(0, 0..4).cast()) };
        bytes(&own, &output).fill(1);
        bytes(&own, &term).fill(2);
        let used = [&late];
        let _inside = Inside::enter(&used).unwrap();

        // Another thread has the bytes beside the output, and counts in them all the while.
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for count in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    assert_eq!(counter.fetch_add(1, Relaxed), count);
                }
            });
            // SAFETY: the output is this thread's, and rank 1 writes to nothing else.
            unsafe { own.take_back(bytes(&own, &output)) };
            is_done.store(true, Relaxed);
        });

        bytes(&late, &output).fill(3);
        assert!(bytes(&own, &output).iter().all(|&value| value == 1));
        assert!(bytes(&own, &term).iter().all(|&value| value == 2));
        bytes(&own, &term).fill(4);
        // SAFETY: nothing refers to the part any more.
        unsafe { own.release() };
        assert!(bytes(&late, &term).iter().all(|&value| value == 2));
    }
}
