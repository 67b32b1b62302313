//! A caller's device buffer, for the length of one call.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use dist_core::Number;

use super::DeviceGroup;
use super::api::Transfer;
use super::gpu::cuda_error;
use crate::{Error, Result};

/// A buffer on loan to a stream. Dropping this makes the buffer's next use, and its freeing, wait
/// for that stream.
pub(super) struct Lent<'a> {
    pub(super) at: CUdeviceptr,
    pub(super) len: usize,
    pub(super) bytes: usize,
    _tracked: SyncOnDrop<'a>,
    _untracked: Option<Untracked<'a>>,
}

/// The stream that owns a buffer and the one that borrows it, where cudarc does not order them.
struct Untracked<'a> {
    owner: Arc<CudaStream>,
    borrower: &'a CudaStream,
}

impl Drop for Untracked<'_> {
    fn drop(&mut self) {
        self.owner.context().record_err(self.owner.join(self.borrower));
    }
}

impl Lent<'_> {
    /// The bytes of `rank`'s share, of `size` equal ones.
    fn share(&self, rank: usize, size: usize) -> Range<usize> {
        let bytes = self.bytes / size;
        rank * bytes..(rank + 1) * bytes
    }

    pub(super) fn send(&self, share: usize, shares: usize, to: usize) -> Transfer {
        self.send_bytes(&self.share(share, shares), to)
    }

    pub(super) fn recv(&self, share: usize, shares: usize, from: usize) -> Transfer {
        self.recv_bytes(&self.share(share, shares), from)
    }

    pub(super) fn send_bytes(&self, range: &Range<usize>, to: usize) -> Transfer {
        Transfer::Send { data: self.at + range.start as CUdeviceptr, bytes: range.len(), to }
    }

    pub(super) fn recv_bytes(&self, range: &Range<usize>, from: usize) -> Transfer {
        Transfer::Recv { data: self.at + range.start as CUdeviceptr, bytes: range.len(), from }
    }
}

impl DeviceGroup {
    pub(super) fn read<'a, T: Number>(
        &self,
        operation: &str,
        buffer: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
    ) -> Result<Lent<'a>> {
        let _untracked = self.borrow(operation, buffer.stream(), stream)?;
        let len = buffer.len();
        let (at, _tracked) = buffer.device_ptr(stream);
        Ok(Lent { at, len, bytes: len * size_of::<T>(), _tracked, _untracked })
    }

    pub(super) fn write<'a, T: Number>(
        &self,
        operation: &str,
        buffer: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
    ) -> Result<Lent<'a>> {
        let _untracked = self.borrow(operation, buffer.stream(), stream)?;
        let len = buffer.len();
        let (at, _tracked) = buffer.device_ptr_mut(stream);
        Ok(Lent { at, len, bytes: len * size_of::<T>(), _tracked, _untracked })
    }

    /// cudarc orders a buffer's uses on two streams only if both their `CudaContext`s track events,
    /// which candle's does not. Otherwise `borrower` waits here for all that `owner` has been given.
    fn borrow<'a>(
        &self,
        operation: &str,
        owner: &Arc<CudaStream>,
        borrower: &'a CudaStream,
    ) -> Result<Option<Untracked<'a>>> {
        self.check_place(operation, owner, borrower)?;
        let tracks = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
        if owner.cu_stream() == borrower.cu_stream() || tracks(owner) && tracks(borrower) {
            return Ok(None);
        }
        borrower.join(owner).map_err(|error| self.group.failed(cuda_error(error)))?;
        Ok(Some(Untracked { owner: owner.clone(), borrower }))
    }

    fn check_place(&self, operation: &str, owner: &CudaStream, stream: &CudaStream) -> Result<()> {
        let own = self.backend.library.gpu().context();
        for (what, context) in [("buffer", owner.context()), ("stream", stream.context())] {
            if context != own {
                let reason = format_args!(
                    "the {what} belongs to a context on GPU {}, not to the primary one of GPU {}",
                    context.ordinal(),
                    own.ordinal(),
                );
                return Err(self.group.failed(Error::invalid(operation, reason)));
            }
        }
        Ok(())
    }
}
