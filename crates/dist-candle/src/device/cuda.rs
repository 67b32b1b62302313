//! What is particular to CUDA: a rank's GPU, its stream, and NCCL.

use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceRepr, ValidAsZeroBits,
};
use candle_core::cuda::{CudaDType, CudaDevice, CudaStorage};
use candle_core::op::BackpropOp;
use candle_core::{Device, Storage, Tensor};
use dist_comm::nccl::DeviceGroup;
use dist_comm::{Backend, Group};
use dist_core::device::{Array, Links};
use dist_core::{DType, Error, Number, Result, bf16, f16};

use super::{Native, tensor_of};
use crate::host::External;

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

pub(super) fn device(group: &Group) -> Result<Device> {
    let no_gpu =
        |reason: &dyn std::fmt::Display| Error::invalid("choosing this rank's GPU", reason);
    let count = CudaContext::device_count().map_err(|error| no_gpu(&error))?;
    // A launcher may show each rank only its own.
    let ordinal = group.local_rank().checked_rem(count as usize);
    Device::new_cuda_with_stream(ordinal.ok_or_else(|| no_gpu(&"the driver lists none"))?)
        .external()
}

pub(super) fn has_one_stream(device: &Device) -> bool {
    let stream = device.as_cuda_device().map(CudaDevice::cuda_stream);
    stream.is_ok_and(|stream| stream.cu_stream().addr() != PER_THREAD_STREAM)
}

pub(super) fn links(device: &Device, group: &Group) -> Result<Option<Box<dyn Links>>> {
    match device {
        Device::Cuda(device) if group.backend() == Backend::Nccl => {
            let gpus = DeviceGroup::new(group)?;
            Ok(Some(Box::new(Nccl { gpus, rank: group.rank(), device: device.clone() })))
        }
        _ => Ok(None),
    }
}

struct Nccl {
    gpus: DeviceGroup,
    rank: usize,
    device: CudaDevice,
}

/// What leaves a rank.
#[derive(Clone, Copy)]
enum Sent<'a> {
    /// One shard, for every rank.
    ToAll,
    /// A shard for each rank, of these lengths.
    ToEach(&'a [usize]),
}

impl Nccl {
    fn exchange(&self, input: Array, sent: Sent<'_>, received: &[usize]) -> Result<Array> {
        match input.dtype() {
            DType::BF16 => self.exchange_as::<bf16>(input, sent, received),
            DType::F16 => self.exchange_as::<f16>(input, sent, received),
            _ => self.exchange_as::<f32>(input, sent, received),
        }
    }

    /// The call runs on the device's own stream, and so after whatever wrote `input` there.
    fn exchange_as<T: Number + CudaDType + DeviceRepr + ValidAsZeroBits>(
        &self,
        input: Array,
        sent: Sent<'_>,
        received: &[usize],
    ) -> Result<Array> {
        let input = tensor_of(input)?.contiguous().external()?;
        let (storage, layout) = input.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            return Err(Error::invalid("a tensor for NCCL", "it is not on a GPU"));
        };
        let input_len = match sent {
            Sent::ToAll => received[self.rank],
            Sent::ToEach(lengths) => lengths.iter().sum(),
        };
        let start = layout.start_offset();
        let input = storage.as_cuda_slice::<T>().external()?.slice(start..start + input_len);
        let output_len: usize = received.iter().sum();
        let mut output: CudaSlice<T> = self.device.alloc_zeros(output_len.max(1)).external()?;
        self.call(
            &input,
            sent,
            &mut output.slice_mut(..output_len),
            received,
            &self.device.cuda_stream(),
        )?;
        let len = output.len();
        let output = Storage::Cuda(CudaStorage::wrap_cuda_slice(output, self.device.clone()));
        Native::array(Tensor::from_storage(output, len, BackpropOp::none(), false))
    }

    fn call<T: Number>(
        &self,
        input: &CudaView<'_, T>,
        sent: Sent<'_>,
        output: &mut CudaViewMut<'_, T>,
        received: &[usize],
        stream: &CudaStream,
    ) -> Result<(), dist_comm::Error> {
        match sent {
            Sent::ToAll => self.gpus.all_gather_uneven(input, output, received, stream),
            Sent::ToEach(sent) => {
                self.gpus.all_to_all_uneven(input, sent, output, received, stream)
            }
        }
    }
}

impl Links for Nccl {
    fn all_gather(&self, own: Array, lengths: &[usize]) -> Result<Array> {
        self.exchange(own, Sent::ToAll, lengths)
    }

    fn all_to_all(
        &self,
        sent: Array,
        sent_lengths: &[usize],
        received_lengths: &[usize],
    ) -> Result<Array> {
        self.exchange(sent, Sent::ToEach(sent_lengths), received_lengths)
    }
}
