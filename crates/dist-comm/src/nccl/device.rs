//! Collectives on device buffers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use dist_core::{DType, Number};

use super::Nccl;
use super::api::{Operator, Transfer};
use super::gpu::Call;
use crate::backend::signature::{Kind, Signature};
use crate::library::LibraryGroup;
use crate::{Error, Group, ReduceOp, Result};

/// A group's calls on CUDA buffers, which never pass through the host. Each is described at the
/// [`Group`] method of the same name, and takes its place among that group's collectives.
///
/// A call returns once every rank has made it and it is on `stream`, where it runs after the work
/// that is there already. If the job fails before it has run, it is aborted and leaves garbage, so
/// call [`DeviceGroup::synchronize`] before a result leaves the GPU.
///
/// Reductions are NCCL's own. Every rank gets the same bits, but they depend on the layout, 16-bit
/// floats may be rounded at each hop, and a minimum or maximum drops NaN. 16-bit integers and
/// integer means are refused.
#[derive(Clone)]
pub struct DeviceGroup {
    pub(super) group: Group,
    pub(super) backend: Arc<LibraryGroup<Nccl>>,
}

/// A buffer on loan to a stream. Dropping this makes the buffer's next use wait for the stream.
pub(super) struct Lent<'a> {
    pub(super) at: CUdeviceptr,
    pub(super) len: usize,
    bytes: usize,
    _until: SyncOnDrop<'a>,
}

impl Lent<'_> {
    /// The address and bytes of `rank`'s share, of `size` equal ones.
    fn share(&self, rank: usize, size: usize) -> (CUdeviceptr, usize) {
        let bytes = self.bytes / size;
        (self.at + (rank * bytes) as CUdeviceptr, bytes)
    }

    fn send(&self, share: usize, shares: usize, to: usize) -> Transfer {
        let (data, bytes) = self.share(share, shares);
        Transfer::Send { data, bytes, to }
    }

    fn recv(&self, share: usize, shares: usize, from: usize) -> Transfer {
        let (data, bytes) = self.share(share, shares);
        Transfer::Recv { data, bytes, from }
    }
}

impl DeviceGroup {
    /// The device side of `group`, which must be on [`Backend::Nccl`](crate::Backend::Nccl).
    pub fn new(group: &Group) -> Result<Self> {
        let backend: Arc<dyn Any + Send + Sync> = group.process_group();
        let backend = backend.downcast().map_err(|_| {
            let reason =
                format_args!("they need the nccl back end itself, not {}", group.backend());
            group.failed(Error::invalid("calls on device buffers", reason))
        })?;
        Ok(Self { group: group.clone(), backend })
    }

    /// The number of this rank's GPU, for `CudaContext::new` or candle's `Device::new_cuda`: its
    /// local rank in the job, modulo the number of GPUs that it sees.
    pub fn ordinal(&self) -> usize {
        self.backend.library.gpu().context().ordinal()
    }

    /// Waits until this rank's calls so far have run, on all of its groups. Unlike the stream's
    /// own method, it reports a failure of the job.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.library.gpu().synchronize().map_err(|error| self.group.failed(error))
    }

    /// See [`Group::all_reduce`].
    pub fn all_reduce<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        stream: &CudaStream,
    ) -> Result<()> {
        let (by, data) = (self.operator(T::DTYPE, op)?, self.write("all_reduce", data, stream)?);
        let call = Signature::on_device(Kind::AllReduce, T::DTYPE, Some(op), None, data.bytes);
        let transfer = Transfer::AllReduce { data: data.at, count: data.len, by };
        self.collective(call, [data.bytes; 2], &[transfer], stream)
    }

    /// See [`Group::reduce`].
    pub fn reduce<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let is_root = self.is_root("reduce", root)?;
        let (by, data) = (self.operator(T::DTYPE, op)?, self.write("reduce", data, stream)?);
        let call = Signature::on_device(Kind::Reduce, T::DTYPE, Some(op), Some(root), data.bytes);
        let transfer = Transfer::Reduce { data: data.at, count: data.len, by, root };
        let moved = if is_root { [0, data.bytes] } else { [data.bytes, 0] };
        self.collective(call, moved, &[transfer], stream)
    }

    /// See [`Group::broadcast`].
    pub fn broadcast<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let is_root = self.is_root("broadcast", root)?;
        let data = self.write("broadcast", data, stream)?;
        let call = Signature::on_device(Kind::Broadcast, T::DTYPE, None, Some(root), data.bytes);
        let transfer = Transfer::Broadcast { data: data.at, bytes: data.bytes, root };
        let moved = if is_root { [data.bytes, 0] } else { [0, data.bytes] };
        self.collective(call, moved, &[transfer], stream)
    }

    /// See [`Group::all_gather`].
    pub fn all_gather<T: Number>(
        &self,
        mine: &impl DevicePtr<T>,
        all: &mut impl DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let name = "all_gather";
        let (mine, all) = (self.read(name, mine, stream)?, self.write(name, all, stream)?);
        self.check_all(name, &mine, &all)?;
        let call = Signature::on_device(Kind::AllGather, T::DTYPE, None, None, all.bytes);
        let transfer = Transfer::AllGather { mine: mine.at, all: all.at, bytes: mine.bytes };
        self.collective(call, [mine.bytes, all.bytes], &[transfer], stream)
    }

    /// See [`Group::reduce_scatter`].
    pub fn reduce_scatter<T: Number>(
        &self,
        all: &impl DevicePtr<T>,
        mine: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        stream: &CudaStream,
    ) -> Result<()> {
        let (name, by) = ("reduce_scatter", self.operator(T::DTYPE, op)?);
        let (all, mine) = (self.read(name, all, stream)?, self.write(name, mine, stream)?);
        self.check_all(name, &mine, &all)?;
        let call = Signature::on_device(Kind::ReduceScatter, T::DTYPE, Some(op), None, all.bytes);
        let transfer = Transfer::ReduceScatter { all: all.at, mine: mine.at, count: mine.len, by };
        self.collective(call, [all.bytes, mine.bytes], &[transfer], stream)
    }

    /// See [`Group::gather`].
    pub fn gather<T: Number>(
        &self,
        mine: &impl DevicePtr<T>,
        all: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let (name, size) = ("gather", self.group.size());
        let (mine, all) = (self.read(name, mine, stream)?, self.write(name, all, stream)?);
        let (mut transfers, mut moved) = (vec![mine.send(0, 1, root)], [mine.bytes, 0]);
        if self.is_root(name, root)? {
            self.check_all(name, &mine, &all)?;
            transfers.extend((0..size).map(|rank| all.recv(rank, size, rank)));
            moved[1] = all.bytes;
        }
        let call =
            Signature::on_device(Kind::Gather, T::DTYPE, None, Some(root), mine.bytes * size);
        self.collective(call, moved, &transfers, stream)
    }

    /// See [`Group::scatter`].
    pub fn scatter<T: Number>(
        &self,
        all: &impl DevicePtr<T>,
        mine: &mut impl DevicePtrMut<T>,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let (name, size) = ("scatter", self.group.size());
        let (all, mine) = (self.read(name, all, stream)?, self.write(name, mine, stream)?);
        let (mut transfers, mut moved) = (vec![mine.recv(0, 1, root)], [0, mine.bytes]);
        if self.is_root(name, root)? {
            self.check_all(name, &mine, &all)?;
            transfers.extend((0..size).map(|rank| all.send(rank, size, rank)));
            moved[0] = all.bytes;
        }
        let call =
            Signature::on_device(Kind::Scatter, T::DTYPE, None, Some(root), mine.bytes * size);
        self.collective(call, moved, &transfers, stream)
    }

    /// See [`Group::all_to_all`].
    pub fn all_to_all<T: Number>(
        &self,
        input: &impl DevicePtr<T>,
        output: &mut impl DevicePtrMut<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let (name, size) = ("all_to_all", self.group.size());
        let (input, output) = (self.read(name, input, stream)?, self.write(name, output, stream)?);
        self.group.check_len(name, "`input`", input.len.next_multiple_of(size), input.len)?;
        self.group.check_len(name, "`output`", input.len, output.len)?;
        let swap = |rank| [input.send(rank, size, rank), output.recv(rank, size, rank)];
        let transfers: Vec<_> = (0..size).flat_map(swap).collect();
        let call = Signature::on_device(Kind::AllToAll, T::DTYPE, None, None, input.bytes);
        self.collective(call, [input.bytes; 2], &transfers, stream)
    }

    /// `transfers` must lie within buffers that are lent to `stream`.
    fn collective(
        &self,
        signature: Signature,
        [sent, received]: [usize; 2],
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<()> {
        let (nccl, host) = (&self.backend.library, &self.backend.host);
        self.group.in_turn(|_| {
            host.match_call(signature)?;
            host.count(sent, received);
            let (turn, call) = (nccl.take_turn(host, signature)?, Call::Collective(signature));
            // SAFETY: each caller has checked the lengths, and keeps its loans until this returns.
            unsafe { nccl.launch(&turn, (call, nccl.peers()), transfers, stream) }
        })
    }

    fn operator(&self, dtype: DType, op: ReduceOp) -> Result<Operator> {
        Operator::find(dtype, op).ok_or_else(|| {
            let reason = "NCCL does not have it; it works on slices";
            self.group.failed(Error::invalid(format_args!("the {op} of {dtype} on a GPU"), reason))
        })
    }

    fn is_root(&self, operation: &str, root: usize) -> Result<bool> {
        self.group.check_rank(operation, root).map(|()| root == self.group.rank())
    }

    fn check_all(&self, operation: &str, mine: &Lent<'_>, all: &Lent<'_>) -> Result<()> {
        self.group.check_len(operation, "`all`", mine.len * self.group.size(), all.len)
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

    pub(super) fn read<'a, T: Number>(
        &self,
        operation: &str,
        buffer: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
    ) -> Result<Lent<'a>> {
        self.check_place(operation, buffer.stream(), stream)?;
        let (len, (at, _until)) = (buffer.len(), buffer.device_ptr(stream));
        Ok(Lent { at, len, bytes: len * size_of::<T>(), _until })
    }

    pub(super) fn write<'a, T: Number>(
        &self,
        operation: &str,
        buffer: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
    ) -> Result<Lent<'a>> {
        self.check_place(operation, buffer.stream(), stream)?;
        let (len, (at, _until)) = (buffer.len(), buffer.device_ptr_mut(stream));
        Ok(Lent { at, len, bytes: len * size_of::<T>(), _until })
    }
}

impl fmt::Debug for DeviceGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceGroup({:?}, GPU {})", self.group, self.ordinal())
    }
}
