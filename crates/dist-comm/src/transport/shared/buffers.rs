//! Group buffers and staging in shared memory. One allocation is one region: a page of header, and then a
//! part for each rank.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use crate::Result;
use crate::algorithms::Runner;
use crate::backend::Memory;
use crate::job::{Lane, Shared};
use crate::linux::{self, Region};
use crate::transport::Site;

/// The gate's top bit. The others count the ranks that are working in the region.
const CLOSED: u32 = 1 << 31;
/// A rank that stays inside for longer is dead or stopped.
const EXIT_WAIT: Duration = Duration::from_millis(250);

pub(super) struct Allocation {
    /// The same on every rank.
    pub(super) id: u64,
    region: Arc<Region>,
    /// The length of a part, in whole pages.
    stride: usize,
    parts: usize,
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
        let (parts, page) = (site.topology.size(), linux::page_size());
        let stride = bytes.checked_next_multiple_of(page).unwrap_or(usize::MAX);
        let shared = hand_round(site, stride.saturating_mul(parts).saturating_add(page))?;
        // Each rank reserves its own part, which puts the pages near its processor.
        let allocation = shared.filter(|_| allowed).and_then(|shared| {
            let allocation = Self { id, region: shared.region.clone(), stride, parts };
            shared.reserve(0..page).ok()?;
            shared.reserve(allocation.part(site.topology.rank())).ok().map(|()| allocation)
        });
        let mut succeeded = vec![u8::from(allocation.is_some()); parts];
        runner.gather_backwards(&mut succeeded, |count| count)?;
        Ok(allocation.filter(|_| !succeeded.contains(&0)))
    }

    /// `bytes` of `rank`'s part.
    ///
    /// # Panics
    /// If they lie outside it.
    pub(super) fn address(&self, rank: usize, bytes: Range<usize>) -> *mut u8 {
        assert!(bytes.end <= self.stride);
        let start = self.part(rank).start;
        self.region.address(start + bytes.start..start + bytes.end)
    }

    fn part(&self, rank: usize) -> Range<usize> {
        let start = linux::page_size() + rank * self.stride;
        start..start + self.stride
    }

    /// Asks to touch other ranks' parts, until [`Allocation::leave`], which must follow either way.
    /// The error is a rank that has closed the gate.
    pub(super) fn enter(&self) -> Result<(), usize> {
        match self.gate().fetch_add(1, AcqRel) & CLOSED {
            0 => Ok(()),
            _ => Err(self.closer().load(Relaxed) as usize),
        }
    }

    pub(super) fn leave(&self) {
        self.gate().fetch_sub(1, Release);
    }

    /// Shuts the other ranks out for good, so that a failed call can give the buffer back.
    pub(super) fn close(&self, rank: usize) {
        let start = Instant::now();
        self.closer().store(rank as u32, Relaxed);
        self.gate().fetch_or(CLOSED, AcqRel);
        while self.gate().load(Acquire) != CLOSED && start.elapsed() < EXIT_WAIT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn gate(&self) -> &AtomicU32 {
        self.header(0)
    }

    /// How many ranks have dropped their parts.
    fn dropped(&self) -> &AtomicU32 {
        self.header(4)
    }

    fn closer(&self) -> &AtomicU32 {
        self.header(8)
    }

    fn header(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the word is in the mapping, aligned, and only ever used atomically.
        unsafe { AtomicU32::from_ptr(self.region.address(offset..offset + 4).cast()) }
    }
}

/// A group's allocations. Each stays mapped while any rank holds its part.
#[derive(Default)]
pub(super) struct Buffers {
    live: Vec<Arc<Allocation>>,
    count: u64,
}

impl Buffers {
    /// The same on every rank, unlike which buffers have been dropped.
    #[inline]
    pub(super) fn ever_shared(&self) -> bool {
        self.count > 0
    }

    pub(super) fn by_id(&self, id: u64) -> Option<&Allocation> {
        self.live.iter().map(|it| &**it).find(|allocation| allocation.id == id)
    }

    /// The allocation in whose part for `rank` this lies, and its offset there.
    pub(super) fn locate(&self, rank: usize, data: *const [u8]) -> Option<(&Allocation, usize)> {
        self.live.iter().find_map(|allocation| {
            // Exposed, because other ranks reach these bytes through pointers of their own.
            let offset =
                data.expose_provenance().checked_sub(allocation.address(rank, 0..0).addr())?;
            (offset + data.len() <= allocation.stride).then_some((&**allocation, offset))
        })
    }

    pub(super) fn allocate(
        &mut self,
        site: &Site,
        runner: &mut Runner<'_>,
        bytes: usize,
    ) -> Result<Option<Memory>> {
        self.live.retain(|it| (it.dropped().load(Relaxed) as usize) < it.parts);
        let (rank, total) = (site.topology.rank(), site.job.shared_bytes.clone());
        let allowed =
            total.load(Relaxed).saturating_add(bytes) <= site.job.options.shared_memory_limit;
        let Some(allocation) = Allocation::new(site, runner, self.count + 1, bytes, allowed)?
        else {
            return Ok(None);
        };
        let (start, allocation) = (allocation.address(rank, 0..bytes), Arc::new(allocation));
        self.count += 1;
        self.live.push(allocation.clone());
        total.fetch_add(bytes, Relaxed);
        Ok(Some(Box::new(Part { start, len: bytes, rank, allocation, total })))
    }
}

/// Rank 0 makes the region, if it can, and sends it to the others.
fn hand_round(site: &Site, len: usize) -> Result<Option<Shared>> {
    let (topology, lane) = (&site.topology, || Lane::Buffer(site.path.clone()));
    if topology.rank() > 0 {
        return Ok(site.job.accept(topology.job_rank(0), lane(), &"alloc")?.shared);
    }
    let shared = site.job.share(topology.job_rank(1), len);
    for peer in 1..topology.size() {
        site.job.dial(topology.job_rank(peer), lane(), shared.as_ref())?;
    }
    Ok(shared)
}

/// This rank's part. Other ranks touch it only during a collective that borrows it.
struct Part {
    start: *mut u8,
    len: usize,
    rank: usize,
    allocation: Arc<Allocation>,
    total: Arc<AtomicUsize>,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Part {}
// SAFETY: as above.
unsafe impl Sync for Part {}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped while `allocation` lives, and no other part overlaps them.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the part any more, so no collective is using it.
        unsafe { self.allocation.region.release(self.allocation.part(self.rank)) };
        self.allocation.dropped().fetch_add(1, Relaxed);
        self.total.fetch_sub(self.len, Relaxed);
    }
}
