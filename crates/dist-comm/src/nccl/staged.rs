//! Collectives on slices, which are copied to the GPU and back.

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DevicePtr};
use dist_core::DType;

use super::Nccl;
use super::api::{Operator, Transfer};
use super::communicator::{Communicator, Memory, Work};
use super::gpu::{Call, cuda_error};
use super::turns::Turn;
use crate::backend::{Collective, Operation};
use crate::collective::signature::Signature;
use crate::library::Host;
use crate::{ReduceOp, Result};

/// The most that is staged in each direction. It is a multiple of every element's size.
const PIECE_BYTES: usize = 16 << 20;

pub(super) fn run(nccl: &Nccl, host: &Host, call: Collective<'_>) -> Result<()> {
    let signature = call.signature;
    let piece_bytes = host.job().options.chunk_bytes.unwrap_or(PIECE_BYTES);
    let piece_bytes = piece_bytes.min(PIECE_BYTES).next_multiple_of(size_of::<u64>());
    let mut turn = nccl.shared().take_turn(host, signature)?;
    let communicator = nccl.communicator(host, &mut turn)?;
    Stage { communicator, turn, signature, piece_bytes }.run(host, call)?;
    // A rank that was aborted does not come here, so nobody keeps what its kernel sent.
    host.match_call(signature)
}

/// NCCL's operator, where its result is the one that this crate promises. Its minimum and maximum
/// drop NaN, and its mean divides each term.
fn operator(dtype: DType, op: ReduceOp) -> Option<Operator> {
    match op {
        ReduceOp::Sum | ReduceOp::Mean => Operator::find(dtype, ReduceOp::Sum),
        ReduceOp::Product => Operator::find(dtype, op),
        ReduceOp::Min | ReduceOp::Max => None,
    }
}

struct Stage<'a> {
    communicator: &'a Communicator,
    turn: Turn<'a>,
    signature: Signature,
    piece_bytes: usize,
}

impl Stage<'_> {
    fn run(mut self, host: &Host, mut call: Collective<'_>) -> Result<()> {
        let (rank, size) = (host.topology().rank(), host.topology().size());
        match call.operation {
            Operation::AllReduce { ref mut data, op }
                if let Some((reduction, _)) = host.pairwise(call.dtype, op)
                    && let Some(by) = operator(call.dtype, op) =>
            {
                data.chunks_mut(self.piece_bytes).try_for_each(|piece| {
                    host.count(piece.len(), piece.len());
                    let (data, count) = (self.upload(piece)?, piece.len() / reduction.size);
                    self.transfer(&[Transfer::AllReduce { data, count, by }])?;
                    self.download(0, piece).map(|()| reduction.finish(piece, size))
                })
            }
            Operation::Broadcast { data, root } => {
                data.chunks_mut(self.piece_bytes).try_for_each(|piece| {
                    let bytes = piece.len();
                    let (sent, received) = piece.split_at_mut(if rank == root { bytes } else { 0 });
                    host.count(sent.len(), received.len());
                    let data = self.upload(sent)?;
                    self.transfer(&[Transfer::Broadcast { data, bytes, root }])?;
                    self.download(0, received)
                })
            }
            _ => host.run_in_steps(call, &mut |send, recv| self.exchange(send, recv)),
        }
    }

    fn exchange(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        let ((to, sent), (from, received)) = (send.unwrap_or_default(), recv.unwrap_or_default());
        let (mut sent, mut received) =
            (sent.chunks(self.piece_bytes), received.chunks_mut(self.piece_bytes));
        for _ in 0..sent.len().max(received.len()) {
            let (sent, received) =
                (sent.next().unwrap_or_default(), received.next().unwrap_or_default());
            let data = self.upload(sent)?;
            let second_half = data + self.piece_bytes as CUdeviceptr;
            self.transfer(&[
                Transfer::Send { data, bytes: sent.len(), to },
                Transfer::Recv { data: second_half, bytes: received.len(), from },
            ])?;
            self.download(self.piece_bytes, received)?;
        }
        Ok(())
    }

    /// Two pieces, made at first use.
    fn memory(&mut self) -> Result<&mut CudaSlice<u8>> {
        let stream = &self.communicator.gpu().stream;
        let zeros = || stream.alloc_zeros(2 * self.piece_bytes).map_err(cuda_error);
        let memory = self.turn.staging.take().map_or_else(zeros, Ok)?;
        Ok(self.turn.staging.insert(memory))
    }

    /// Copies `piece` to the start of the memory, and returns that address.
    fn upload(&mut self, piece: &[u8]) -> Result<CUdeviceptr> {
        let gpu = self.communicator.gpu();
        // The copy would wait for earlier launches too, but with no deadline.
        gpu.synchronize()?;
        let memory = self.memory()?;
        if !piece.is_empty() {
            gpu.stream.memcpy_htod(piece, memory).map_err(cuda_error)?;
        }
        Ok(memory.device_ptr(&gpu.stream).0)
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<()> {
        let gpu = self.communicator.gpu();
        let call = Call::Collective(self.signature);
        let work =
            Work { call, peers: &self.communicator.peers, transfers, memory: Memory::Staging };
        // SAFETY: each transfer lies within the memory, which is only ever used, and freed, on
        // this stream.
        unsafe { self.communicator.launch(&mut self.turn, &work, &gpu.stream) }?;
        gpu.synchronize()
    }

    fn download(&mut self, offset: usize, piece: &mut [u8]) -> Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        let stream = &self.communicator.gpu().stream;
        let part = self.memory()?.slice(offset..offset + piece.len());
        stream.memcpy_dtoh(&part, piece).and_then(|()| stream.synchronize()).map_err(cuda_error)
    }
}
