//! One copy of some bytes that all the ranks of a host read, and that nobody changes.

use std::ops::Deref;
use std::sync::Arc;

use super::allocation::hand_round;
use crate::Result;
use crate::backend::ReadOnlyMemory;
use crate::os::Region;
use crate::transport::Site;

struct ReadOnly {
    region: Arc<Region>,
    /// The region may be longer.
    len: usize,
}

impl Deref for ReadOnly {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped while the region lives. Rank 0 wrote them before it handed
        // the region to anyone, and no rank writes to them afterwards.
        unsafe { std::slice::from_raw_parts(self.region.address(0..self.len), self.len) }
    }
}

/// Collective: rank 0's `bytes`, or `None` if the host has no room for them.
pub(in crate::transport) fn share(site: &Site, bytes: &[u8]) -> Result<Option<ReadOnlyMemory>> {
    let len = bytes.len();
    let allowed = len <= site.job.options.shared_memory_limit;
    let shared = hand_round(site, len, |shared| {
        allowed.then(|| shared.reserve(0..len).ok())??;
        // SAFETY: the region is new, has this length, and is known to this thread alone.
        unsafe { shared.region.address(0..len).copy_from_nonoverlapping(bytes.as_ptr(), len) };
        Some(shared)
    })?;
    Ok(shared.map(|shared| Box::new(ReadOnly { region: shared.region, len }) as ReadOnlyMemory))
}
