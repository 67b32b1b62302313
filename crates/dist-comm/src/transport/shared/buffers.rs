//! Group buffers in shared memory. Each is one rank's part of an [`Allocation`].

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::Allocation;
use super::detach;
use crate::Result;
use crate::algorithms::Runner;
use crate::backend::Memory;
use crate::transport::Site;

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

    /// The allocation in whose part for this rank `data` lies, and its offset there.
    pub(super) fn locate(&self, data: *const [u8]) -> Option<(&Allocation, usize)> {
        self.live.iter().find_map(|allocation| Some((&**allocation, allocation.offset_of(data)?)))
    }

    pub(super) fn allocate(
        &mut self,
        site: &Site,
        runner: &mut Runner<'_>,
        bytes: usize,
    ) -> Result<Option<Memory>> {
        self.live.retain(|allocation| !allocation.is_released_by_all());
        let total = site.job.shared_bytes.clone();
        // A buffer that could not be taken back from a stopped or dead process would hang its owner.
        let can_take_back = site.job.is_of_threads() || detach::is_possible();
        let allowed = can_take_back
            && total.load(Relaxed).saturating_add(bytes) <= site.job.options.shared_memory_limit;
        let Some(allocation) = Allocation::new(site, runner, self.count + 1, bytes, allowed)?
        else {
            return Ok(None);
        };
        let start = allocation.address(site.topology.rank(), 0..bytes);
        let allocation = Arc::new(allocation);
        self.count += 1;
        self.live.push(allocation.clone());
        total.fetch_add(bytes, Relaxed);
        Ok(Some(Box::new(Part { start, len: bytes, allocation, total })))
    }
}

/// This rank's part. Other ranks touch only the bytes that a collective has borrowed, and only
/// until it returns, with or without an error.
struct Part {
    start: *mut u8,
    len: usize,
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
        // Another rank writes to them only while a collective has them borrowed exclusively.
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
        unsafe { self.allocation.release() };
        self.total.fetch_sub(self.len, Relaxed);
    }
}
