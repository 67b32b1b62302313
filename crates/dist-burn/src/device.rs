//! A burn device as the place of a trainer's state, and the choice of a rank's GPU.

use burn::prelude::{Device, Tensor};
use dist_core::device::{Accelerator, Array};
use dist_core::{DType, Error, Result};

use crate::array::{Native, their_type};

/// This rank's own GPU: ranks on one host take those that burn finds in turn, by their local ranks.
/// Where it finds none, this is wgpu's default device, which may be a software one.
#[cfg(feature = "wgpu")]
pub fn gpu(group: &dist_comm::Group) -> Device {
    let gpus = Device::enumerate_physical();
    let own = group.local_rank().checked_rem(gpus.len()).and_then(|it| gpus[it].devices.first());
    own.cloned().unwrap_or_else(|| Device::wgpu(Default::default()))
}

/// Whether `device` has memory of its own. Only burn's back ends for GPUs keep pools of that.
pub(crate) fn is_accelerator(device: &Device) -> bool {
    device.memory_pool_usage().is_some()
}

/// The device of all a model's parameters, without its autodiff.
pub(crate) struct Memory(pub(crate) Device);

impl Accelerator for Memory {
    fn zeros(&self, dtype: DType, len: usize) -> Result<Array> {
        let theirs = their_type(dtype)?;
        if !self.0.supports_dtype(theirs) {
            let reason = format_args!("{:?} has no such type; choose another precision", self.0);
            return Err(Error::invalid(format_args!("weights in {dtype}"), reason));
        }
        Native::float(Tensor::<1>::zeros([len], (&self.0, theirs)))
    }

    fn upload(&self, dtype: DType, bytes: &[u8]) -> Result<Array> {
        Ok(Box::new(Native::upload(dtype, &[bytes.len() / dtype.size()], bytes, &self.0)?))
    }
}
