use std::alloc::{Layout, alloc_zeroed};

use dist_core::Element;

use crate::Result;

/// Zeros that are about to be overwritten. They cost nothing until touched, and then come as huge
/// pages where the system allows: faults on small pages would take longer than the copy.
pub(crate) fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    let refused = || dist_core::Error::OutOfMemory { bytes: len as u128 * size_of::<T>() as u128 };
    let layout = Layout::array::<T>(len).map_err(|_| refused())?;
    // SAFETY: no element type has size 0, so neither has the layout.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return Err(refused().into());
    }
    // SAFETY: the global allocator gave room for exactly `len` elements, and zero bytes are a value
    // of every `Element`, a sealed trait of numbers and `bool`.
    let mut values = unsafe { Vec::from_raw_parts(start.cast::<T>(), len, len) };
    prefer_huge_pages(&mut values);
    Ok(values)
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
