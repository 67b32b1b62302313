//! Large allocations, for which clearing memory and faulting it in cost more than filling it.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dist_core::{DType, Element};

use crate::{Error, Result};

/// An empty vector with room for `len`, in huge pages where the system allows.
pub(crate) fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), len as u128 * size_of::<T>() as u128);
    values.try_reserve_exact(len).map_err(|_| dist_core::Error::OutOfMemory { bytes })?;
    prefer_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

/// Memory to be filled, which several threads can each take a part of.
pub(crate) enum Output<'a> {
    Used(&'a mut [u8]),
    Fresh(FreshBytes<'a>),
}

pub(crate) struct FreshBytes<'a> {
    bytes: &'a mut [MaybeUninit<u8>],
    /// How much of the whole allocation has been cleared.
    cleared: &'a AtomicUsize,
}

impl<'a> Output<'a> {
    /// Parts of `step` bytes, but for the last.
    pub(crate) fn split(self, step: usize) -> Vec<Self> {
        match self {
            Self::Used(bytes) => bytes.chunks_mut(step).map(Self::Used).collect(),
            Self::Fresh(FreshBytes { bytes, cleared }) => bytes
                .chunks_mut(step)
                .map(|bytes| Self::Fresh(FreshBytes { bytes, cleared }))
                .collect(),
        }
    }

    /// Fresh memory is cleared only now, by the thread that is about to have it in its cache.
    pub(crate) fn into_bytes(self) -> &'a mut [u8] {
        match self {
            Self::Used(bytes) => bytes,
            Self::Fresh(FreshBytes { bytes, cleared }) => {
                bytes.fill(MaybeUninit::new(0));
                cleared.fetch_add(bytes.len(), Relaxed);
                // SAFETY: every byte has just been written.
                unsafe { bytes.assume_init_mut() }
            }
        }
    }
}

/// A vector of `len` elements, all of whose native-endian bytes `fill` must write.
pub(crate) fn filled<T: Element>(
    len: usize,
    fill: impl FnOnce(Output<'_>) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut values, cleared) = (reserved::<T>(len)?, AtomicUsize::new(0));
    let size = len * size_of::<T>();
    // SAFETY: the vector has room for `size` bytes, and nothing else uses it while this lives.
    let bytes = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size) };
    fill(Output::Fresh(FreshBytes { bytes, cleared: &cleared }))?;
    assert_eq!(cleared.into_inner(), size, "a part of the output was never filled");
    // SAFETY: parts are disjoint and are cleared at most once, so by the count all were.
    if T::DTYPE == DType::Bool && unsafe { bytes.assume_init_ref() }.iter().any(|&byte| byte > 1) {
        return Err(Error::invalid("reading bool values", "a byte is neither 0 nor 1"));
    }
    // SAFETY: as above all bytes are written, and any bytes are a value of any `Element` but `bool`.
    unsafe { values.set_len(len) };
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
