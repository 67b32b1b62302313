use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use dist_core::{Buffer, DType, Number};

use super::Group;
use crate::backend::{Collective, Memory, Operation, ReadOnlyMemory};
use crate::collective::signature::Kind;
use crate::{Error, Result};

/// A buffer from [`Group::alloc`], which the ranks of one host can reduce with no copy. It
/// dereferences to a mutable slice that is aligned to 64 bytes.
pub struct GroupBuffer<T> {
    memory: Memory,
    shared: bool,
    element: PhantomData<T>,
}

/// Read-only values from [`Group::share`], of which the ranks of a host hold one copy between them.
/// It dereferences to a slice that is aligned to 64 bytes.
pub struct SharedSlice<T> {
    memory: ReadOnlyMemory,
    element: PhantomData<T>,
}

impl Group {
    /// Collective: allocates a buffer of `len` zeros. Every rank passes the same `len`. If the
    /// ranks are on one host and there is room, the buffer is in shared memory, where this group
    /// reduces it with no copy, whole or in parts. Otherwise it is private to the rank, as it
    /// always is between processes on macOS.
    pub fn alloc<T: Number>(&self, len: usize) -> Result<GroupBuffer<T>> {
        let (memory, shared) = self.allocate(T::DTYPE, len)?;
        Ok(GroupBuffer { memory, shared, element: PhantomData })
    }

    /// Collective: makes one read-only copy of `values`, in memory that the ranks hold together. A
    /// rank that then drops its own copy saves that much. Every rank passes the same length.
    ///
    /// It is `None` on a rank whose values are not rank 0's, and on all if the ranks are not on
    /// one host or there is no room.
    pub fn share<T: Number>(&self, values: &[T]) -> Result<Option<SharedSlice<T>>> {
        let bytes = bytemuck::cast_slice(values);
        self.agree_on_size(T::DTYPE, bytes.len())?;
        let memory = self.in_turn(|backend| backend.share(bytes))?;
        let memory = memory.filter(|memory| memory[..] == *bytes);
        Ok(memory.map(|memory| SharedSlice { memory, element: PhantomData }))
    }

    fn agree_on_size(&self, dtype: DType, bytes: usize) -> Result<()> {
        let mut call = Collective::new(dtype, Operation::Barrier).part_of(Kind::Alloc);
        call.signature = call.signature.with_bytes(bytes);
        self.run(call)
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<(Memory, bool)> {
        let bytes = len.saturating_mul(dtype.size());
        self.agree_on_size(dtype, bytes)?;
        if let Some(memory) = self.in_turn(|backend| backend.alloc(bytes))? {
            return Ok((memory, true));
        }
        match Buffer::<u8>::zeros(bytes) {
            Ok(private) => Ok((Box::new(private), false)),
            Err(error) => Err(self.failed(Error::system("alloc", error))),
        }
    }
}

impl<T> GroupBuffer<T> {
    /// Returns whether the buffer is in shared memory, where reductions need no copy of it.
    pub fn is_shared(&self) -> bool {
        self.shared
    }
}

impl<T: Number> Deref for GroupBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory)
    }
}

impl<T: Number> DerefMut for GroupBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}

impl<T: Number> AsRef<[T]> for GroupBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Number> AsMut<[T]> for GroupBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Number> fmt::Debug for GroupBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.shared { "shared" } else { "private" };
        write!(f, "GroupBuffer<{}>[{}, {place}]", T::DTYPE, self.len())
    }
}

impl<T: Number> Deref for SharedSlice<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory)
    }
}

impl<T: Number> fmt::Debug for SharedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedSlice<{}>[{}]", T::DTYPE, self.len())
    }
}
