//! Collectives on device buffers.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use dist_core::{DType, Number};

use super::Nccl;
use super::api::{Operator, Transfer};
use super::communicator::{Memory, Work};
use super::gpu::Call;
use super::lent::Lent;
use super::through_host::nccl_drops_nan;
use super::turns::Turn;
use crate::collective::signature::{Kind, Signature};
use crate::library::LibraryGroup;
use crate::{Error, Group, ReduceOp, Result};

/// A group's calls on CUDA buffers, whose data stays on the GPUs. Each is described at the
/// [`Group`] method of the same name, and takes its place among that group's collectives.
///
/// A call runs on `stream`, after the work that is there already, and returns once it has run on
/// every rank. [`DeviceGroup::without_waiting`] gives calls that return sooner.
///
/// Sums, products and means are NCCL's own. Every rank gets the same bits, but they depend on the
/// layout, and 16-bit floats may be rounded at each hop. A minimum or maximum of floats is the one
/// call that goes through the host, since NCCL's would drop NaN. 16-bit integers and integer
/// means are refused.
#[derive(Clone)]
pub struct DeviceGroup {
    pub(super) group: Group,
    pub(super) backend: Arc<LibraryGroup<Nccl>>,
    pub(super) waits: bool,
}

impl DeviceGroup {
    /// Makes the handle for calls on CUDA buffers in `group`, which must be on
    /// [`Backend::Nccl`](crate::Backend::Nccl).
    pub fn new(group: &Group) -> Result<Self> {
        let backend: Arc<dyn Any + Send + Sync> = group.process_group();
        let backend = backend.downcast().map_err(|_| {
            let reason =
                format_args!("they need the nccl back end itself, not {}", group.backend());
            group.failed(Error::invalid("calls on device buffers", reason))
        })?;
        Ok(Self { group: group.clone(), backend, waits: true })
    }

    /// A handle whose calls return as soon as every rank has made them and they are on their
    /// streams, so that the host can run ahead. The ranks of a call must all use such a handle.
    ///
    /// Such a call cannot report a failure that comes later: it is aborted, its buffers hold
    /// garbage, and its stream goes on. So call [`DeviceGroup::synchronize`] before using a result
    /// on the host.
    #[must_use]
    pub fn without_waiting(&self) -> Self {
        Self { waits: false, ..self.clone() }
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

    /// Collective: replaces the CUDA buffer `data` with the reduction by `op` of every rank's, on
    /// `stream`. See [`Group::all_reduce`].
    pub fn all_reduce<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        stream: &CudaStream,
    ) -> Result<()> {
        let by = self.operator(T::DTYPE, op)?;
        let data = self.write("all_reduce", data, stream)?;
        if nccl_drops_nan(T::DTYPE, op) {
            return self.through_host::<T>(&data, &data, stream, |mut values| {
                self.group.all_reduce(&mut values, op).map(|()| values)
            });
        }
        let call = Signature::on_device(Kind::AllReduce, T::DTYPE, Some(op), None, data.bytes);
        let transfer = Transfer::AllReduce { data: data.at, count: data.len, by };
        self.collective(call, [data.bytes; 2], &[transfer], stream)
    }

    /// Collective: replaces the CUDA buffer `data` of the rank `root` with the reduction by `op` of
    /// every rank's, on `stream`. See [`Group::reduce`].
    pub fn reduce<T: Number>(
        &self,
        data: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
        root: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let is_root = self.is_root("reduce", root)?;
        let by = self.operator(T::DTYPE, op)?;
        let data = self.write("reduce", data, stream)?;
        if nccl_drops_nan(T::DTYPE, op) {
            return self.through_host::<T>(&data, &data, stream, |mut values| {
                self.group.reduce(&mut values, op, root).map(|()| values)
            });
        }
        let call = Signature::on_device(Kind::Reduce, T::DTYPE, Some(op), Some(root), data.bytes);
        let transfer = Transfer::Reduce { data: data.at, count: data.len, by, root };
        let moved = if is_root { [0, data.bytes] } else { [data.bytes, 0] };
        self.collective(call, moved, &[transfer], stream)
    }

    /// Collective: replaces the CUDA buffer `data` with that of the rank `root`, on `stream`. See
    /// [`Group::broadcast`].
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

    /// Collective: fills the CUDA buffer `all` with every rank's `mine`, in rank order, on
    /// `stream`. See [`Group::all_gather`].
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

    /// Collective: reduces every rank's CUDA buffer `all` by `op`, and leaves this rank's equal
    /// share of the result in `mine`, on `stream`. See [`Group::reduce_scatter`].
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
        if nccl_drops_nan(T::DTYPE, op) {
            return self.through_host::<T>(&all, &mine, stream, |values| {
                let mut share = vec![T::default(); mine.len];
                self.group.reduce_scatter(&values, &mut share, op).map(|()| share)
            });
        }
        let call = Signature::on_device(Kind::ReduceScatter, T::DTYPE, Some(op), None, all.bytes);
        let transfer = Transfer::ReduceScatter { all: all.at, mine: mine.at, count: mine.len, by };
        self.collective(call, [all.bytes, mine.bytes], &[transfer], stream)
    }

    /// Collective: fills the CUDA buffer `all` of the rank `root` with every rank's `mine`, in rank
    /// order, on `stream`. See [`Group::gather`].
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

    /// Collective: fills the CUDA buffer `mine` with this rank's equal share of `all` on the rank
    /// `root`, on `stream`. See [`Group::scatter`].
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

    /// Collective: sends share `r` of the CUDA buffer `input` to rank `r`, and fills share `r` of
    /// `output` from rank `r`, on `stream`. The shares are equal. See [`Group::all_to_all`].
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
    pub(super) fn collective(
        &self,
        signature: Signature,
        [sent, received]: [usize; 2],
        transfers: &[Transfer],
        stream: &CudaStream,
    ) -> Result<()> {
        let LibraryGroup { library: nccl, host, one_call } = &*self.backend;
        let signature = if self.waits { signature } else { signature.without_waiting() };
        self.group.in_turn(|_| {
            let _alone = one_call.lock();
            host.match_call(signature)?;
            host.count(sent, received);
            let mut turn = nccl.shared().take_turn(host, signature)?;
            let communicator = nccl.communicator(host, &mut turn)?;
            let call = Call::Collective(signature);
            let work =
                Work { call, peers: &communicator.peers, transfers, memory: Memory::Borrowed };
            // SAFETY: each caller has checked the lengths, and keeps its loans until this returns.
            unsafe { communicator.launch(&mut turn, &work, stream) }?;
            self.finish(turn, || host.match_call(signature))
        })
    }

    /// Ends the turn of a call that has been launched, and waits for the call if this handle does.
    /// A rank that was aborted may have sent garbage, but it never comes to the `barrier`.
    pub(super) fn finish(
        &self,
        turn: Turn<'_>,
        barrier: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let gpu = self.backend.library.gpu();
        let last = gpu.last_launch();
        drop(turn);
        if self.waits { gpu.await_launches(last).and_then(|()| barrier()) } else { Ok(()) }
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
}

impl fmt::Debug for DeviceGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceGroup({:?}, GPU {})", self.group, self.ordinal())
    }
}
