//! A tensor's elements as an f32 slice. The CPU back end gives up the memory of a tensor that
//! nothing else holds and takes it back, so neither way is a copy.

use burn::prelude::{Device, Tensor, TensorData};
use dist_core::{Error, Result};

fn download<const D: usize>(tensor: Tensor<D>) -> Result<TensorData> {
    Ok(tensor.try_into_data().map_err(Error::external)?.convert::<f32>())
}

/// Shows `reader` the elements in row-major order.
pub(crate) fn read<const D: usize, R>(
    tensor: Tensor<D>,
    reader: impl FnOnce(&[f32]) -> Result<R>,
) -> Result<R> {
    reader(download(tensor)?.as_slice().map_err(Error::external)?)
}

/// Lets `writer` change the elements, and returns the tensor as a new leaf, after an error too.
pub(crate) fn lend<const D: usize>(
    tensor: Tensor<D>,
    writer: &mut dyn FnMut(&mut [f32]) -> Result<()>,
) -> (Tensor<D>, Result<()>) {
    let (device, dtype, tracked) = (tensor.device(), tensor.dtype(), tensor.is_require_grad());
    match download(tensor) {
        Ok(mut data) => {
            let outcome = data.as_mut_slice().map_err(Error::external).and_then(writer);
            (leaf(Tensor::from_data(data, (&device, dtype)), tracked), outcome)
        }
        // The device has failed, and took the tensor with it.
        Err(error) => (stand_in(&device), Err(error)),
    }
}

/// A copy of `values` on `device`.
pub(crate) fn upload<const D: usize>(
    values: &[f32],
    shape: &[usize],
    device: &Device,
) -> Tensor<D> {
    let data = TensorData::new(values.to_vec(), shape.to_vec());
    Tensor::from_data(data, (device, burn::tensor::DType::F32))
}

/// One element, to hold the place of a tensor whose memory should be let go.
pub(crate) fn stand_in<const D: usize>(device: &Device) -> Tensor<D> {
    Tensor::zeros([1; D], device)
}

pub(crate) fn leaf<const D: usize>(tensor: Tensor<D>, tracked: bool) -> Tensor<D> {
    if tracked { tensor.require_grad() } else { tensor }
}
