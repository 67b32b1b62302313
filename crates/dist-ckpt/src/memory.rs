//! Large allocations, for which clearing memory and faulting it in cost more than filling it.

use std::alloc::{Layout, alloc_zeroed};

use dist_core::Element;

use crate::Result;

/// An empty vector with room for `len`, in huge pages where the system allows.
pub(crate) fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| out_of_memory::<T>(len))?;
    prefer_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

/// A vector of `len` elements, whose native-endian bytes `fill` writes.
pub(crate) fn filled<T: Element>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut values, mut outcome) = (zeros(len)?, Ok(()));
    prefer_huge_pages(&mut values);
    let validity = T::fill_bytes(&mut values, |bytes| {
        outcome = fill(bytes);
        Ok(())
    });
    outcome?;
    validity?;
    Ok(values)
}

/// The first `len` bytes of a buffer that only ever grows.
pub(crate) fn room(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    &mut buffer[..len]
}

/// The allocator knows that fresh pages are zero already, and leaves them untouched.
fn zeros<T: Element>(len: usize) -> Result<Vec<T>> {
    let layout = Layout::array::<T>(len).map_err(|_| out_of_memory::<T>(len))?;
    if layout.size() == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return Err(out_of_memory::<T>(len).into());
    }
    // SAFETY: the global allocator gave room for exactly `len`, and zeros are a value of every
    // `Element`, which is a sealed trait.
    Ok(unsafe { Vec::from_raw_parts(start.cast(), len, len) })
}

fn out_of_memory<T>(len: usize) -> dist_core::Error {
    dist_core::Error::OutOfMemory { bytes: len as u128 * size_of::<T>() as u128 }
}

#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(values: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = values.as_mut_ptr().cast::<u8>();
    let skip = start.addr().wrapping_neg() % HUGE_PAGE;
    let len = size_of_val(values).saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies inside `values`, and this advice never changes the contents.
        unsafe { libc::madvise(start.add(skip).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages<T>(_: &mut [T]) {}
