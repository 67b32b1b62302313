use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Error, Number, Result};

const ALIGNMENT: usize = 64;
/// A block serves requests that are smaller by less than this factor.
const SLACK: usize = 4;

/// Zeroed bytes, with slack to start on a cache line. Asking the allocator for the alignment
/// would make it write the zeros itself, and so touch pages that may never be used.
#[derive(Default)]
struct Block(Box<[u8]>);

impl Block {
    fn new(capacity: usize) -> Result<Self> {
        bytemuck::try_zeroed_slice_box(capacity + ALIGNMENT)
            .map(Self)
            .map_err(|()| Error::OutOfMemory { bytes: capacity as u128 })
    }

    fn capacity(&self) -> usize {
        self.0.len() - ALIGNMENT
    }

    #[inline]
    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT
    }
}

/// Rounds up to one of eight sizes per power of two, so that near sizes share blocks.
fn size_class<T>(len: usize) -> Result<usize> {
    let bytes = len as u128 * size_of::<T>() as u128;
    if bytes > isize::MAX as u128 / 2 {
        return Err(Error::OutOfMemory { bytes });
    }
    let bytes = (bytes as usize).max(1);
    Ok(bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(ALIGNMENT)))
}

/// The counters of a [`BufferPool`], as [`BufferPool::stats`] returns them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferPoolStats {
    /// The number of requests that were served with a buffer that had come back to the pool.
    pub reuses: u64,
    /// The number of requests that needed new memory from the allocator.
    pub allocations: u64,
    /// The bytes that the pool keeps for reuse and that no buffer is using.
    pub idle_bytes: usize,
    /// The bytes of the buffers that are in use now, counted by capacity.
    pub lent_bytes: usize,
    /// The most bytes that were in use at one time, like `torch.cuda.max_memory_allocated`.
    pub peak_lent_bytes: usize,
}

struct Shelves {
    max_idle_bytes: usize,
    idle: BTreeMap<usize, Vec<Block>>,
    stats: BufferPoolStats,
}

impl Shelves {
    /// The smallest idle block with one of these capacities.
    fn take_idle(&mut self, capacities: Range<usize>) -> Option<Block> {
        // The buffer returned last is the likeliest to be in cache.
        let block = self.idle.range_mut(capacities).find_map(|(_, blocks)| blocks.pop())?;
        self.stats.idle_bytes -= block.capacity();
        Some(block)
    }
}

/// Lends 64-byte-aligned buffers and takes them back when they are dropped, so that a steady loop
/// allocates nothing. Clones share one pool, across threads.
///
/// A buffer may have up to four times the memory that was asked for, so that a loop whose sizes
/// vary, as with conversations of any length, does not leave a set of idle buffers for every size.
#[derive(Clone)]
pub struct BufferPool(Arc<Mutex<Shelves>>);

impl BufferPool {
    /// Creates a pool that keeps at most `max_idle_bytes` of returned buffers, and frees the rest.
    pub fn new(max_idle_bytes: usize) -> Self {
        let shelves = Shelves { max_idle_bytes, idle: BTreeMap::new(), stats: Default::default() };
        Self(Arc::new(Mutex::new(shelves)))
    }

    /// Returns a buffer of `len` elements that hold whatever their last user left, like
    /// `torch.empty`. It fails if the memory cannot be allocated.
    pub fn take<T: Number>(&self, len: usize) -> Result<Buffer<T>> {
        let capacity = size_class::<T>(len)?;
        let mut shelves = self.0.lock();
        let block = match shelves.take_idle(capacity..capacity.saturating_mul(SLACK)) {
            Some(block) => {
                shelves.stats.reuses += 1;
                block
            }
            None => {
                // The new block can serve in place of one that it outgrows.
                drop(shelves.take_idle(capacity / SLACK + 1..capacity));
                let block = Block::new(capacity)?;
                shelves.stats.allocations += 1;
                block
            }
        };
        let stats = &mut shelves.stats;
        stats.lent_bytes += block.capacity();
        stats.peak_lent_bytes = stats.peak_lent_bytes.max(stats.lent_bytes);
        Ok(Buffer { block, len, home: Arc::downgrade(&self.0), element: PhantomData })
    }

    /// Returns a buffer of `len` zeros from the pool. It fails if the memory cannot be allocated.
    pub fn zeros<T: Number>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.take(len)?;
        buffer.fill(T::default());
        Ok(buffer)
    }

    /// Frees the pool's idle buffers, like `torch.cuda.empty_cache`. Buffers that are in use still
    /// return to the pool when they are dropped.
    pub fn clear(&self) {
        let mut shelves = self.0.lock();
        shelves.idle.clear();
        shelves.stats.idle_bytes = 0;
    }

    /// Returns the pool's counts of requests and bytes so far.
    pub fn stats(&self) -> BufferPoolStats {
        self.0.lock().stats
    }
}

impl Default for BufferPool {
    /// Creates a pool that keeps up to 4 GiB of returned buffers.
    fn default() -> Self {
        Self::new(u32::MAX as usize)
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BufferPool").field(&self.stats()).finish()
    }
}

/// An owned, 64-byte-aligned slice that goes back to its [`BufferPool`], if any, when dropped.
pub struct Buffer<T> {
    block: Block,
    len: usize,
    home: Weak<Mutex<Shelves>>,
    element: PhantomData<T>,
}

impl<T: Number> Buffer<T> {
    /// Allocates a buffer of `len` zeros that belongs to no pool. It fails if the memory cannot be
    /// allocated.
    pub fn zeros(len: usize) -> Result<Self> {
        let block = Block::new(size_class::<T>(len)?)?;
        Ok(Self { block, len, home: Weak::new(), element: PhantomData })
    }
}

impl<T: Number> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.block.0[self.block.start()..][..self.len * size_of::<T>()])
    }
}

impl<T: Number> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let start = self.block.start();
        bytemuck::cast_slice_mut(&mut self.block.0[start..][..self.len * size_of::<T>()])
    }
}

impl<T: Number> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Number> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Number> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>[{}]", T::DTYPE, self.len)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let capacity = self.block.capacity();
        let mut shelves = home.lock();
        shelves.stats.lent_bytes -= capacity;
        if capacity <= shelves.max_idle_bytes - shelves.stats.idle_bytes {
            shelves.stats.idle_bytes += capacity;
            shelves.idle.entry(capacity).or_default().push(std::mem::take(&mut self.block));
        }
    }
}
