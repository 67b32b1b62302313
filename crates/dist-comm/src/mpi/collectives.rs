//! Hands collectives to MPI where its results are the ones that this crate promises.

use std::ffi::{c_int, c_void};

use ::mpi::ffi;
use dist_core::DType;

use super::group::MpiGroup;
use super::raw::{Comm, byte_type, call, input, output};
use super::runtime;
use crate::algorithms::Reduction;
use crate::backend::{Collective, Operation, Shares, match_call, run_portable};
use crate::{Algorithm, Error, ReduceOp, Result};

/// One of MPI's own operators on one of its own types.
#[derive(Clone, Copy)]
struct Operator {
    datatype: ffi::MPI_Datatype,
    op: ffi::MPI_Op,
    /// Has the element's size, and turns a sum into a mean.
    reduction: Reduction,
}

impl Operator {
    fn find(dtype: DType, op: ReduceOp) -> Option<Self> {
        let reduction = Reduction::new(dtype, op).ok()?;
        // SAFETY: these are constants of the library.
        unsafe {
            let datatype = match dtype {
                DType::F32 => ffi::RSMPI_FLOAT,
                DType::F64 => ffi::RSMPI_DOUBLE,
                // Signed overflow is undefined in C; unsigned numbers wrap to the same bits.
                DType::I32 | DType::U32 => ffi::RSMPI_UINT32_T,
                DType::I64 | DType::U64 => ffi::RSMPI_UINT64_T,
                _ => return None,
            };
            let op = match (op, dtype) {
                (ReduceOp::Sum, _) | (ReduceOp::Mean, DType::F32 | DType::F64) => ffi::RSMPI_SUM,
                (ReduceOp::Product, _) => ffi::RSMPI_PROD,
                _ => return None,
            };
            Some(Self { datatype, op, reduction })
        }
    }

    fn count(&self, bytes: &[u8]) -> c_int {
        (bytes.len() / self.reduction.size) as c_int
    }
}

/// Shares as MPI takes them.
struct Layout {
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
}

impl Layout {
    /// Checks the lengths of the buffers that MPI will use: of `all` the shares, and of `mine`.
    fn new(
        comm: &Comm,
        shares: &Shares,
        unit: usize,
        all: Option<&[u8]>,
        mine: Option<&[u8]>,
    ) -> Result<Self> {
        let fits = shares.edges().len() == comm.size + 1
            && c_int::try_from(shares.total()).is_ok()
            && shares.edges().iter().all(|edge| edge.is_multiple_of(unit))
            && all.is_none_or(|all| all.len() == shares.total())
            && mine.is_none_or(|mine| mine.len() == shares.bytes(comm.rank).len());
        let in_units = |bytes: usize| (bytes / unit) as c_int;
        let edges = shares.edges().windows(2);
        let (counts, offsets) = edges.map(|it| (in_units(it[1] - it[0]), in_units(it[0]))).unzip();
        let misfit = || Error::invalid("mpi", "a buffer does not have the length of its shares");
        fits.then_some(Self { counts, offsets }).ok_or_else(misfit)
    }

    /// MPI has faster algorithms for shares of one length.
    fn even_count(&self) -> Option<c_int> {
        self.counts.iter().all(|&count| count == self.counts[0]).then(|| self.counts[0])
    }
}

/// The C header defines it as a cast, which the bindings leave out.
fn in_place() -> *const c_void {
    let is_open_mpi = std::mem::size_of::<ffi::MPI_Comm>() > std::mem::size_of::<c_int>();
    std::ptr::without_provenance(if is_open_mpi { 1 } else { usize::MAX })
}

impl MpiGroup {
    pub(super) fn run(&self, call: Collective<'_>) -> Result<()> {
        let algorithm = self.session().options.algorithm;
        if !self.may_be_native(&call) {
            return run_portable(self, call, algorithm);
        }
        match_call(self, &call)?;
        if let Operation::AllToAll { sent, received, .. } = call.operation {
            // Only here do the totals differ by rank.
            let is_long = sent.total().max(received.total()) > self.session().piece_bytes;
            let mut long_ones = u64::from(is_long).to_ne_bytes();
            let sum = Operation::AllReduce { data: &mut long_ones, op: ReduceOp::Sum };
            self.run_native(Collective { dtype: DType::U64, operation: sum, ..call })?;
            if long_ones != [0; 8] {
                return run_portable(self, call, algorithm);
            }
        }
        self.run_native(call)
    }

    /// The same on every rank that makes the same call.
    fn may_be_native(&self, call: &Collective<'_>) -> bool {
        let has = |op: &ReduceOp| Operator::find(call.dtype, *op).is_some();
        let fits = |shares: &Shares| shares.total() <= self.session().piece_bytes;
        match &call.operation {
            Operation::Barrier | Operation::Broadcast { .. } | Operation::AllToAll { .. } => true,
            Operation::AllReduce { op, .. } => {
                has(op) && self.session().options.algorithm == Algorithm::Auto
            }
            Operation::Reduce { op, .. } => has(op),
            Operation::ReduceScatter { shares, op, .. } => has(op) && fits(shares),
            Operation::AllGather { shares, .. }
            | Operation::Gather { shares, .. }
            | Operation::Scatter { shares, .. } => fits(shares),
            Operation::OrderedSum { .. } => false,
        }
    }

    /// Every rank must be known to be making this call.
    fn run_native(&self, call: Collective<'_>) -> Result<()> {
        let (comm, piece_bytes) = (&self.comm, self.session().piece_bytes);
        let watched = |sent: usize, received: usize, blocking: &mut dyn FnMut() -> Result<()>| {
            self.count(sent, received);
            match self.session().watch(self.id, call.signature, blocking) {
                // MPI does not promise to have withdrawn the receives into the caller's buffer.
                Err(error @ Error::System { .. }) => runtime::give_up(error),
                result => result,
            }
        };
        let unknown = || Error::system(call.signature, "MPI has no such collective");
        let operator = |op| Operator::find(call.dtype, op).ok_or_else(unknown);
        let at_root = |root, bytes| if comm.rank == root { (0, bytes) } else { (bytes, 0) };
        match call.operation {
            // Matching the call was one.
            Operation::Barrier => Ok(()),
            Operation::AllReduce { data, op } => {
                data.chunks_mut(piece_bytes).try_for_each(|piece| {
                    watched(piece.len(), piece.len(), &mut || comm.all_reduce(piece, operator(op)?))
                })
            }
            Operation::Reduce { data, op, root } => {
                data.chunks_mut(piece_bytes).try_for_each(|piece| {
                    let (sent, received) = at_root(root, piece.len());
                    watched(sent, received, &mut || comm.reduce(piece, operator(op)?, root))
                })
            }
            Operation::Broadcast { data, root } => {
                data.chunks_mut(piece_bytes).try_for_each(|piece| {
                    let (received, sent) = at_root(root, piece.len());
                    watched(sent, received, &mut || comm.broadcast(piece, root))
                })
            }
            Operation::AllGather { data, shares } => {
                let mine = shares.bytes(comm.rank).len();
                watched(mine, data.len() - mine, &mut || comm.all_gather(data, shares))
            }
            Operation::ReduceScatter { all, mine, shares, op } => {
                let (sent, received) = (all.len(), mine.len());
                watched(sent, received, &mut || {
                    comm.reduce_scatter(all, mine, shares, operator(op)?)
                })
            }
            Operation::Gather { mine, all, shares, root } => {
                watched(mine.len(), all.len(), &mut || comm.gather(mine, all, shares, root))
            }
            Operation::Scatter { all, mine, shares, root } => {
                watched(all.len(), mine.len(), &mut || comm.scatter(all, mine, shares, root))
            }
            Operation::AllToAll { input, sent, output, received } => {
                watched(input.len(), output.len(), &mut || {
                    comm.all_to_all(input, sent, output, received)
                })
            }
            Operation::OrderedSum { .. } => Err(unknown()),
        }
    }
}

/// Blocking collectives, on buffers that an `int` can count.
impl Comm {
    pub(super) fn gather_words<const N: usize>(&self, words: [u64; N]) -> Result<Vec<[u64; N]>> {
        let mut all = vec![words; self.size];
        let shares = Shares::new(all.iter().map(|_| N), DType::U64);
        self.all_gather(bytemuck::cast_slice_mut(all.as_flattened_mut()), &shares)?;
        Ok(all)
    }

    fn all_reduce(&self, data: &mut [u8], by: Operator) -> Result<()> {
        let (count, at) = (by.count(data), output(data));
        // SAFETY: `data` holds `count` elements.
        unsafe { call!(MPI_Allreduce(in_place(), at, count, by.datatype, by.op, self.handle)) }?;
        by.reduction.finish(data, self.size);
        Ok(())
    }

    fn reduce(&self, data: &mut [u8], by: Operator, root: usize) -> Result<()> {
        let (count, is_root) = (by.count(data), self.rank == root);
        let (from, to) =
            if is_root { (in_place(), output(data)) } else { (input(data), output(&mut [])) };
        // SAFETY: `data` holds `count` elements, and only the root's `to` is used.
        unsafe {
            call!(MPI_Reduce(from, to, count, by.datatype, by.op, root as c_int, self.handle))
        }?;
        if is_root {
            by.reduction.finish(data, self.size);
        }
        Ok(())
    }

    fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        let (count, at) = (data.len() as c_int, output(data));
        // SAFETY: `data` holds `count` bytes.
        unsafe { call!(MPI_Bcast(at, count, byte_type(), root as c_int, self.handle)) }
    }

    fn all_gather(&self, data: &mut [u8], shares: &Shares) -> Result<()> {
        let layout = Layout::new(self, shares, 1, Some(data), None)?;
        let (at, byte, comm) = (output(data), byte_type(), self.handle);
        let (counts, offsets) = (layout.counts.as_ptr(), layout.offsets.as_ptr());
        // SAFETY: `data` holds the shares, of which there is one per rank.
        unsafe {
            match layout.even_count() {
                Some(count) => call!(MPI_Allgather(in_place(), 0, byte, at, count, byte, comm)),
                None => call!(MPI_Allgatherv(in_place(), 0, byte, at, counts, offsets, byte, comm)),
            }
        }
    }

    fn reduce_scatter(
        &self,
        all: &[u8],
        mine: &mut [u8],
        shares: &Shares,
        by: Operator,
    ) -> Result<()> {
        let layout = Layout::new(self, shares, by.reduction.size, Some(all), Some(mine))?;
        let (from, to, counts) = (input(all), output(mine), layout.counts.as_ptr());
        // SAFETY: `all` holds the shares, and `mine` this rank's.
        unsafe { call!(MPI_Reduce_scatter(from, to, counts, by.datatype, by.op, self.handle)) }?;
        by.reduction.finish(mine, self.size);
        Ok(())
    }

    fn gather(&self, mine: &[u8], all: &mut [u8], shares: &Shares, root: usize) -> Result<()> {
        let layout = Layout::new(self, shares, 1, (self.rank == root).then_some(all), Some(mine))?;
        let (byte, root, comm) = (byte_type(), root as c_int, self.handle);
        let (counts, offsets) = (layout.counts.as_ptr(), layout.offsets.as_ptr());
        let (from, count, to) = (input(mine), mine.len() as c_int, output(all));
        // SAFETY: `mine` is this rank's share. Only the root's `all` is used, and holds the shares.
        unsafe { call!(MPI_Gatherv(from, count, byte, to, counts, offsets, byte, root, comm)) }
    }

    fn scatter(&self, all: &[u8], mine: &mut [u8], shares: &Shares, root: usize) -> Result<()> {
        let layout = Layout::new(self, shares, 1, (self.rank == root).then_some(all), Some(mine))?;
        let (byte, root, comm) = (byte_type(), root as c_int, self.handle);
        let (counts, offsets) = (layout.counts.as_ptr(), layout.offsets.as_ptr());
        let (from, count, to) = (input(all), mine.len() as c_int, output(mine));
        // SAFETY: `mine` is this rank's share. Only the root's `all` is used, and holds the shares.
        unsafe { call!(MPI_Scatterv(from, counts, offsets, byte, to, count, byte, root, comm)) }
    }

    fn all_to_all(
        &self,
        from: &[u8],
        sent: &Shares,
        to: &mut [u8],
        received: &Shares,
    ) -> Result<()> {
        let sent = Layout::new(self, sent, 1, Some(from), None)?;
        let (received, byte) = (Layout::new(self, received, 1, Some(to), None)?, byte_type());
        // SAFETY: each buffer holds its shares, of which there is one per rank.
        unsafe {
            call!(MPI_Alltoallv(
                input(from),
                sent.counts.as_ptr(),
                sent.offsets.as_ptr(),
                byte,
                output(to),
                received.counts.as_ptr(),
                received.offsets.as_ptr(),
                byte,
                self.handle,
            ))
        }
    }
}
