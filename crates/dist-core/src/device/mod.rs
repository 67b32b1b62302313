//! What a framework implements so that training stays on its device. dist-candle and dist-burn do.
//!
//! A trainer asks little of a device: [arrays](Array), and a dozen [operations](Operation) on them.
//! It builds the gradient's sums, the norm and the optimizers out of those, in an order of its own,
//! so that the result does not depend on the layout.

mod array;
mod value;

use std::any::Any;
use std::sync::Arc;

pub use self::array::{Array, Binary, DeviceArray, Operation};
pub use self::value::{Elements, Value};
use crate::{DType, Result};

/// A framework's device, such as a GPU, on which a trainer can allocate arrays.
pub trait Accelerator: Send + Sync {
    /// Allocates an array of one axis on the device, filled with `len` zeros.
    fn zeros(&self, dtype: DType, len: usize) -> Result<Array>;

    /// Copies `bytes`, which are native-endian floating-point elements of `dtype`, to a new array
    /// of one axis on the device.
    fn upload(&self, dtype: DType, bytes: &[u8]) -> Result<Array>;

    /// Is called before another thread takes over this thread's arrays. A device that has a stream
    /// for each thread must wait here for this thread's stream. By default it does nothing.
    fn fence(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the direct device-to-device links, such as NCCL's, between the ranks of `group`,
    /// which is a `dist_comm::Group`. With `None`, the default, arrays travel through the host. All
    /// ranks must give the same answer.
    fn links(&self, group: &dyn Any) -> Result<Option<Box<dyn Links>>> {
        let _ = group;
        Ok(None)
    }
}

/// Moves arrays of one axis between the devices of a group's ranks, as NCCL does. A *shard* is one
/// rank's run of an array, and shards lie in the order of the ranks. Any of them may be empty.
pub trait Links {
    /// Collective: returns all ranks' shards, concatenated in rank order. `lengths` has the number
    /// of elements in each, and `own` starts with this rank's shard.
    fn all_gather(&self, own: Array, lengths: &[usize]) -> Result<Array>;

    /// Collective: sends shard `r` of `sent` to rank `r`, and returns the shards that came. Either
    /// array may be longer than its shards, so that none need be empty.
    fn all_to_all(
        &self,
        sent: Array,
        sent_lengths: &[usize],
        received_lengths: &[usize],
    ) -> Result<Array>;
}

/// The callback of [`DeviceModel::lend_arrays`], which gets each parameter's name and values.
pub type ArrayVisitor<'a> = &'a mut dyn FnMut(&str, &mut Array) -> Result<()>;

/// A [`Parameters`](crate::Parameters) model whose tensors are all on one [`Accelerator`].
pub trait DeviceModel {
    /// Returns the device that holds all of the model's tensors.
    fn accelerator(&self) -> Arc<dyn Accelerator>;

    /// Shows `visitor` each parameter whose name is `wanted`, in any order, as an array of one
    /// axis. What the visitor [writes](DeviceArray::write) there is the model's from then on.
    fn lend_arrays(
        &mut self,
        wanted: &dyn Fn(&str) -> bool,
        visitor: ArrayVisitor<'_>,
    ) -> Result<()>;
}
