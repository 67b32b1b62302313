//! A candle device as the place of a trainer's state, and the choice of a rank's GPU.

mod array;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Device, Tensor};
use dist_comm::Group;
use dist_core::device::{Accelerator, Array};
use dist_core::{DType, Result};

pub(crate) use self::array::{Native, tensor_of, their_type, upload};
use crate::host::External;

/// The device that this rank should compute on: its own GPU, or the CPU in a build for no GPU.
///
/// With the feature `cuda`, ranks on one host take its GPUs in turn, by their local ranks. The
/// device has a stream of its own, so a trainer's threads need not wait for each other as they must
/// on `Device::new_cuda`. A build for CUDA that finds no GPU is an error, and never falls back.
pub fn device(group: &Group) -> Result<Device> {
    #[cfg(feature = "cuda")]
    return cuda::device(group);
    #[cfg(not(feature = "cuda"))]
    match (candle_core::utils::cuda_is_available(), candle_core::utils::metal_is_available()) {
        (true, _) => {
            let what = format_args!("the GPU of local rank {}", group.local_rank());
            Err(dist_core::Error::invalid(what, "choosing it takes dist-candle's feature `cuda`"))
        }
        (false, true) => Device::new_metal(0).external(),
        (false, false) => Ok(Device::Cpu),
    }
}

/// The device of all a model's variables.
pub(crate) struct Memory(pub(crate) Device);

impl Accelerator for Memory {
    fn zeros(&self, dtype: DType, len: usize) -> Result<Array> {
        Native::array(Tensor::zeros(len, their_type(dtype)?, &self.0).external()?)
    }

    fn upload(&self, dtype: DType, bytes: &[u8]) -> Result<Array> {
        Native::array(upload(dtype, &[bytes.len() / dtype.size()], bytes, &self.0)?)
    }

    /// candle's usual CUDA stream is another one on each thread.
    fn fence(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if cuda::has_one_stream(&self.0) {
            return Ok(());
        }
        self.0.synchronize().external()
    }

    #[cfg(feature = "cuda")]
    fn links(
        &self,
        group: &dyn std::any::Any,
    ) -> Result<Option<Box<dyn dist_core::device::Links>>> {
        group.downcast_ref().map_or(Ok(None), |group| cuda::links(&self.0, group))
    }
}
