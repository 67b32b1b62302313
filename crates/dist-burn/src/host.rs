//! A tensor's elements as an f32 slice. The CPU back end gives up the memory of a tensor that
//! nothing else holds and takes it back, so neither way is a copy.

use burn::module::Param;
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

/// One element, to hold the place of a tensor whose memory should be let go.
pub(crate) fn stand_in<const D: usize>(device: &Device) -> Tensor<D> {
    Tensor::zeros([1; D], device)
}

/// `param` with a stand-in for its tensor. If burn has yet to initialize that, it still has not.
pub(crate) fn without_values<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    if param.is_initialized() {
        return param.map(|old| leaf(stand_in(&old.device()), old.is_require_grad()));
    }
    let id = param.id;
    let stand_in = stand_in(&param.lazy_device());
    // Loading is the one way to replace such a tensor, and its own mapper expects the true shape.
    param.load_mapper(|tensor| tensor).transform_for_load(stand_in, id)
}

pub(crate) fn leaf<const D: usize>(tensor: Tensor<D>, tracked: bool) -> Tensor<D> {
    if tracked { tensor.require_grad() } else { tensor }
}
