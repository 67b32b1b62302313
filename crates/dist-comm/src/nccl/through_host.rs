//! NCCL's minimum and maximum drop NaN, and so would hide a run that has diverged. On floats, those
//! reductions copy their buffers to the host and are the [`Group`](crate::Group)'s own.

use cudarc::driver::{CudaStream, result};
use dist_core::{DType, Number};

use super::DeviceGroup;
use super::gpu::cuda_error;
use super::lent::Lent;
use crate::{Error, ReduceOp, Result};

pub(super) fn nccl_drops_nan(dtype: DType, op: ReduceOp) -> bool {
    matches!(op, ReduceOp::Min | ReduceOp::Max)
        && matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl DeviceGroup {
    /// Fills `output` with what `reduce` makes of the values in `input`. Both hold `T`s, and are
    /// lent to `stream`.
    pub(super) fn through_host<T: Number>(
        &self,
        input: &Lent<'_>,
        output: &Lent<'_>,
        stream: &CudaStream,
        reduce: impl FnOnce(Vec<T>) -> Result<Vec<T>>,
    ) -> Result<()> {
        let copy = || {
            self.await_stream(stream)?;
            let mut values = vec![T::default(); input.len];
            if !values.is_empty() {
                // SAFETY: the buffer has this length, and the copy ends before `values` is used.
                unsafe { result::memcpy_dtoh_async(&mut values, input.at, stream.cu_stream()) }
                    .and_then(|()| stream.synchronize())
                    .map_err(cuda_error)?;
            }
            let reduced = &reduce(values)?[..output.len];
            if !reduced.is_empty() {
                stream.context().bind_to_thread().map_err(cuda_error)?;
                // SAFETY: the buffer has this length, and the copy ends before `reduced` is freed.
                unsafe { result::memcpy_htod_async(output.at, reduced, stream.cu_stream()) }
                    .and_then(|()| stream.synchronize())
                    .map_err(cuda_error)?;
            }
            Ok(())
        };
        copy().map_err(|error| self.group.failed(error))
    }

    /// A copy would wait for the stream's earlier work too, but with no deadline.
    fn await_stream(&self, stream: &CudaStream) -> Result<()> {
        let gpu = self.backend.library.gpu();
        let limit = gpu.job.options.timeout;
        let reached = stream.record_event(None).map_err(cuda_error)?;
        if gpu.poll(limit, || gpu.has_passed(&reached))? {
            return Ok(());
        }
        let operation = "a minimum or maximum, behind other work on its stream,".into();
        Err(Error::Timeout { operation, ranks: vec![gpu.job.rank()], limit })
    }
}
